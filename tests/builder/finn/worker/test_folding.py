"""The folding keys keep their meaning under FINN's rules."""

import json
import re
from pathlib import Path

import onnx
import pytest
import torch
from brevitas.export import export_qonnx
from brevitas_examples.bnn_pynq.models import model_with_cfg

from bitfold.runtime.errors import BitfoldError
from builder.finn.worker.finn_networks import BinaryNetwork, assert_exact, compile_with_finn, get_xnor_modes

SIGNS = Path(__file__).parents[4] / "models/signs_w1a1.onnx"
CNV_FOLDING = [(16, 3), (32, 32), (16, 32), (16, 32), (4, 32), (1, 32), (1, 4), (1, 8), (5, 1)]


def compile_with_folding(model_path, directory=None, foldings=(), **fields):
    if foldings:
        entries = {f"MVAU_hls_{index}": {"PE": pe, "SIMD": simd} for index, (pe, simd) in enumerate(foldings)}
        (directory / "folding.json").write_text(json.dumps(entries))
        fields["folding_config_file"] = directory / "folding.json"
    return compile_with_finn(model_path, **fields)


def get_matrix_layers(compilation):
    return {layer.layer: layer for layer in compilation.folded[1].stages if layer.layer.startswith("conv")}


def export_example(name, shape, directory):
    torch.manual_seed(0)
    module, path = model_with_cfg(name, pretrained=False)[0].eval(), directory / "model.onnx"
    export_qonnx(module, args=(torch.zeros(1, *shape),), export_path=str(path), dynamo=False)
    return path


def test_cnv_takes_the_published_cycles_at_its_published_folding(tmp_path):
    compilation = compile_with_folding(export_example("cnv_1w1a", (3, 32, 32), tmp_path), tmp_path, CNV_FOLDING)
    assert_exact(compilation)
    assert [(layer.pe, layer.simd) for layer in get_matrix_layers(compilation).values()] == CNV_FOLDING
    assert compilation.folded[1].clocks == 32_768
    assert get_xnor_modes(compilation) == [0] + [1] * 8


def test_tfc_is_all_xnor_and_grows_with_target_fps(tmp_path):
    model = export_example("tfc_1w1a", (1, 28, 28), tmp_path)
    slow, fast = (compile_with_folding(model, target_fps=fps) for fps in (1e4, 1e6))
    assert_exact(fast)
    assert get_xnor_modes(fast) == [1] * 4
    assert fast.folded[1].clocks <= 100 < slow.folded[1].clocks <= 10_000
    assert slow.folded[1].cost.luts < fast.folded[1].cost.luts


def test_filter_element_takes_at_most_nine_cycles_per_pixel():
    compilation = compile_with_folding(SIGNS, folding="filter_element")
    assert_exact(compilation)
    layers = get_matrix_layers(compilation)
    assert (layers["conv2"].pe, layers["conv2"].simd, layers["conv2"].cycles_per_pixel) == (48, 20, 9)
    assert max(layer.cycles_per_pixel for layer in layers.values()) == 9


def test_filter_element_is_refused_beyond_the_stream_width_limit(tmp_path):
    net = BinaryNetwork(tmp_path)
    y = net.add_binary_conv(net.add_bipolar_input(96, 3, 3), filters=96)  # 9,216 weights per cycle
    assert net.compile_outputs(y).folded[0] == "auto"
    with pytest.raises(BitfoldError, match=r"'conv0'.*wider than FINN's streams.*Set folding to auto"):
        _ = net.compile_outputs(y, folding="filter_element").folded


@pytest.fixture
def model(tmp_path):
    net = BinaryNetwork(tmp_path)
    onnx.save(net.build_model(net.add_binary_conv(net.add_bipolar_input(3, 6, 6), filters=6)), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.mark.parametrize(
    ("folding", "message"),
    [((4, 3), "PE can be one of 1, 2, 3, 6, not 4"), ((2, 2), "SIMD can be one of 1, 3, 9, 27, not 2")],
)
def test_a_folding_that_does_not_divide_is_refused(model, tmp_path, folding, message):
    with pytest.raises(BitfoldError, match=f"folding.json.*MVAU_0.*{message}"):
        _ = compile_with_folding(model, tmp_path, [folding]).folded


def test_unreachable_target_fps_error_names_a_reachable_one(model):
    with pytest.raises(BitfoldError, match="out of reach") as raised:
        _ = compile_with_folding(model, target_fps=1e8).folded
    nearest = float(re.search(r"works is ([\d.]+)\.$", str(raised.value))[1])
    assert compile_with_folding(model, target_fps=nearest).folded[1].clocks <= 1e8 / nearest


def test_a_long_vector_gets_the_simd_that_hls_needs(tmp_path):
    net = BinaryNetwork(tmp_path)
    compilation = net.compile_outputs(
        net.add_node("MatMul", net.add_bipolar_input(4096), net.add_sign(net.draw_signs(4096, 2))), target_fps=1
    )
    assert get_matrix_layers(compilation)["conv0"].simd == 4
