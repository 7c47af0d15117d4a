import json
import signal
import subprocess
import sys
from importlib import import_module

import av
import numpy as np
import pytest
from PIL import Image

from bitfold.api import Config, build
from bitfold.common.bundled_models import MODELS_DIRECTORY
from bitfold.detection import open_detector
from bitfold.runtime.boxes import compute_iou
from bitfold.simulated_board import SimulatedBoard
from detection import squares

SQUARES = [(6, 8, 10, 0), (40, 20, 24, 1)]


@pytest.fixture
def scene(tmp_path):
    (tmp_path / "my images").mkdir()
    Image.fromarray(squares.draw_image(SQUARES)).save(path := tmp_path / "my images/a.png")
    return path


def test_unreadable_files_and_invalid_rows_are_reported_and_other_results_kept(detect, scene, tmp_path, capsys):
    directory = scene.parent
    Image.fromarray(squares.draw_image([(20, 20, 12, 0)])).save(directory / "a.BMP")
    Image.new("L", (1, 1)).save(directory / "dot.png")
    (directory / "broken.png").write_bytes(scene.read_bytes()[:70])
    (directory / "empty.mp4").touch()
    (directory / "gt.txt").write_text("a.png;6;8;15;17;red\na.png;40;20;63;43;blue\ndot.png;0;0;0;0;green\n")
    error, results = detect(directory, "--annotations", directory / "gt.txt")

    assert all(name in error for name in ("broken.png", "empty.mp4", "gt.txt, line 3"))
    assert len(results["problems"]) == 3
    assert [[box["class"] for box in entry["objects"]] for entry in results["pictures"]] in (
        [["red"], classes, []] for classes in (["red", "blue"], ["blue", "red"])
    )
    counts = {"pictures": 3, "objects": 2, "detections": 3, "matched": 2, "named": 2}
    assert results["measure"].items() >= counts.items()
    assert "66.7%  2 of 3 boxes" in capsys.readouterr().out
    assert {path.name for path in (tmp_path / "output").glob("*.jpg")} == {
        "a.boxes.jpg",
        "a-2.boxes.jpg",
        "dot.boxes.jpg",
    }


def test_equal_stems_in_two_directories_keep_their_own_rows_and_drawings(detect, tmp_path):
    for name, square in {"day": (6, 8, 10, 0), "night": (40, 20, 24, 1)}.items():
        (tmp_path / name).mkdir()
        Image.fromarray(squares.draw_image([square])).save(tmp_path / name / "0001.png")
    (tmp_path / "gt.txt").write_text("day/0001.png;6;8;15;17;red\nnight/0001.png;40;20;63;43;blue\n")
    error, results = detect(tmp_path / "day", tmp_path / "night", "--annotations", tmp_path / "gt.txt")

    assert error is None and results["measure"].items() >= {"objects": 2, "detections": 2, "matched": 2}.items()
    assert list(results["drawings"].values()) == ["0001.boxes.jpg", "0001-2.boxes.jpg"]


def test_results_never_replace_the_annotation_table(tmp_path, project, scene):
    (table := tmp_path / "detections.json").write_text("a.png;6;8;15;17;stop\n")
    assert "would replace the input" in project.run_command(
        "detect", scene, "--annotations", table, "--output", tmp_path
    )
    assert table.read_text() == "a.png;6;8;15;17;stop\n"


def test_sigterm_leaves_complete_results_and_writes_no_metrics(detect, scene, model, tmp_path):
    (table := tmp_path / "gt.txt").write_text("a.png;6;8;15;17;red\n")
    complete_results = detect(scene, "--annotations", table)[1]
    for index in range(500):
        scene.with_name(f"b{index}.png").symlink_to(scene)
    command = [sys.executable, "-c", "from bitfold.commands.cli import main; main()", "detect", scene.parent]
    command += ["--model", model, "--annotations", table, "--output", tmp_path / "output"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGTERM)
        stdout, stderr = process.communicate()

    assert process.returncode and "Traceback" not in stderr and "recall" not in stdout
    assert json.loads((tmp_path / "output/detections.json").read_text()) == complete_results
    partial_results = json.loads((tmp_path / "output/detections.partial.json").read_text())
    assert (partial_results["partial"], partial_results["measure"]) == (True, None)


@pytest.mark.parametrize("side", [5, 8, 11, 19, 33, 56])
@pytest.mark.parametrize("corner", [(13, 9), (1, 70)])
def test_object_of_any_size_gets_one_box(model, side, corner):
    left, top = corner
    with open_detector(model, min_size=5) as detector:
        boxes = detector(squares.draw_image([(left, top, side, 1)], 140, 101))
    assert boxes.labels.tolist() == [1]
    assert compute_iou(boxes.edges, np.array([[left, top, left + side, top + side]])) > 0.6


def test_drawing_outlines_each_box_and_is_skipped_as_input(detect, tmp_path):
    (tmp_path / "output").mkdir()
    Image.fromarray(squares.draw_image([(100, 100, 40, 1)], 200, 300)).save(tmp_path / "output/a.png")
    detect(tmp_path / "output")
    (entry,) = detect(tmp_path / "output")[1]["pictures"]
    left, _, _, bottom = map(round, entry["objects"][0]["box"])
    brightness = np.array(Image.open(tmp_path / "output/a.boxes.jpg").convert("L"))
    assert brightness[110:130, left - 1].min() > 80 and brightness[bottom, 110:130].min() > 80
    assert brightness[160:].max() < 10


def test_video_yields_boxes_per_frame_and_annotated_video(detect, tmp_path):
    lefts = [5, 20, 35, 50]
    with av.open(tmp_path / "drive.MKV", "w", "matroska") as container:
        stream = container.add_stream("ffv1", rate=5, width=83, height=60, pix_fmt="bgr0")
        for left in lefts:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(squares.draw_image([(left, 9, 16, 0)]), "rgb24")))
        container.mux(stream.encode())
    error, results = detect(tmp_path / "drive.MKV")

    assert error is None
    assert [(x["frame"], x["seconds"]) for x in results["pictures"]] == [(0, 0), (1, 0.2), (2, 0.4), (3, 0.6)]
    edges = np.array([entry["objects"][0]["box"] for entry in results["pictures"]])
    assert compute_iou(edges, np.array([[left, 9, left + 16, 25] for left in lefts])).diagonal().min() > 0.6
    with av.open(tmp_path / "output/drive.boxes.mp4") as container:
        assert [frame.time for frame in container.decode(video=0)] == pytest.approx([0, 0.2, 0.4, 0.6])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere.png"], "no image, video or directory at nowhere.png"),
        (["--threshold", "90"], "threshold is 90.0. Give a number from 0 to 1"),
        (["--threshold", "nan"], "threshold is nan"),
        (["--neighbours", "10"], "whole number from 1 to 9"),
        (["--min-size", "50", "--max-size", "20"], "above max_size"),
        (["--classes", "red,blue,green"], "no class named 'background'"),
        (["--classes", "red,background"], "not RGB to 2 scores"),
        (["--stride", "4"], "at a stride of 4"),
        (["--on", "rtl"], "of a build"),
        (["--annotations", "nowhere.txt"], "nowhere.txt"),
    ],
)
def test_invalid_options_are_refused_before_any_output(detect, scene, arguments, message):
    error, results = detect(scene, *arguments)
    assert message in error and results is None


@pytest.mark.parametrize(
    ("settings", "message"), [({"kind": "ssd"}, "detector 'ssd'"), ({"size": 3}, "setting 'size'")]
)
def test_invalid_metadata_error_names_model_and_key(detect, scene, tmp_path, settings, message):
    error, _ = detect(scene, model=squares.save_model(tmp_path / "odd.onnx", **settings))
    assert "odd.onnx" in error and message in error


def test_classifier_without_detector_metadata_uses_defaults(detect, scene):
    error, results = detect(scene, model=MODELS_DIRECTORY / "signs_w1a1.onnx")
    assert error is None and results["classes"][5] == "speed limit"


def test_rtl_simulated_board_and_package_match_golden_model(detect, scene, model, tmp_path, monkeypatch):
    directory = tmp_path / "build"
    fields = {"model_path": model, "board": "ZedBoard", "input_shape": [1, 3, 30, 41], "target_fps": 2000}
    build(Config.from_fields(fields | {"output_dir": directory, "generate_outputs": ["deployment_package"]}))
    expected = detect(scene)[1]["pictures"]
    assert len(expected[0]["objects"]) == len(SQUARES)
    for on in ("golden", "onnx", "rtl", "simulated-board"):
        assert detect(scene, "--on", on, model=directory)[1]["pictures"] == expected

    monkeypatch.syspath_prepend(directory / "deploy")
    with SimulatedBoard.open(directory) as board:
        import_module("bitfold_runtime.detect").main([str(scene), "--output", str(tmp_path / "board")], board)
    assert json.loads((tmp_path / "board/detections.json").read_text())["pictures"] == expected
