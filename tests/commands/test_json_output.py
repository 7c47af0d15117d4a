"""What a CI job reads: the JSON on standard output, and report.json."""

import json
import re
from importlib.metadata import version

import pytest

from bitfold.builder import frontend_steps


def run_with_json(project, capsys, *arguments):
    """Return the exit status or message, and the only object on standard output."""
    capsys.readouterr()
    error = project.run_command(*arguments, "--json")
    return error, json.loads(capsys.readouterr().out)


def test_version_is_printed(project, capsys):
    assert project.run_command("--version") is None and capsys.readouterr().out == f"bitfold {version('bitfold')}\n"


def test_passed_build_prints_only_its_report(project, capsys, monkeypatch):
    monkeypatch.setattr(frontend_steps, "save_graph", lambda *_: print("a library's message"))
    config = project.configure(stop_step="fold")
    error, document = run_with_json(project, capsys, "build", config)
    assert error is None and document == project.report | {"error": None, "output_dir": str(project.output)}
    error, document = run_with_json(project, capsys, "build", config)
    assert (error, document["status"]) == (None, "passed") and "Up to date" in document["notes"][-1]


def test_failed_build_prints_its_report_and_the_error(project, capsys):
    error, document = run_with_json(
        project, capsys, "build", project.configure(stop_step="fold", synth_clk_period_ns=1)
    )
    assert document["status"] == "failed" and error == f"error: {document['error']}"
    assert document["failures"] == project.report["failures"] and document["estimated"]["luts"] > 0


@pytest.mark.parametrize("fields", [{"target_fps": 1e11}, {"bord": "ZedBoard"}, {"model_path": "absent.onnx"}], ids=str)
def test_refusal_is_json(project, capsys, fields):
    error, document = run_with_json(project, capsys, "build", project.configure(**fields))
    assert error and document == {"status": "failed", "error": error.removeprefix("error: ")}


@pytest.mark.parametrize("command", ["build", "inspect"])
def test_usage_error_is_json(project, capsys, command):
    status, document = run_with_json(project, capsys, command, "--no-such-option")
    assert status == 2 and document["status"] == "failed" and "--no-such-option" in document["error"]


def test_inspect_prints_json_in_every_case(project, capsys):
    arguments = "inspect", project.directory / "model.onnx", "--board", "ZedBoard"
    error, document = run_with_json(project, capsys, *arguments)
    assert (error, document["status"], document["error"]) == (None, "passed", None)
    error, document = run_with_json(project, capsys, *arguments, "--target-fps", "1e11")
    assert (
        error == f"error: {document['error']}" and document["status"] == "failed" and document["boards"][0]["refused"]
    )
    error, document = run_with_json(project, capsys, "inspect", project.directory / "absent.onnx")
    assert document["status"] == "failed" and "absent.onnx" in document["error"]


@pytest.mark.parametrize(
    "fields",
    [{"bord": "ZedBoard"}, {"ip_name": "a b"}, {"model_path": "absent.onnx"}, {"start_step": "synthesize"}],
    ids=str,
)
def test_refused_build_leaves_no_passing_report(project, fields):
    assert project.build(stop_step="fold") is None
    before = project.read_outputs()
    error = project.build(stop_step=None, **fields)
    assert project.report["status"] == "failed" and f"error: {project.report['failures'][0]['message']}" == error
    after = project.read_outputs()
    assert all(after[name.replace("report.", "report.previous.")] == before[name] for name in before if name[0] != ".")
    assert project.build(stop_step="fold") is None and project.read_outputs().keys() == before.keys()


def test_unreadable_config_fails_the_report_in_the_given_directory(project):
    assert project.build(stop_step="fold") is None
    (project.directory / "config.json").write_text("{")
    assert project.run_command("build", project.directory / "config.json", "--output-dir", project.output)
    assert project.report["status"] == "failed"


@pytest.mark.parametrize("period_ns", [10, 7])
def test_nearest_target_fps_is_the_fastest_design(project, period_ns):
    fields = {"stop_step": "fold", "board": None, "fpga_part": "xc7z020clg400-1", "synth_clk_period_ns": period_ns}
    nearest = float(re.search(r"works is ([\d.]+\d)", project.build(target_fps=1e11, **fields))[1])
    assert project.build(target_fps=nearest, **fields) is None
    reached = project.report["estimated"]["frames_per_second"]
    assert nearest <= reached < nearest * 1.001 and (nearest == reached or reached % 1)
    assert "works is" in project.build(target_fps=reached * 1.001, **fields)
