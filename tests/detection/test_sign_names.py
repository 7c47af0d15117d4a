from zipfile import ZipFile

import numpy as np
import pytest

from bitfold.detection.sign_names import SignNamer, has_sign_classes
from bitfold.runtime.boxes import Boxes, compute_iou
from bitfold.runtime.pictures import decode_image
from bitfold.training.sign_data import CLASS_NAMES

EDGES = [77, 414, 137, 468]  # of the one sign in GTSDB's scene 601, which is a speed limit of 100


@pytest.fixture
def scene_path(shared_directory, tmp_path):
    with ZipFile(shared_directory / "data/gtsdb_test.zip") as archive:
        return archive.extract(next(name for name in archive.namelist() if "00601" in name), tmp_path)


def test_command_writes_and_prints_the_name(detect, scene_path, capsys):
    error, results = detect(scene_path, "--min-size", 40, model=None)
    [found] = results["pictures"][0]["objects"]
    assert error is None and compute_iou(np.array([found["box"]]), np.array([EDGES])) > 0.5
    assert (found["class"], found["sign_name"]) == ("speed limit", "speed limit 100") and found["sign_confidence"] > 0.8
    assert "1 speed limit (speed limit 100)" in capsys.readouterr().out


def test_box_of_another_group_or_without_a_sign_has_no_name(scene_path):
    speed_limit, warning = map(CLASS_NAMES.index, ("speed limit", "warning"))
    rows = [
        [*EDGES, 1, speed_limit],
        [*EDGES, 1, warning],
        [600, 650, 640, 690, 1, speed_limit],
        [1280, 0, 1280, 0, 1, 0],
    ]
    names = SignNamer(CLASS_NAMES).name_boxes(decode_image(scene_path), Boxes.of(rows))
    assert [fields["sign_name"] for fields in names] == ["speed limit 100", None, None, None]


def test_only_detectors_of_sign_groups_get_names():
    assert has_sign_classes(CLASS_NAMES) and has_sign_classes(["sign", "background"])
    assert not has_sign_classes(["stop", "car", "background"])
