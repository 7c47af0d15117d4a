"""`bitfold train` on tiny traffic-sign data sets."""

import json
from collections import Counter
from functools import partial

import numpy as np
import onnx
import pytest
import torch
from filelock import FileLock

from bitfold.commands.evaluate import evaluate
from bitfold.commands.train import train
from bitfold.common.bundled_models import MODELS_DIRECTORY
from bitfold.runtime.errors import BitfoldError
from bitfold.training.evaluate import confusion_matrix, score_file
from bitfold.training.run_directory import Run, RunDirectory
from bitfold.training.tasks.signs.splits import load_sign_data


@pytest.fixture
def train_signs(gtsrb_root, gtsdb_root):
    return lambda directory, **options: train(
        gtsrb=gtsrb_root, gtsdb=gtsdb_root, run_dir=directory, **{"epochs": 2, "batch_size": 24} | options
    )


def test_training_learns_and_tests_the_exported_file(train_signs, tmp_path, capsys):
    train_signs(tmp_path / "run", epochs=20, assignments=["teacher_epochs=12"])  # an epoch is only three steps here
    metrics = json.loads((tmp_path / "run/metrics.json").read_text())

    assert np.sum(metrics["test_confusion"], axis=1).tolist() == [0, 0, 2, 0, 0, 2, 0, 2, 0, 8]
    assert metrics["test_accuracy"] > 0.9
    accuracies = [epoch["validation_accuracy"] for epoch in metrics["epochs"]]
    assert accuracies[metrics["chosen_epoch"] - 1] == max(accuracies) > accuracies[0]
    assert "Epoch 20 of 20" in capsys.readouterr().out


def stop_after_an_epoch(monkeypatch, train_signs, directory):
    save = RunDirectory.save_checkpoint

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunDirectory, "save_checkpoint", save_and_stop)
        train_signs(directory)


@pytest.mark.parametrize("recipe", [None, "signs_thesis"])
def test_an_interrupted_run_resumes_to_the_same_file(train_signs, recipe, tmp_path, monkeypatch, capsys):
    train_signs = partial(train_signs, recipe=recipe, assignments=["teacher_epochs=0"])
    train_signs(tmp_path / "uninterrupted")
    stop_after_an_epoch(monkeypatch, train_signs, tmp_path / "interrupted")
    with pytest.raises(BitfoldError, match="epochs was 2 and is now 3"):
        train_signs(tmp_path / "interrupted", epochs=3)
    capsys.readouterr()
    train_signs(tmp_path / "interrupted")

    assert "Epoch 1 of" not in capsys.readouterr().out
    interrupted, uninterrupted = (path.read_bytes() for path in tmp_path.glob("*interrupted/*.onnx"))
    assert interrupted == uninterrupted


def test_a_run_of_version_0_1_resumes_with_its_own_command(train_signs, tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(Run, "load_data", lambda _self, load, _recipe: load(True))  # the splits of that version
        stop_after_an_epoch(monkeypatch, partial(train_signs, recipe="signs_adam", epochs=3), tmp_path)
    saved = torch.load(tmp_path / "checkpoint.pt")
    kept = {key: saved["settings"][key] for key in ("data checksum", "epochs", "batch_size", "learning_rate", "seed")}
    del saved["state"]["task"]
    torch.save({"settings": {"network": "signs_w1a1"} | kept, "state": saved["state"]}, tmp_path / "checkpoint.pt")

    with pytest.raises(BitfoldError, match="activation_bits was 1 and is now 2"):
        train_signs(tmp_path, epochs=3, activation_bits=2)
    stop_after_an_epoch(monkeypatch, partial(train_signs, epochs=3), tmp_path)
    train_signs(tmp_path, epochs=3)
    assert "after epoch 2 of 3" in capsys.readouterr().out


def test_the_default_recipe_distils_from_a_float_run(train_signs, tmp_path):
    train_signs(tmp_path / "float", epochs=3, weight_bits=32, activation_bits=32)
    train_signs(tmp_path / "distilled", teacher=tmp_path / "float")
    train_signs(tmp_path / "default")
    assert (tmp_path / "default/signs_w1a1.onnx").read_bytes() == (tmp_path / "distilled/signs_w1a1.onnx").read_bytes()
    assert not (tmp_path / "distilled/teacher").exists()


def test_two_classes_keep_the_first_two_stages(train_signs, tmp_path):
    train_signs(tmp_path / "ten")
    with pytest.raises(BitfoldError, match="needs --start-from"):
        train_signs(tmp_path / "two", recipe="signs2")
    with pytest.raises(BitfoldError, match="but the data has sign, background"):
        train_signs(tmp_path / "two", recipe="signs2", teacher=tmp_path / "ten")
    train_signs(tmp_path / "two", recipe="signs2", start_from=tmp_path / "ten")

    ten, two = (RunDirectory(tmp_path / name).read_checkpoint().best_weights for name in ("ten", "two"))
    changed = {name.split(".")[0] for name in ten if not torch.equal(ten[name], two[name])}
    assert changed == {"squeeze3a", "conv3a", "squeeze3b", "conv3b", "classifier", "scale"}
    assert len(two["classifier.weight"]) == 2


def test_evaluate_counts_what_qonnx_computes(gtsrb_root, gtsdb_root, tmp_path):
    model, test = MODELS_DIRECTORY / "signs_w1a1.onnx", load_sign_data(gtsrb_root, gtsdb_root).test
    evaluate(model, gtsrb=gtsrb_root, gtsdb=gtsdb_root, output_dir=tmp_path)
    metrics = json.loads((tmp_path / "evaluation.json").read_text())
    assert metrics["test_confusion"] == confusion_matrix(score_file(model, test.images), test.labels).tolist()

    evaluate(model, gtsrb=gtsrb_root, limit=4, output_dir=tmp_path)
    assert json.loads((tmp_path / "evaluation.json").read_text())["test_images"] == 4
    with pytest.raises(BitfoldError, match="needs --gtsrb"):
        evaluate(model)
    data = gtsrb_root / "GTSRB/Final_Training/Images"
    with pytest.raises(BitfoldError, match="00001 is not one of the model's classes"):
        evaluate(model, data=data)
    without_metadata = onnx.load(model)
    without_metadata.ClearField("metadata_props")
    onnx.save(without_metadata, tmp_path / "model.onnx")
    with pytest.raises(BitfoldError, match="gives 10 scores for an image, and the data has 3 classes"):
        evaluate(tmp_path / "model.onnx", data=data)


def test_two_runs_cannot_use_one_directory(train_signs, tmp_path):
    with FileLock(tmp_path / "run.lock"), pytest.raises(BitfoldError, match="Another run is using"):
        train_signs(tmp_path)


@pytest.mark.parametrize(
    ("option", "value"), [("epochs", 0), ("batch_size", 1), ("learning_rate", float("nan")), ("seed", -1)]
)
def test_bad_option_is_named(train_signs, tmp_path, option, value):
    with pytest.raises(BitfoldError, match=f"--{option.replace('_', '-')} is {value}"):
        train_signs(tmp_path, **{option: value})


def test_wider_precisions_train_and_export(train_signs, tmp_path):
    train_signs(tmp_path / "run", epochs=1, weight_bits=2, activation_bits=8)
    model = onnx.load(tmp_path / "run/signs_w2a8.onnx")
    operators = Counter(node.op_type for node in model.graph.node)
    assert (operators["Quant"], operators["Relu"], operators["BipolarQuant"]) == (1 + 10 + 9, 9, 0)
