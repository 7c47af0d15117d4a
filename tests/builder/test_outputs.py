"""What a build may and may not do to its output directory."""

import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from bitfold.api import BitfoldError
from bitfold.common.files import write_files
from bitfold.common.output_directory import get_intact_files, open_staging_directory, publish_outputs, replace_files
from projects import read_files


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_interrupted_build_leaves_the_previous_outputs(project, monkeypatch, signal_number):
    assert project.build(stop_step="fold") is None
    before = project.read_outputs()
    monkeypatch.setattr("bitfold.hardware.stitch.generate_verilog", lambda *_: os.kill(os.getpid(), signal_number))
    assert project.build(target_fps=10)
    assert project.read_outputs() == before


@pytest.mark.parametrize("fields", [{"stop_step": "export"}, {"generate_outputs": ["estimate_reports"]}])
def test_shorter_build_of_the_same_design_keeps_later_outputs(built, capsys, fields):
    before, report = built.read_outputs(), built.report
    assert built.build(**fields) is None
    after = built.read_outputs()
    assert after.keys() == before.keys() and get_intact_files(built.output)
    assert {name for name in before if before[name] != after[name]} <= {"report.json", "report.html", ".bitfold.json"}
    assert all(built.report[key] == report[key] for key in ("steps", "checks", "estimated", "simulated"))
    assert built.build() is None and "Up to date" in capsys.readouterr().out


@pytest.mark.parametrize("change", ["target_fps", "board", "model", "edited RTL"])
def test_shorter_build_of_another_design_archives_the_finished_one(built, capsys, change):
    fields = {"target_fps": {"target_fps": 1000}, "board": {"board": "Pynq-Z2", "stop_step": "lower"}}.get(change, {})
    if change == "model":
        built.negate_last_weights()
    if change == "edited RTL":
        (built.output / "rtl" / "accelerator.v").write_text("// edited")
    before = built.read_outputs()
    assert built.build(**{"stop_step": "fold"} | fields) is None
    assert read_files(built.output / "previous-1") == before and "previous-1" in capsys.readouterr().out
    assert not (built.output / "rtl").exists() and "simulated" not in built.report

    assert built.build(stop_step="fold", target_fps=2000) is None
    assert not (built.output / "previous-2").exists()


def test_error_replaces_the_report_but_keeps_the_earlier_build(project):
    assert project.build(stop_step="fold") is None
    before = project.read_outputs()
    for _ in range(2):
        error = project.build(target_fps=1e11, stop_step="fold")
        assert project.report["status"] == "failed" and "estimated" not in project.report
        assert project.report["failures"] == [{"step": "fold", "message": error.removeprefix("error: ")}]
        assert b"The build failed" in project.read_outputs()["report.html"]
        assert project.read_outputs()["report.previous.json"] == before["report.json"]

    assert project.build(start_step="fold", stop_step="fold") is None and not project.report["notes"]
    assert project.read_outputs().keys() == before.keys()
    before = project.read_outputs()
    assert project.build(target_fps=1e11, stop_step="fold")
    assert project.build(target_fps=10, stop_step="lower") is None
    assert get_intact_files(project.output / "previous-1") == json.loads(before[".bitfold.json"])


def test_files_of_the_user_are_kept(project, capsys):
    project.output.mkdir()
    (project.output / "notes.txt").write_text("mine")
    for index in (1, 2):
        (project.output / "report.json").write_text(f"notes {index}")
        assert project.build(stop_step="fold") is None
        assert (project.output / f"report.json.kept-{index}").read_text() == f"notes {index}"
    assert "report.json.kept-2" in capsys.readouterr().out and project.report["checks"]
    assert (project.output / "notes.txt").read_text() == "mine"


def publish_files(directory, files, **options):
    with open_staging_directory(directory) as staging:
        write_files(staging, files)
        return publish_outputs(staging, directory, **options)


def test_obsolete_file_is_removed_unless_it_was_edited(tmp_path):
    publish_files(tmp_path, {"old/a": "a", "b": "b"})
    (tmp_path / "b").write_text("edited")
    assert publish_files(tmp_path, {"c": "c"}) == [tmp_path / "b.kept-1"]
    assert not (tmp_path / "old").exists() and (tmp_path / "b.kept-1").read_text() == "edited"


def test_build_never_removes_the_results_of_another_command(tmp_path):
    for files in {"model.onnx": "1", "metrics.json": "1"}, {"metrics.json": "2"}, {"model.onnx": "2"}:
        assert not publish_files(tmp_path, files, keep_previous=True)
    publish_files(tmp_path, {"report.json": "3"})
    assert [(tmp_path / name).read_text() for name in ("model.onnx", "metrics.json")] == ["2", "2"]


def test_manifest_cannot_name_files_outside_the_directory(tmp_path):
    publish_files(tmp_path / "out", {"a": "a"})
    (tmp_path / "copy").write_text("a")
    (tmp_path / "out" / ".bitfold.json").write_text(json.dumps({"../copy": get_intact_files(tmp_path / "out")["a"]}))
    publish_files(tmp_path / "out", {"b": "b"})
    assert (tmp_path / "copy").exists()


def test_interrupt_is_deferred_until_every_file_is_published(tmp_path, monkeypatch):
    def replace_and_interrupt(path, target, replace=Path.replace):
        os.kill(os.getpid(), signal.SIGINT)
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", replace_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        publish_files(tmp_path, {name: name for name in "abc"})
    assert [(tmp_path / name).read_text() for name in "abc"] == ["a", "b", "c"]


@pytest.mark.parametrize("write", [publish_files, replace_files])
def test_write_error_names_the_final_path_and_replaces_nothing(tmp_path, write):
    write(tmp_path, {"small": "old", "large": "old"})
    before, limits = read_files(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(BitfoldError) as error:
            write(tmp_path, {"small": "new", "large": bytes(2000)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert str(error.value).startswith(f"Cannot write {tmp_path / 'large'}: File too large")
    assert read_files(tmp_path) == before


def test_staging_directory_is_removed_only_after_its_process_has_died(tmp_path):
    code = """
import pathlib, sys
from bitfold.common.output_directory import open_staging_directory
with open_staging_directory(pathlib.Path(sys.argv[1])):
    input("ready\\n")
"""
    with subprocess.Popen(
        [sys.executable, "-c", code, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        assert child.stdout.readline() == b"ready\n"
        publish_files(tmp_path, {"a": "a"})
        child.kill()
    assert len(list(tmp_path.glob(".building-*"))) == 1
    publish_files(tmp_path, {"a": "a"})
    assert not list(tmp_path.glob(".building-*"))
