"""An old Python gets one message from every entry point. On Python 3.8 itself, the version is the real one."""

import ast
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
RUNTIME = ROOT / "flow/bitfold/runtime"
NOTEBOOK_CELLS = json.loads((ROOT / "notebooks/run_accelerator.ipynb").read_text())["cells"]
ENTRY_POINTS = {
    "driver": "import bitfold_runtime.driver",
    "main": "runpy.run_module('bitfold_runtime', run_name='__main__')",
    "detect": "runpy.run_module('bitfold_runtime.detect', run_name='__main__')",
    "notebook": next("".join(x["source"]) for x in NOTEBOOK_CELLS if "bitfold_runtime" in "".join(x["source"])),
    "host": "import bitfold_runtime.host as host; host.Host.from_json('{}')",
    "onnx": "import bitfold_runtime.onnx_engine as engine; engine.OnnxEngine('model.onnx')",
}


@pytest.fixture(scope="module")
def package_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("package")
    shutil.copytree(RUNTIME, directory / "bitfold_runtime")
    return directory


def run_as_version(version, code, directory):
    prelude = f"import runpy, sys, numpy, PIL.Image; sys.version_info = {version}\n"
    return subprocess.run([sys.executable, "-c", prelude + code], cwd=directory, capture_output=True, text=True)


@pytest.mark.parametrize(("minor", "entry_point"), [(6, "main"), *((8, name) for name in ENTRY_POINTS), (9, "driver")])
def test_old_python_gets_one_message(package_directory, minor, entry_point):
    result = run_as_version((3, minor, 0), ENTRY_POINTS[entry_point], package_directory)
    [line] = result.stderr.splitlines()
    assert result.returncode == 1 and "needs Python 3.10 or later" in line and f"this is Python 3.{minor}." in line


def test_modules_of_the_ros_nodes_import_on_python_3_8(package_directory):
    code = "from bitfold_runtime import client, errors, host, rgbd, robot, settings"
    assert run_as_version((3, 8, 0), code, package_directory).stderr == ""


def test_sources_parse_far_enough_to_reach_the_version_check():
    for path in [*RUNTIME.rglob("*.py"), *ROOT.glob("ros/*/scripts/*.py")]:
        ast.parse(path.read_bytes(), str(path), feature_version=(3, 8))
    newer_syntax = (ast.ImportFrom, ast.JoinedStr, ast.AnnAssign, ast.FunctionDef, ast.NamedExpr)
    assert not any(isinstance(x, newer_syntax) for x in ast.walk(ast.parse((RUNTIME / "__init__.py").read_text())))
