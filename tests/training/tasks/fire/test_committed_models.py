"""The committed detectors and classifiers on real images that they were not trained on."""

import json
import tarfile
from pathlib import Path
from zipfile import ZipFile

import pytest

from bitfold.common.bundled_models import MODELS_DIRECTORY


@pytest.fixture(scope="module")
def cifar10(shared_directory, tmp_path_factory):
    root = tmp_path_factory.mktemp("cifar10")
    with tarfile.open(shared_directory / "data/cifar10_jpeg.tar.xz") as archive:
        archive.extractall(root, (member for member in archive if "test" in Path(member.name).parts), filter="data")
    return root


@pytest.fixture(scope="module")
def gtsdb(shared_directory, tmp_path_factory):
    root = tmp_path_factory.mktemp("gtsdb")
    for part in ("train", "test"):
        with ZipFile(shared_directory / f"data/gtsdb_{part}.zip") as archive:
            archive.extractall(root)
        (root / "gtsdb").rename(root / part)
    return root


@pytest.mark.parametrize("name", ["yolo_signs", "faster_rcnn_signs"])
def test_a_detector_finds_most_signs(run_command, gtsdb, tmp_path, name):
    assert (
        run_command(
            "evaluate", MODELS_DIRECTORY / f"{name}.onnx", "--data", gtsdb, "--limit", 10, "--output-dir", tmp_path
        )
        is None
    )
    assert json.loads((tmp_path / "evaluation.json").read_text())["map_50"] > 0.6


def test_a_sliding_window_scores_the_same_on_onnx_runtime(run_command, gtsdb, tmp_path):
    model, plain = MODELS_DIRECTORY / "sign_detector.onnx", tmp_path / "plain.onnx"
    assert run_command("export", model, "--output", plain, "--input-shape", 1, 3, 480, 640) is None
    metrics = []
    for target, on in ((model, "golden"), (plain, "onnx")):
        assert (
            run_command("evaluate", target, "--gtsdb", gtsdb, "--on", on, "--limit", 2, "--output-dir", tmp_path)
            is None
        )
        metrics.append(json.loads((tmp_path / "metrics.json").read_text()))
    assert metrics[0] == metrics[1] and metrics[0]["matched"]


@pytest.mark.parametrize(("name", "published"), [("reduced_sqnet", 0.74), ("squeezed_cnn", 0.7632)])
def test_a_classifier_beats_the_thesis(run_command, cifar10, tmp_path, name, published):
    options = "--data", cifar10, "--limit", 1000, "--output-dir", tmp_path
    assert run_command("evaluate", MODELS_DIRECTORY / f"{name}.onnx", *options) is None
    assert json.loads((tmp_path / "evaluation.json").read_text())["test_accuracy"] > published
