"""`bitfold predict`."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from bitfold.runtime.rgbd import preprocess
from bitfold.training.bundled_models import BUNDLED_MODELS
from bitfold.training.class_directories import load_class_directories
from bitfold.training.evaluate import score_file
from bitfold.training.gtsrb import load_test_images
from bitfold.training.sign_data import CLASS_NAMES
from runtime.server_harness import save_linear_model
from training.datasets import make_rgbd_frame, write_image, write_noise_classes, write_rgbd
from training.linear_models import CLASSES, make_pixels, save_classifier

FRAMES = make_pixels(5, 3, 6, 8)


@pytest.fixture(autouse=True)
def enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_image(Path("image.png"), FRAMES[0].transpose(1, 2, 0))


@pytest.fixture
def predict_results(run_command, capsys):
    def run_predict(*arguments):
        capsys.readouterr()
        assert run_command("predict", *arguments, "--json", "--top", 99) is None
        return list(map(json.loads, capsys.readouterr().out.splitlines()))

    return run_predict


@pytest.fixture
def predict_scores(predict_results):
    def run_predict(*arguments):
        rankings = [sorted(x["top"], key=lambda entry: entry["class"]) for x in predict_results(*arguments)]
        return np.array([[entry["score"] for entry in ranking] for ranking in rankings])

    return run_predict


def test_lines_rank_the_class_names_by_softmax(run_command, capsys):
    [scores] = save_classifier("m.onnx")(FRAMES[0])
    assert run_command("predict", "m.onnx", "image.png", "--top", 2) is None
    ranking = sorted(zip(np.exp(scores) / np.exp(scores).sum(), CLASSES, strict=True), reverse=True)
    assert capsys.readouterr().out == f"image.png: {', '.join(f'{name} ({x:.1%})' for x, name in ranking[:2])}\n"


def test_bundled_sign_model_sees_the_pixels_of_its_test_set(gtsrb_root, predict_results, predict_scores):
    expected = score_file(BUNDLED_MODELS["signs_w1a1"], load_test_images(gtsrb_root).images).reshape(6, 10)
    directory = gtsrb_root / "GTSRB/Final_Test"
    np.testing.assert_allclose(predict_scores("signs_w1a1", directory), expected, rtol=1e-6)
    assert [x["label"] for x in predict_results("signs_w1a1", directory)] == [
        CLASS_NAMES[i] for i in expected.argmax(1)
    ]


def test_project_directory_does_not_shadow_the_bundled_model(predict_results):
    Path("signs_w1a1").mkdir()
    assert predict_results("signs_w1a1", "image.png")[0]["label"] in CLASS_NAMES


def test_other_models_resize_as_the_class_directory_loader(predict_scores):
    compute_scores = save_classifier("m.onnx")
    write_noise_classes(Path("data/train"), 4), write_noise_classes(Path("data/test"), 2, seed=1)
    expected = compute_scores(load_class_directories(Path("data"), (6, 8)).test.images)
    assert np.array_equal(predict_scores("m.onnx", "data/test"), expected)
    np.save("large.npy", [np.asarray(Image.open(path)) for path in sorted(Path("data/test").glob("*/*"))])
    assert np.array_equal(predict_scores("m.onnx", "large.npy"), expected)


def test_grey_and_channels_last_models(predict_scores):
    image = Image.open("image.png")
    expected = save_classifier("grey.onnx", (1, 6, 8))(image.convert("L"))
    np.save("grey.npy", image.convert("L"))
    assert np.array_equal(predict_scores("grey.onnx", "image.png", "grey.npy"), [expected[0]] * 2)
    expected = save_classifier("last.onnx", (6, 8, 3))(image)
    np.save("first.npy", FRAMES[:1])
    assert np.array_equal(predict_scores("last.onnx", "image.png", "first.npy"), [expected[0]] * 2)


def test_rgbd_model_reads_the_depth_map_beside_each_image(predict_scores, run_command):
    compute_scores, model = save_linear_model(Path("m.onnx"), (3, 16, 16)), onnx.load("m.onnx")
    model.metadata_props.add(key="bitfold.recipe", value='{"task": "rgbd"}')
    onnx.save(model, "m.onnx")
    files = sorted((write_rgbd(Path("data"), [1]) / "bump/bump_1").glob("bump_1_0_3_*"))
    expected = compute_scores(*(x[None] for x in preprocess(*make_rgbd_frame(0, [1, 0, 3]), 16)))
    assert len(files) == 3 and np.array_equal(predict_scores("m.onnx", *files, "--on", "onnx"), expected)
    assert "Give the colour image" in run_command("predict", "m.onnx", files[1], "--on", "onnx")
    assert "image_depth.png beside it" in run_command("predict", "m.onnx", "image.png", "--on", "onnx")


def test_unit_range_model_gets_scaled_images_and_refuses_unscaled_arrays(predict_scores, run_command):
    expected = save_classifier("m.onnx", scale=1 / 255)(FRAMES)
    np.save("pixels.npy", FRAMES), np.save("unit.npy", FRAMES / 255)
    for arguments in (["image.png"], ["unit.npy"], ["pixels.npy", "--input-scale", "1/255"]):
        actual = predict_scores("m.onnx", *arguments)
        np.testing.assert_allclose(actual, expected[: len(actual)], rtol=1e-5)
    for arguments in (["pixels.npy"], ["image.png", "--input-scale", 1]):
        assert "first quantizer covers 0 to 1. Give the --input-scale" in run_command("predict", "m.onnx", *arguments)
    save_classifier("raw.onnx")
    assert "unit.npy: the data for input 'x0' ranges from" in run_command("predict", "raw.onnx", "unit.npy")


def test_ambiguous_scale_is_refused_once_until_the_normalization_is_given(predict_scores, run_command):
    compute_scores = save_classifier("m.onnx", scale=1 / 32, signed=True)
    assert run_command("predict", "m.onnx", "image.png", ".").count("Cannot tell how training scaled") == 1
    normalized = (FRAMES[0] / 255 - np.reshape([0.4, 0.5, 0.6], (3, 1, 1))) / 0.23
    actual = predict_scores("m.onnx", "image.png", "--mean", "0.4,0.5,0.6", "--std", "0.23")
    assert np.array_equal(actual, compute_scores(np.rint(32 * normalized)))


def test_each_bad_file_costs_only_itself(run_command, capsys):
    save_classifier("m.onnx")
    Path("text.png").write_text("text"), Path("empty").mkdir()
    Path("pickle.npy").write_bytes(pickle.dumps(FRAMES))
    np.save("objects.npy", np.array([{}])), np.save("shape.npy", np.zeros((2, 7))), np.save("none.npy", FRAMES[:0])
    np.save("nan.npy", FRAMES * np.nan), np.save("good.npy", FRAMES[:2]), np.savez("two.npz", a=FRAMES, b=FRAMES)
    Path("cut.npz").write_bytes(Path("two.npz").read_bytes()[:-30])
    Path("cut.npy").write_bytes(Path("good.npy").read_bytes()[:-30])
    bad = ["text.png", "missing.jpg", "empty", "two.npz", "cut.npz"]
    bad += [f"{name}.npy" for name in ("pickle", "objects", "shape", "none", "nan", "cut")]
    lines = run_command("predict", "m.onnx", "image.png", *bad, "good.npy").splitlines()
    assert all(name in line and line.startswith("error: ") for name, line in zip(bad, lines, strict=True))
    locations = [line.partition(":")[0] for line in capsys.readouterr().out.splitlines()]
    assert locations == ["image.png", "good.npy[0]", "good.npy[1]"]


def test_directories_are_searched_recursively_and_once(predict_results):
    save_classifier("m.onnx")
    write_noise_classes(Path("data"), 1), write_noise_classes(Path("data/.hidden"), 1)
    Path("data/cat/loop").symlink_to(".."), Path("data/notes.txt").touch()
    assert [x["file"] for x in predict_results("m.onnx", "data")] == ["data/cat/0.png", "data/dog/0.png"]


def test_argmax_and_softmax_outputs(predict_results):
    np.save("x.npy", FRAMES)
    scores = save_classifier("index.onnx", tail=lambda builder, x: builder.add_node("ArgMax", x, axis=1))(FRAMES)
    assert [x["label"] for x in predict_results("index.onnx", "x.npy")] == [CLASSES[i] for i in scores.argmax(1)]
    save_classifier("softmax.onnx", tail=lambda builder, x: builder.add_node("Softmax", x, axis=1), classes=None)
    results = predict_results("softmax.onnx", "x.npy")
    assert [x["label"] for x in results] == list(map(str, scores.argmax(1)))
    assert [x["top"][0]["probability"] for x in results] == pytest.approx(np.exp(scores.max(1)) / np.exp(scores).sum(1))


def test_confidence_below_the_threshold_is_unknown(predict_results, run_command, capsys):
    scores = save_classifier("m.onnx")(FRAMES)
    confidences = np.exp(scores.max(1)) / np.exp(scores).sum(1)
    save_classifier("m.onnx", metadata={"bitfold.rejection_threshold": (threshold := np.sort(confidences)[1:3].mean())})
    np.save("x.npy", FRAMES)
    assert [x["class"] is None for x in predict_results("m.onnx", "x.npy")] == (confidences < threshold).tolist()
    assert None not in [x["class"] for x in predict_results("m.onnx", "x.npy", "--threshold", 0)]
    run_command("predict", "m.onnx", "x.npy")
    assert capsys.readouterr().out.count("]: unknown; closest: ") == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["signs_w1a", "image.png"], "Did you mean 'signs_w1a"),
        (["absent.onnx", "image.png"], "no model file at absent.onnx"),
        (["yolo_signs", "image.png"], "bitfold detect"),
        (["m.onnx", "image.png", "--classes", "a,b"], "--classes names 2 classes"),
        (["m.onnx", "image.png", "--top", 0], "--top must be 1 or more"),
        (["m.onnx", "image.png", "--threshold", "nan"], "--threshold must be from 0 to 1"),
        (["m.onnx", "image.png", "--input-scale", "1/0"], "--input-scale is '1/0'"),
        (["m.onnx", "image.png", "--mean", "1,2"], "each of the 3 channels"),
    ],
)
def test_invalid_arguments_are_refused(run_command, arguments, message):
    save_classifier("m.onnx")
    assert message in run_command("predict", *arguments)


def test_every_engine_gives_the_reference_scores(zynq, predict_scores):
    np.savez("x.npz", x1=zynq.inputs[1][:4], x0=zynq.inputs[0][:4].transpose(0, 2, 3, 1))
    for engine in ("golden", "onnx", "rtl", "simulated-board"):
        assert np.array_equal(predict_scores(zynq.directory, "x.npz", "--on", engine), zynq.outputs[0][:4]), engine


def test_command_imports_neither_pytorch_nor_amaranth():
    script = """
import sys
from bitfold.commands.cli import main
try:
    main(["predict", "signs_w1a1", "image.png"])
finally:
    print("imported:", *{"torch", "amaranth"} & set(sys.modules))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout.startswith("image.png: ") and result.stdout.endswith(f"imported:{os.linesep}")
