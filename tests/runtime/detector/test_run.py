"""The files of a run, through the board's command. A stub replaces the driver and the detector."""

import json
import os
import resource
import signal

import numpy as np
import pytest
from PIL import Image

from bitfold.runtime import detect
from bitfold.runtime.boxes import Boxes


class StubDetector:
    classes = ("sign",)

    def __init__(self):
        self.score, self.signals_by_call, self.call_count = 0.9, {}, 0

    def __call__(self, image):
        self.call_count += 1
        if self.call_count in self.signals_by_call:
            signal.raise_signal(self.signals_by_call[self.call_count])
        if image.shape[0] > 1000:
            raise MemoryError
        return Boxes.of([[4, 14, 12, 18, self.score, 0]])


@pytest.fixture
def detector(monkeypatch, tmp_path):
    stub = StubDetector()
    monkeypatch.setattr(detect, "Driver", lambda *arguments: None)
    monkeypatch.setattr(detect, "make_detector", lambda *arguments, **overrides: stub)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "images").mkdir()
    for name in "abc":
        Image.new("RGB", (60, 20)).save(f"images/{name}.png")
    return stub


def run_detect(*arguments):
    """Return the exit status or the error message, which is None for success."""
    try:
        detect.main(arguments)
    except SystemExit as error:
        return error.code


def read_files(directory):
    """Hidden directories are included, so a leftover staging directory raises an error."""
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.suffix != ".sha256"}


def read_results(directory, name="detections.json"):
    return json.loads((directory / "detections" / name).read_text())


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_interrupted_run_is_marked_partial_and_replaces_nothing(detector, tmp_path, signal_number):
    previous_handler = signal.signal(signal_number, signal.default_int_handler)  # a runner may ignore it
    try:
        assert run_detect("images") is None
        complete_files = read_files(tmp_path / "detections")
        detector.score, detector.signals_by_call = 0.5, {6: signal_number}
        assert run_detect("images") == 128 + signal_number
    finally:
        signal.signal(signal_number, previous_handler)

    assert read_files(tmp_path / "detections").items() > complete_files.items()
    results = read_results(tmp_path, "detections.partial.json")
    assert (results["partial"], results["unfinished"], len(results["pictures"])) == (True, ["images/c.png"], 2)
    assert "2 of 3 files" in results["problems"][0]

    assert run_detect("images") is None
    new_files = read_files(tmp_path / "detections")
    assert new_files.keys() == complete_files.keys() and not new_files.items() & complete_files.items()


def test_users_files_and_edited_outputs_are_kept(detector, tmp_path, capsys):
    assert run_detect("images/a.png") is None
    original_image = (tmp_path / "images/c.png").read_bytes()
    (tmp_path / "detections/detections.json").write_text("edited")
    (tmp_path / "detections/b.boxes.jpg").write_text("mine")
    (tmp_path / "detections/c.boxes.jpg").symlink_to(tmp_path / "images/c.png")
    assert run_detect("images") is None

    kept = {name: content for name, content in read_files(tmp_path / "detections").items() if "kept" in name}
    assert kept == {
        "detections.json.kept-1": b"edited",
        "b.boxes.jpg.kept-1": b"mine",
        "c.boxes.jpg.kept-1": original_image,
    }
    assert "as b.boxes.jpg.kept-1" in capsys.readouterr().out and len(read_results(tmp_path)["pictures"]) == 3


def test_drawing_never_takes_the_name_of_an_input(detector, tmp_path):
    Image.new("RGB", (60, 20)).save("images/a.boxes.jpg")
    inputs = read_files(tmp_path / "images")
    assert run_detect("images/a.png", "images/a.boxes.jpg", "--output", "images") is None
    assert read_files(tmp_path / "images").items() > inputs.items()


def test_skipped_entries_are_counted(detector, tmp_path, capsys):
    (tmp_path / "images/more").mkdir()
    os.mkfifo("images/pipe.png")
    for name in ("notes.txt", "raw.CR2", ".hidden.png", "a.boxes.jpg"):
        (tmp_path / "images" / name).touch()
    assert run_detect("images", "./images/../images/a.png") is None

    lines = [line.split(":")[0] for line in capsys.readouterr().out.splitlines() if line.startswith("Skipped")]
    reasons = ["1 (earlier drawing)", "1 (hidden)", "1 (subdirectory)", "3 (not an image or video)"]
    assert sorted(lines) == [f"Skipped {reason}" for reason in reasons]
    assert (len(read_results(tmp_path)["skipped"]), len(read_results(tmp_path)["pictures"])) == (6, 3)


def test_input_that_cannot_be_read_or_drawn_affects_no_other(detector, tmp_path):
    long_stem, undecodable_stem = "a" * 250, os.fsdecode(b"a\xff")
    Image.new("RGB", (70000, 20)).save("images/a_wide.png")
    Image.new("RGB", (1, 2000)).save("images/a_tall.png")
    for stem in (long_stem, undecodable_stem):
        Image.new("RGB", (60, 20)).save(f"images/{stem}.png")
    (tmp_path / "images/a_link.png").symlink_to("absent.png")
    error = run_detect("images")

    assert all(
        text in error
        for text in (
            "draw images/a_wide.png",
            "a_link.png",
            "memory for images/a_tall.png",
            f"write detections/{long_stem}",
        )
    )
    results = read_results(tmp_path)
    assert (len(results["problems"]), len(results["pictures"]), len(results["drawings"])) == (4, 6, 4)


def test_failed_write_names_its_path_and_keeps_the_previous_file(detector, tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(256, size=(200, 200, 3), dtype=np.uint8)).save("images/a.png")
    assert run_detect("images") is None
    previous_drawing = (tmp_path / "detections/a.boxes.jpg").read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(previous_drawing) // 2, limits[1]))
    try:
        error = run_detect("images")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    assert "Cannot write detections/a.boxes.jpg: File too large" in error
    assert read_files(tmp_path / "detections")["a.boxes.jpg"] == previous_drawing
    assert list(read_results(tmp_path)["drawings"]) == ["images/b.png", "images/c.png"]
