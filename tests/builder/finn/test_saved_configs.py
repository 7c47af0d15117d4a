"""Configs that FINN itself has serialized."""

import json
import subprocess

from jsonschema import Draft202012Validator

from bitfold.builder.config_schema import format_schema
from bitfold.builder.finn.environment import find_finn_python

SAVE_SCRIPT = """
from pathlib import Path
from finn.builder import build_dataflow_config as finn
config = finn.DataflowBuildConfig(
    output_dir="out",
    board="KV260_SOM",
    target_fps=50_000,
    shell_flow_type=finn.ShellFlowType.VIVADO_ZYNQ,
    generate_outputs=[finn.DataflowOutputType.ESTIMATE_REPORTS, finn.DataflowOutputType.BITFILE],
    steps=finn.estimate_only_dataflow_steps,
)
Path("saved.json").write_text(config.to_json())
Path("saved.yaml").write_text(config.to_yaml())
"""


def test_config_saved_by_finn_builds_once_the_model_is_named(project, capsys):
    subprocess.run([find_finn_python(), "-c", SAVE_SCRIPT], cwd=project.directory, check=True)
    Draft202012Validator(json.loads(format_schema())).validate(
        json.loads((project.directory / "saved.json").read_text())
    )
    for path in (project.directory / "saved.json", project.directory / "saved.yaml"):
        assert "--model" in project.run_command("build", path)
        assert project.run_command("build", path, "--model", project.directory / "model.onnx", "--force") is None
        assert project.report["steps"][-1] == "fold" and project.report["estimated"]["frames_per_second"] >= 50_000
        assert {"mvau_wwidth_max", "verify_input_npy"} <= set(project.report["unused_keys"])
        assert "have no effect here: auto_fifo_depths" in capsys.readouterr().out
