"""`train` and `evaluate` on the user's own images: what is tested, which source runs are accepted, what is written."""

import json
import resource
import shutil
import subprocess
import sys
from contextlib import chdir, contextmanager
from itertools import product

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

from bitfold.commands.train import train
from bitfold.runtime.errors import BitfoldError
from bitfold.training.run_directory import RunDirectory
from frontend.builder import Builder
from training.datasets import write_image, write_noise_classes

MODEL = "runs/images_w1a1/images_w1a1.onnx"
OPTIONS = ["--epochs", 1, "--set", "network=3x3"]


@pytest.fixture(scope="module")
def trained_directory(run_command, tmp_path_factory):
    """A data directory with a finished run inside it."""
    root = write_noise_classes(tmp_path_factory.mktemp("photos"), 30)
    with chdir(root):
        assert run_command("train", "--data", ".", *OPTIONS) is None
    return root


@pytest.fixture
def photos(trained_directory, tmp_path, monkeypatch):
    """A copy of `trained_directory`, as the working directory."""
    monkeypatch.chdir(root := shutil.copytree(trained_directory, tmp_path / "photos"))
    return root


@pytest.fixture
def metrics(trained_directory):
    return json.loads((trained_directory / "runs/images_w1a1/metrics.json").read_text())


@pytest.fixture
def evaluate_model(run_command, tmp_path):
    def evaluate_on(data):
        assert run_command("evaluate", MODEL, "--data", data, "--output-dir", tmp_path / "out") is None
        return json.loads((tmp_path / "out/evaluation.json").read_text())

    return evaluate_on


@contextmanager
def limit_file_size(byte_count):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.suffix != ".lock"}


def test_run_directory_inside_the_data_is_no_class(photos, metrics, evaluate_model, run_command):
    assert metrics["classes"] == ["cat", "dog"]
    assert evaluate_model(".")["test_confusion"] == metrics["test_confusion"]
    assert run_command("train", "--data", ".", *OPTIONS) is None
    assert not list(photos.rglob("*.kept-*"))


def test_added_renamed_and_reencoded_files_do_not_leak(photos, metrics, evaluate_model):
    for index, path in enumerate(sorted(photos.glob("[cd]*/*.png"))):
        directory = photos / "moved" / ("train" if index % 3 else "val") / path.parent.name
        directory.mkdir(parents=True, exist_ok=True)
        Image.open(path).save(directory / (f"{path.stem}.jpg" if index % 2 else f"renamed{index}.bmp"))
    write_noise_classes(photos / "moved/train", 1, seed=1, prefix="new")
    assert evaluate_model("moved")["test_images"] == metrics["test_images"] + 2


def test_training_images_in_a_test_directory_are_skipped(photos, metrics, evaluate_model, run_command, tmp_path):
    shutil.copytree(photos / "cat", tmp_path / "other/test/cat")
    assert evaluate_model(tmp_path / "other")["test_images"] == sum(metrics["test_confusion"][0])
    (tmp_path / "other/test/cat").rename(tmp_path / "other/test/cats")
    message = run_command("evaluate", MODEL, "--data", tmp_path / "other")
    assert "cats is not one of the model's classes. Did you mean 'cat'" in message


def test_model_without_a_record_is_refused_on_changed_data(photos, run_command, evaluate_model, tmp_path):
    model = onnx.load(MODEL)
    onnx.helper.set_model_props(model, {x.key: x.value for x in model.metadata_props if "samples" not in x.key})
    onnx.save(model, MODEL)
    write_noise_classes(photos, 1, seed=1, prefix="new")
    assert "Cannot tell which samples" in run_command("evaluate", MODEL, "--data", ".")

    write_noise_classes(tmp_path / "other/train", 4, seed=2)
    assert "Cannot tell which samples" in run_command("evaluate", MODEL, "--data", tmp_path / "other")
    write_noise_classes(tmp_path / "other/test", 3, seed=3)
    shutil.copy(tmp_path / "other/train/cat/0.png", tmp_path / "other/test/cat/copy.png")
    assert evaluate_model(tmp_path / "other")["test_images"] == 6
    assert evaluate_model(write_noise_classes(tmp_path / "unseen", 2, seed=4))["test_images"] == 4


@pytest.mark.parametrize("option", ["--teacher", "--start-from"])
def test_source_run_cannot_be_added_to_a_finished_run(photos, trained_directory, run_command, option):
    before = read_files(photos / "runs/images_w1a1")
    message = run_command("train", "--data", ".", *OPTIONS, option, trained_directory / "runs/images_w1a1")
    assert f"{option} was not given and is now" in message
    assert read_files(photos / "runs/images_w1a1") == before


def test_student_keeps_its_teacher_and_the_teachers_samples(photos, metrics, run_command, tmp_path):
    write_noise_classes(tmp_path / "data/train", 3, seed=1), write_noise_classes(tmp_path / "data/test", 30)
    command = ["train", "--data", tmp_path / "data", *OPTIONS, "--run-dir", "student"]
    assert run_command(*command, "--teacher", "runs/images_w1a1") is None
    assert json.loads((photos / "student/metrics.json").read_text())["test_images"] == metrics["test_images"]
    assert "--teacher was runs/images_w1a1 and is now not given" in run_command(*command)
    assert "with other weights" in run_command(*command, "--teacher", "student")
    assert run_command(*command, "--teacher", (photos / "runs/images_w1a1").rename("moved")) is None


@pytest.mark.parametrize("classes", [["bus", "car"], ["Dog", "cat"]])
def test_source_run_with_other_classes(photos, run_command, tmp_path, classes, capsys):
    data = write_noise_classes(tmp_path / "data", 5, classes, seed=1)
    command = ["train", "--data", data, *OPTIONS, "--run-dir", "second"]
    assert "has the classes cat, dog, but the data has" in run_command(*command, "--teacher", "runs/images_w1a1")
    frozen = ["--start-from", "runs/images_w1a1", "--set"]
    assert "Remove that layer from frozen_layers" in run_command(*command, *frozen, "frozen_layers=classifier")
    assert run_command(*command, *frozen, "frozen_layers=conv1") is None
    assert "5 of 6 weight matrices. It has other classes" in capsys.readouterr().out


def test_users_files_with_output_names_are_kept(photos, run_command, evaluate_model, tmp_path):
    paths = [photos / "runs/images_w1a1/metrics.json", photos / MODEL, tmp_path / "out/confusion.png"]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    assert run_command("train", "--data", ".", *OPTIONS) is None
    evaluate_model(".")
    assert [path.with_name(f"{path.name}.kept-1").read_text() for path in paths] == ["mine"] * 3


def test_failed_write_keeps_the_previous_files(photos, run_command):
    directory = RunDirectory(photos / "runs/images_w1a1")
    before, checkpoint = read_files(directory.path), directory.read_checkpoint()
    with limit_file_size(100_000):
        message = run_command("train", "--data", ".", *OPTIONS)
        with pytest.raises(BitfoldError, match=r"Cannot write .*checkpoint\.pt: File too large"):
            directory.save_checkpoint(checkpoint.settings, {"weights": torch.zeros(10**5)}, checkpoint.provenance)
    assert "Cannot write" in message and "images_w1a1.onnx: File too large" in message
    assert read_files(directory.path) == before


def test_evaluating_a_classifier_does_not_import_pytorch(photos):
    script = f"""
import sys
from pathlib import Path
from bitfold.commands.evaluate import evaluate
from bitfold.training.tasks import TASK_MODULES, load_recipe
evaluate(Path({MODEL!r}), data=Path())
for task in TASK_MODULES:
    load_recipe(task, {{}})
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_model_trained_on_unit_range_is_refused_until_built_with_input_scale(run_command, tmp_path):
    rng, builder = np.random.default_rng(0), Builder()
    pixels = builder.add_quant(builder.add_input(rng.random((4, 3, 4, 4))), 8, 1 / 255, signed=False)
    scores = builder.add_node("Conv", pixels, builder.add_sign(rng.normal(size=(2, 3, 4, 4))))
    onnx.save(builder.build_model(scores), tmp_path / "model.onnx")
    options = ["--data", write_noise_classes(tmp_path / "data", 3), "--output-dir", tmp_path / "out"]
    message = run_command("evaluate", tmp_path / "model.onnx", *options)
    assert "first quantizer covers 0 to 1" in message and '"input_scale"' in message

    config = {"model_path": "model.onnx", "board": "ZedBoard", "generate_outputs": ["estimate_reports"]}
    (tmp_path / "config.json").write_text(json.dumps(config | {"input_datatype": "UINT8", "input_scale": 1 / 255}))
    assert run_command("build", tmp_path / "config.json", "--output-dir", tmp_path / "build") is None
    assert run_command("evaluate", tmp_path / "build", *options) is None


def test_student_learns_from_the_teacher_alone(run_command, tmp_path, capsys):
    colours = {"$\\blue$": (20, 20, 220), "[green]": (20, 220, 20), "train": (220, 20, 20)}  # markup, and a split name
    rng = np.random.default_rng(0)
    for directory, count, names in (("data", 20, colours), ("new", 4, ["[green]", "train"])):
        for name, index in product(names, range(count)):
            pixels = colours[name] + rng.integers(-20, 21, (*rng.integers(20, 50, 2), 3))
            write_image(tmp_path / directory / name / f"{index}.PNG", pixels)
    common = {"data": tmp_path / "data", "epochs": 8, "batch_size": 12}
    train(**common, run_dir=tmp_path / "teacher", weight_bits=32, activation_bits=32, assignments=["network=base"])
    assignments = ["network=3x3", "distillation=1"]
    train(**common, run_dir=tmp_path / "student", teacher=tmp_path / "teacher", assignments=assignments)
    capsys.readouterr()
    model = tmp_path / "student/images_w1a1.onnx"
    assert run_command("evaluate", model, "--data", tmp_path / "new", "--output-dir", tmp_path / "out") is None

    evaluation = json.loads((tmp_path / "out/evaluation.json").read_text())
    assert evaluation["test_confusion"] == [[0, 0, 0], [0, 4, 0], [0, 0, 4]]
    assert "[green]" in capsys.readouterr().out
    assert all(Image.open(tmp_path / "out" / name).width > 300 for name in ("confusion.png", "class_accuracy.png"))
