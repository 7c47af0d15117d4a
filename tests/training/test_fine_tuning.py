"""Training at any image size, and from an exported model."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from bitfold.api import Compilation, Config
from bitfold.builder.engines import open_engine
from bitfold.networks.boundaries import clear_boundaries
from bitfold.networks.calibrate import calibrate_network
from bitfold.networks.export import export_qonnx
from bitfold.runtime.errors import BitfoldError
from bitfold.training.bundled_models import BUNDLED_MODELS
from bitfold.training.classification import predict_scores
from bitfold.training.images import LabelledImages, Splits
from bitfold.training.tasks import load_recipe
from bitfold.training.tasks.images import build_network
from bitfold.training.transfer import copy_weights, restore_batch_statistics
from training.datasets import write_image
from training.linear_models import make_pixels, save_classifier


def build_for_images(images, class_count, **options):
    samples, recipe = LabelledImages(images, np.zeros(len(images), int)), load_recipe("images", options)[1]
    torch.manual_seed(0)
    return build_network(Splits(samples, samples, samples, list(map(str, range(class_count)))), recipe), recipe


def run_golden_model(path, images):
    with open_engine(path) as engine:
        return engine.run([images])[0].reshape(len(images), -1)


def read_weights(path):
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer}


@pytest.mark.parametrize("name", ["signs_w1a1", "reduced_sqnet"])
def test_network_starts_as_the_bundled_model_in_eval_and_training_mode(name):
    images = make_pixels(16, 3, 4, 4).repeat(8, axis=2).repeat(8, axis=3)
    network, recipe = build_for_images(images, 10, start_from=name)
    copy_weights(network, Path(name), recipe)
    restore_batch_statistics(network, lambda: network(torch.from_numpy(images).float()))
    expected = run_golden_model(BUNDLED_MODELS[name], images)
    # Rounding may flip an activation that lies on a boundary.
    assert np.abs(predict_scores(network, images) - expected).mean() < 0.05 * expected.std()
    actual = network.train()(torch.from_numpy(images).float()).detach().flatten(1).numpy()
    assert np.abs(actual - expected).mean() < 0.05 * expected.std()


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("3x3", (9, 14)),
        ("3x3", (33, 35)),
        ("reduced_sqnet_0125", (13, 8)),
        ("squeezenet", (16, 27)),
        ("squeezed_cnn", (4, 21)),
    ],
)
def test_network_of_any_size_exports_and_lowers_exactly(tmp_path, name, size):
    images = make_pixels(4, 3, *size)
    network, _ = build_for_images(images, 3, network=name, size=size, activation_bits=2)
    calibrate_network(network, [(1, 3, *size)])
    clear_boundaries(network)
    export_qonnx(network, [(1, 3, *size)], tmp_path / "model.onnx")
    expected = predict_scores(network, images)
    assert expected.shape == (4, 3) and (expected != expected[0]).any()
    np.testing.assert_allclose(run_golden_model(tmp_path / "model.onnx", images), expected, rtol=1e-5)
    compilation = Compilation(Config.from_fields({"model_path": tmp_path / "model.onnx", "board": "ZedBoard"}))
    assert compilation.graph and compilation.checks


def test_fine_tuned_model_learns_resumes_and_predicts(run_command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    for name, colour in {"blue": (30, 30, 220), "red": (220, 30, 30)}.items():
        for index in range(20):
            write_image(
                Path("data", name, f"{index}.png"), colour + rng.integers(-30, 30, (*rng.integers(20, 70, 2), 3))
            )
    command = [
        "train",
        "--data",
        "data",
        "--size",
        "36x44",
        "--epochs",
        4,
        "--batch-size",
        8,
        "--set=frozen_layers=conv1",
    ]
    assert run_command(*command, "--start-from", "signs_w1a8") is None
    output, model = capsys.readouterr().out, "runs/images_w1a8/images_w1a8.onnx"
    assert "Starting from signs_w1a8: 9 of 10 weight matrices" in output and "Confusion matrix" in output
    metrics = json.loads(Path("runs/images_w1a8/metrics.json").read_text())
    assert metrics["test_accuracy"] == 1 and metrics["recipe"]["start_from"] == "signs_w1a8"
    assert [x.dim_value for x in onnx.load(model).graph.input[0].type.tensor_type.shape.dim] == [1, 3, 36, 44]
    actual, original = read_weights(model), read_weights(BUNDLED_MODELS["signs_w1a8"])
    assert np.array_equal(actual["conv1.conv.weight"], original["conv1.conv.weight"])
    assert 0.5 < np.mean(actual["conv3b.conv.weight"] == original["conv3b.conv.weight"]) <= 1

    assert run_command("predict", model, "data/red/0.png") is None
    assert capsys.readouterr().out.startswith("data/red/0.png: red (")
    exported = Path(model).read_bytes()
    assert run_command(*command, "--start-from", "signs_w1a8") is None
    assert "Resuming" in capsys.readouterr().out and Path(model).read_bytes() == exported
    assert "with other weights" in run_command(*command, "--start-from", BUNDLED_MODELS["sign_detector"])

    # A run from that file inherits its size, and its samples stay out of the test set.
    Path("more").mkdir(), Path("data").rename("more/test")
    for name, colour in {"blue": (30, 30, 220), "red": (220, 30, 30)}.items():
        for index in range(3):
            write_image(Path("more/train", name, f"new{index}.png"), colour + rng.integers(-30, 30, (20, 20, 3)))
    assert run_command("train", "--data", "more", "--epochs", 1, "--start-from", model, "--run-dir", "second") is None
    second = json.loads(Path("second/metrics.json").read_text())
    assert (second["recipe"]["size"], second["test_images"]) == ([36, 44], metrics["test_images"])


def test_unusable_source_models_are_refused(tmp_path):
    save_classifier(tmp_path / "foreign.onnx")
    (tmp_path / "text.onnx").write_text("not a model")
    for name in ("foreign.onnx", "text.onnx"):
        with pytest.raises(BitfoldError, match="not a quantized model that `bitfold train` exported"):
            load_recipe("images", {"start_from": tmp_path / name})
    save_classifier(tmp_path / "old.onnx", metadata={"bitfold.recipe": {"weight_bits": 1, "activation_bits": 1}})
    with pytest.raises(BitfoldError, match="no record of its training samples"):
        load_recipe("images", {"start_from": tmp_path / "old.onnx"})
    network, recipe = build_for_images(make_pixels(2, 3, 32, 32), 2, start_from="signs_w1a1", activation_bits=4)
    with pytest.raises(BitfoldError, match="Give --weight-bits 1 --activation-bits 1"):
        copy_weights(network, recipe.start_from, recipe)
    with pytest.raises(BitfoldError, match="Did you mean the bundled model 'signs43_w1a1'"):
        copy_weights(network, Path("signs43"), recipe)


def test_recipe_file_may_name_a_bundled_model(tmp_path):
    (tmp_path / "mine.json").write_text('{"task": "images", "start_from": "reduced_sqnet", "size": 64}')
    recipe = load_recipe(str(tmp_path / "mine.json"), {})[1]
    assert (recipe.network, recipe.bits, recipe.size) == ("reduced_sqnet", "w1a4", (64, 64))


@pytest.mark.parametrize("size", ["3", "2000x32", "1x2x3", "large", "8.5"])
def test_invalid_size_is_refused(size):
    with pytest.raises(BitfoldError, match="--size is"):
        load_recipe("images", {"size": size})
