"""The node patterns that only operator_networks.py produces, through simulated RTL with stalls."""

import onnx
import pytest

from bitfold.api import Compilation, Config
from operator_networks import generate_operator_network


@pytest.mark.parametrize(
    ("seed", "head", "blocks", "tail"),
    [
        (1, "normalized_pixels", ["silu", "crop", "spatial_concat"], "biased_arg_max"),
        (2, "centered_pixels", ["pad_value", "pad_offset"], "channel_reduction"),
    ],
)
def test_operator_network_is_exact_in_rtl(seed, head, blocks, tail, tmp_path):
    onnx.save(generate_operator_network(seed, blocks, head, tail), tmp_path / "model.onnx")
    compilation = Compilation(Config(model_path=tmp_path / "model.onnx", board="VCU110", target_fps=50_000))
    assert compilation.timing.clocks_per_frame == pytest.approx(compilation.design.clocks, rel=0.01)
    assert "the RTL in Verilator, with random stalls" in [x.subject for x in compilation.checks if x.status == "passed"]
