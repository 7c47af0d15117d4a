import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from bitfold.api import Compilation, Config
from bitfold.common.build_steps import STEPS
from frontend.builder import Builder

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(("board", "family"), [("ZedBoard", "xc7"), ("zcu102", "xcup")])
def test_the_build_script_verifies_and_synthesizes(project, board, family):
    config = project.configure(board=board, stop_step="synthesize", output_dir="elsewhere")
    command = [sys.executable, ROOT / "flow" / "build.py", config, "--output-dir", project.output]
    result = subprocess.run(command, capture_output=True, text=True, check=True)

    report = project.report
    assert list(dict.fromkeys(check["stage"] for check in report["checks"])) == list(STEPS[:5])
    assert report["status"] == "passed" and not report["failures"]
    assert {check["status"] for check in report["checks"]} == {"passed"}
    assert report["simulated"]["clocks_per_frame"] == report["estimated"]["clocks_per_frame"]
    assert report["synthesized"]["family"] == family and report["synthesized"]["fits"]
    assert report["estimated"]["luts"] == pytest.approx(report["synthesized"]["luts"], rel=0.25)
    assert f"{report['synthesized']['luts']:,} LUTs" in result.stdout and not result.stderr
    assert 1 < report["synthesized"]["logic_delay_ns"] <= 4.5
    assert not (project.directory / "elsewhere").exists()


@pytest.mark.parametrize("frames", [0, 1, 40])
def test_run_returns_the_models_own_outputs(built, frames):
    images, scores = built.directory / "images.npy", built.directory / "scores"
    np.save(images, built.images[:frames].astype(np.uint8))
    assert built.run_command("run", built.output, "--input", images, "--output", scores) is None
    np.testing.assert_array_equal(np.load(scores), built.scores[:frames], strict=True)


def test_every_frame_of_verify_input_npy_is_checked(project):
    np.save(project.directory / "images.npy", project.images)
    assert project.build(verify_input_npy="images.npy") is None
    assert project.report["checks"][-1]["frames"] == 40


def save_unit_range_model(project):
    """Save a model that was trained on pixels of 0 to 1, and return its outputs for `project.images`."""
    net = Builder()
    pixels = net.add_quant(net.add_input(project.images * np.float32(1 / 255)), scale=1 / 255, signed=False)
    scores = net.add_node("Conv", pixels, net.add_sign(np.random.default_rng(0).normal(size=(2, 3, 3, 3))))
    onnx.save(net.build_model(scores), project.directory / "model.onnx")
    return net.samples[scores]


def test_input_scale_maps_integers_to_the_range_of_the_model(project):
    np.save(project.directory / "scores.npy", save_unit_range_model(project))
    np.save(project.directory / "images.npy", project.images.astype(np.uint8))
    fields = {"verify_input_npy": "images.npy", "verify_expected_output_npy": "scores.npy", "stop_step": "lower"}
    assert project.build(input_datatype="UINT8", input_scale=1 / 255, **fields) is None


def test_verify_input_npy_on_another_scale_is_refused(project):
    save_unit_range_model(project)
    np.save(project.directory / "images.npy", project.images)
    error = project.build(verify_input_npy="images.npy", stop_step="export")
    assert re.search("verify_input_npy .*images.npy: .* ranges from 0 to 255", error)


def test_estimates_need_no_verilator_and_write_no_rtl(project, monkeypatch):
    monkeypatch.setattr("bitfold.common.process.SEARCH_PATH", str(project.directory))
    assert project.build(generate_outputs=["estimate_reports"], stop_step=None) is None
    assert "estimated" in project.report and "simulated" not in project.report
    assert not (project.output / "rtl").exists()


def test_the_api_runs_steps_on_demand(project):
    compilation = Compilation(Config(model_path=project.directory / "model.onnx", board="ZedBoard"))
    assert compilation.graph.outputs[0].channels == 4
    assert [check.stage for check in compilation.checks] == ["export", "streamline", "lower"]
    np.testing.assert_array_equal(compilation.simulate([project.images])[0], project.scores)


def test_help_imports_nothing_heavy():
    code = "import sys; from bitfold.commands.app import create_app; create_app(); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "typer" in modules and not {"numpy", "torch", "onnx", "amaranth", "pydantic"} & set(modules)
