"""Which bitstream a build ships, and where. Vivado is the recording stand-in."""

import os
import shlex
import shutil
from pathlib import Path

import pytest

from bitfold.common.process import find_program
from projects import read_files

BITFILE = {"generate_outputs": ["bitfile"], "stop_step": None}


@pytest.fixture(autouse=True)
def vivado_log(project, tmp_path, monkeypatch):
    [script] = Path(__file__).with_name("vivado").glob("*.tcl")
    program = tmp_path / "vivado"
    program.write_text(f'#!/bin/sh\nexec {shlex.join([find_program("tclsh", "Install Tcl."), str(script)])} "$@"\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("CALLS", str(tmp_path / "calls.txt"))
    monkeypatch.setenv("FAULT", "")
    monkeypatch.chdir(project.directory)
    return tmp_path / "calls.txt"


def test_output_dir_moves_the_package(project):
    config = project.configure(output_dir=None, **BITFILE)
    assert project.run_command("build", config, "--output-dir", "out") is None
    assert project.report["package"]["folder"] == "out/deploy" and "deploy/accelerator.bit" in project.read_outputs()
    assert not Path("bitstreams").exists()
    assert project.run_command("build", config) is None
    assert Path("bitstreams/config/accelerator.bit").exists()


def test_package_dir_keeps_the_package_of_another_build(project, capsys):
    fields = BITFILE | {"package_dir": "package"}
    assert project.build(**fields) is None and project.build(**fields) is None
    assert "Up to date" in capsys.readouterr().out
    first = read_files(Path("package"))
    assert project.build(output_dir="other", board="Pynq-Z2", **fields) is None
    assert read_files(Path("package/previous-1")) == first

    shutil.rmtree("package")
    assert project.build(**fields) is None and Path("package/accelerator.bit").exists()


def test_stored_bitstream_ships_only_for_its_own_board_and_files(project, vivado_log):
    assert project.build(**BITFILE) is None
    vivado_log.unlink()
    assert project.build(start_step="deploy", **BITFILE) is None
    for fields in {"board": "Pynq-Z2"}, {"synth_clk_period_ns": 8}:
        assert "cannot be reused" in project.build(start_step="deploy", **BITFILE | fields)
    for name in "vivado/results/accelerator.bit", "vivado/src/accelerator.v":
        original = project.read_outputs()[name]
        (project.output / name).write_bytes(original + b"\n")
        assert f"{name} was edited" in project.build(start_step="deploy", **BITFILE)
        (project.output / name).write_bytes(original)
    assert not vivado_log.exists()


def test_build_without_bitfile_keeps_the_bitstream(project):
    assert project.build(**BITFILE) is None
    before, report = project.read_outputs(), project.report
    assert project.build(stop_step=None, generate_outputs=["pynq_driver"]) is None
    assert all(
        project.read_outputs()[name] == before[name] for name in before if name.startswith(("deploy/", "vivado/"))
    )
    assert all(project.report[key] == report[key] for key in ("steps", "implemented", "package", "checks"))


def test_results_of_a_manual_vivado_run_leave_with_their_design(built):
    (built.output / "vivado" / "results").mkdir()
    (built.output / "vivado" / "results" / "timing.rpt").write_text("for the ZedBoard")
    before = built.read_outputs()
    assert built.build(board="Pynq-Z2") is None
    assert read_files(built.output / "previous-1") == before and not (built.output / "vivado" / "results").exists()


def test_failed_build_starts_no_vivado_and_ships_nothing(project, vivado_log):
    assert "cannot be met" in project.build(synth_clk_period_ns=0.8, package_dir="package", **BITFILE)
    assert project.report["steps"][-1] == "stitch" and "package" not in project.report
    assert not vivado_log.exists() and not Path("package").exists()


def test_slower_board_clock_that_misses_target_fps_ships_nothing(project):
    """The stand-in divides 1,000 MHz by an integer, so a period of 9.6 ns becomes 10 ns."""
    fields = BITFILE | {"synth_clk_period_ns": 9.6, "package_dir": "package"}
    assert project.build(**fields | {"stop_step": "fold", "target_fps": 20_000}) is None
    target_fps = int(project.report["estimated"]["frames_per_second"])
    assert "Set synth_clk_period_ns to 10," in project.build(target_fps=target_fps, **fields)
    assert project.report["steps"][-1] == "bitfile" and "vivado/results/accelerator.bit" in project.read_outputs()
    assert not (project.output / "deploy").exists() and not Path("package").exists()
