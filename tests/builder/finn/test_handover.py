"""The command line with the back end finn_hls: without the vendor tools, and with fakes of them."""

import json
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from bitfold.api import MismatchError
from bitfold.builder.finn.environment import find_finn_python
from bitfold.builder.finn.job import FinnFailure

pytestmark = pytest.mark.usefixtures("memoized_worker")

FINN = {"backend": "finn_hls", "stop_step": None}
DECODE_SCRIPT = """
import numpy as np, pathlib
from bitfold_runtime.host import Host
host = Host.from_json(pathlib.Path("host.json").read_text())
np.save("../y.npy", host.decode([np.load("expected_output.npy")])[0])
"""


def test_without_tools_it_makes_the_estimates_and_says_what_is_missing(project, capsys):
    assert project.build(**FINN) is None
    assert project.report["made"] == ["estimate_reports"]
    assert [check["stage"] for check in project.report["checks"][-2:]] == ["lower", "fold"]
    assert "Not made" in capsys.readouterr().out
    assert not (project.output / "rtl").exists()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"generate_outputs": "stitched_ip"}, "'stitched_ip' needs Vivado and Vitis HLS"),
        ({"generate_outputs": "pynq_driver", "board": "Pynq-Z1"}, "'pynq_driver' needs Vivado and Vitis HLS"),
        ({"generate_outputs": "bitfile"}, "no block design for the ZedBoard"),
        ({"start_step": "deploy"}, "cannot start at 'deploy'"),
    ],
)
def test_impossible_outputs_are_refused_before_the_model_is_read(project, fields, message):
    assert message in project.build(**FINN | fields, model_path="absent.onnx")


def test_a_build_can_stop_early_and_resume_with_its_folding(project):
    assert project.build(**FINN | {"stop_step": "streamline"}) is None
    assert "estimated" not in project.report
    assert project.build(**FINN, target_fps=2e5) is None
    folding = (project.output / "folding.json").read_text()
    assert project.build(**FINN, target_fps=2e5, start_step="stitch") is None
    assert (project.output / "folding.json").read_text() == folding


def test_with_tools_it_makes_verified_ip_by_default(project, call_file):
    assert project.build(**FINN) is None
    call = json.loads(call_file.read_text())
    assert call["config"]["fpga_part"] == "xc7z020clg484-1"
    assert "step_synthesize_bitfile" not in call["config"]["steps"]
    assert project.directory.name not in json.dumps(call, ensure_ascii=False)
    assert not Path(call["directory"]).exists()
    assert [check["status"] for check in project.report["checks"] if check["stage"] == "stitch"] == ["passed"] * 2
    assert (project.output / "finn/output/stitched_ip/ip/component.xml").exists()


def test_the_package_decodes_to_the_model_outputs(project, call_file):
    np.save(project.directory / "x.npy", project.images)
    fields = {"board": "KV260", "generate_outputs": "bitfile", "package_dir": "package", "verify_input_npy": "x.npy"}
    assert project.build(**FINN | fields) is None
    assert json.loads(call_file.read_text())["config"]["board"] == "KV260_SOM"
    assert (project.directory / "package/bitfile/finn-accel.bit").exists()
    subprocess.run([sys.executable, "-c", DECODE_SCRIPT], cwd=project.directory / "package", check=True)
    np.testing.assert_array_equal(np.load(project.directory / "y.npy"), project.scores[:32])


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("step", "HLS IP Generation failed"),
        ("values", "differs from the golden model"),
        ("skipped", "skipped its verification 'stitched_ip_rtlsim'"),
        ("no output", "did not make 'out_of_context_synth'"),
        ("timing", "misses timing"),
    ],
)
def test_a_fault_fails_the_build_though_finn_exits_with_zero(project, call_file, monkeypatch, fault, message):
    assert project.build(**FINN, generate_outputs="estimate_reports") is None
    assert not call_file.exists()
    before = project.read_outputs()
    monkeypatch.setenv("FAKE_FINN_FAULT", fault)
    fields = {"board": "Pynq-Z1", "generate_outputs": ["bitfile", "out_of_context_synth"], "package_dir": "package"}
    error = project.build(**FINN | fields)
    directory = json.loads(call_file.read_text())["directory"]
    assert message in error
    assert directory in error
    assert Path(directory, "output/build_dataflow.log").exists()
    assert project.report["status"] == "failed"
    after = project.read_outputs()
    for name in before.keys() - {".bitfold.json"}:
        assert after[name.replace("report.", "report.previous.")] == before[name]
    assert not (project.directory / "package").exists()


def test_temporary_directory_with_spaces_is_refused(project, call_file, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(project.directory))
    assert "Set TMPDIR" in project.build(**FINN)
    assert not call_file.exists()


def test_failed_verdict_starts_no_vendor_tool(project, call_file):
    assert "cannot be met" in project.build(**FINN, synth_clk_period_ns=0.8)
    assert project.report["made"] == ["estimate_reports"]
    assert not call_file.exists()


def test_later_releases_need_vitis_run(project, call_file, monkeypatch):
    monkeypatch.setenv("XILINX_VIVADO", "/tools/2025.1/Vivado")
    assert "'vitis-run' is not on the PATH" in project.build(**FINN, generate_outputs="stitched_ip")


def test_missing_finn_environment_is_refused_with_the_remedy(project, monkeypatch):
    monkeypatch.setenv("BITFOLD_FINN_PYTHON", str(project.directory / "absent"))
    assert "`make env`" in project.build(**FINN, model_path="absent.onnx")


def test_refusal_in_the_worker_reaches_the_user(project):
    assert "target_fps 1e+08 is out of reach" in project.build(**FINN, target_fps=1e8)


def test_mismatch_in_the_worker_keeps_its_type_and_fields():
    original = MismatchError("fold", "act0", "1 of 2 values")
    error = pickle.loads(pickle.dumps(FinnFailure(type(original), str(original), vars(original)))).to_error()
    assert isinstance(error, MismatchError)
    assert (str(error), error.stage, error.layer) == (str(original), "fold", "act0")


@pytest.mark.parametrize(
    ("config_name", "outputs"),
    [("signs_w1a1_finn_zedboard", None), ("signs_w1a1_finn_zcu102", ["out_of_context_synth", "bitfile"])],
)
def test_real_finn_accepts_the_handover_of_a_committed_config(project, call_file, monkeypatch, config_name, outputs):
    config_path = Path(__file__).parents[3] / "build_configs" / f"{config_name}.json"
    fields = json.loads(config_path.read_text())
    fields |= {"model_path": str(config_path.parent / fields["model_path"]), "generate_outputs": outputs}
    assert project.build(**FINN | fields, package_dir="package") is None
    monkeypatch.undo()
    directory, call = project.output / "finn", json.loads(call_file.read_text())
    (directory / "output").rename(directory / "fake_output")
    command = [find_finn_python(), Path(__file__).with_name("dry_run.py"), *call["arguments"]]
    subprocess.run(command, cwd=directory, check=True)

    verdicts = [path.stem.rpartition("_")[2] for path in (directory / "output/verification_output").iterdir()]
    assert verdicts == ["SUCCESS"] * 2 * len(np.load(directory / "input.npy"))
    assert len(list(directory.glob("work/code_gen_ipgen_MVAU_hls_*/top_*.cpp"))) == 10
    performance, resources = (
        json.loads((directory / f"output/report/estimate_{name}.json").read_text())
        for name in ("network_performance", "layer_resources")
    )
    estimated = project.report["estimated"]
    assert estimated["clocks_per_frame"] == performance["max_cycles"]
    assert (estimated["luts"], estimated["bram18"]) == (resources["total"]["LUT"], resources["total"]["BRAM_18K"])
