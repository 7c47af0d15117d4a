"""Third-party networks and the committed configs, unmodified."""

import re
from pathlib import Path

import pytest
import torch
from brevitas.export import export_qonnx
from brevitas_examples.bnn_pynq.models import model_with_cfg

from bitfold.api import Compilation, Config, load_config

ROOT = Path(__file__).parents[2]
CONFIGS = sorted((ROOT / "build_configs").glob("*.json"))


def assert_exact_in_rtl(model, target_fps):
    compilation = Compilation(Config(model_path=model, board="Pynq-Z1", target_fps=target_fps))
    assert compilation.timing.clocks_per_frame == compilation.design.clocks <= 1e8 / target_fps
    assert [check.status for check in compilation.checks if check.stage == "stitch"] == ["passed"] * 3


@pytest.mark.parametrize("name", ["TFC_1W1A.onnx", "TFC_2W2A.onnx", "unsw_nb15-mlp-w2a2.onnx"])
def test_model_zoo_network_is_exact_in_rtl(name, shared_directory, unoptimized_simulators):
    assert_exact_in_rtl(shared_directory / "models" / name, 100_000)


@pytest.mark.parametrize(("name", "shape"), [("tfc_1w1a", (1, 28, 28)), ("cnv_1w1a", (3, 32, 32))])
def test_brevitas_example_is_exact_in_rtl(name, shape, tmp_path):
    torch.manual_seed(0)
    module = model_with_cfg(name, pretrained=False)[0].eval()
    export_qonnx(module, args=(torch.zeros(1, *shape),), export_path=str(tmp_path / "model.onnx"), dynamo=False)
    assert_exact_in_rtl(tmp_path / "model.onnx", 1000)


@pytest.mark.parametrize("path", CONFIGS, ids=[path.stem for path in CONFIGS])
def test_each_config_names_its_board_and_a_model_that_exists(path):
    config = load_config(path)
    assert path.stem.endswith(config.board.lower())
    assert config.network or config.model_path.is_file()


def test_api_example_in_the_docs_runs(monkeypatch):
    monkeypatch.chdir(ROOT)
    [example], names = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "api.md").read_text(), re.DOTALL), {}
    exec(example, names)
    assert names["scores"].shape == (10, 10, 1, 1) and names["compilation"].checks[-1].stage == "stitch"
