"""1-bit activations and repeated outputs, which a literal reading of the file gets wrong."""

import numpy as np
import onnx
import onnxruntime
import pytest

from bitfold.api import Compilation, Config
from bitfold.builder.plain_onnx import save_plain_onnx
from bitfold.frontend import load_source
from bitfold.runtime.errors import BitfoldError
from frontend.builder import Builder
from frontend.pipeline import compile_and_compare_with_qonnx, compile_model, draw_integers, load_model

CHANNEL_SCALES = np.reshape([0.7, 2, 5.3], (3, 1, 1))
POOL = {"kernel_shape": [2, 2]}

RECTIFIERS = {
    "relu": lambda net, x: net.add_node("Relu", x),
    "relu6": lambda net, x: net.add_node("Clip", x, 0, 6),
    "max and min": lambda net, x: net.add_node("Min", net.add_node("Max", x, 0), 6),
    "max pool": lambda net, x: net.add_node("MaxPool", net.add_node("Relu", x), **POOL),
    "average pool": lambda net, x: net.add_node("AveragePool", net.add_node("Relu", x), **POOL),
    "positive scale": lambda net, x: net.add_node("Mul", net.add_node("Relu", x), CHANNEL_SCALES / 3),
    "unsigned quantizer": lambda net, x: net.add_quant(x, 4, 0.5, signed=False),
    "sum": lambda net, x: net.add_node("Add", *(net.add_quant(x, bits, 0.5, signed=False) for bits in (3, 4))),
}

NON_NEGATIVE_FUNCTIONS = {
    "sigmoid": lambda net, x: net.add_node("Sigmoid", x),
    "hard sigmoid": lambda net, x: net.add_node("HardSigmoid", x),
    "softplus": lambda net, x: net.add_node("Softplus", x),
    "softmax": lambda net, x: net.add_node("Softmax", x, axis=1),
    "pooled sigmoid": lambda net, x: net.add_node("MaxPool", net.add_node("Sigmoid", x), **POOL),
    "shifted tanh": lambda net, x: net.add_node("Add", net.add_node("Tanh", x), 1),
    "positive clip": lambda net, x: net.add_node("Clip", x, 0.1, 6),
    "normalized relu": lambda net, x: net.add_batch_norm(net.add_node("Relu", x), [1, 2, 3], [0, 0.5, 1]),
}


def build_sums(net):
    sums = net.add_conv(net.add_input(draw_integers(8, 2, 6, 6), "INT4"), draw_integers(3, 2, 2, 2, low=-2, high=2))
    return net.add_batch_norm(sums, [0.11, -0.23, 0.31], [0.3, -0.2, 0.1])


@pytest.mark.parametrize("scale", [1.3, CHANNEL_SCALES])
@pytest.mark.parametrize("name", RECTIFIERS)
def test_bipolar_quant_of_rectified_tensor_gives_zero_or_scale(name, scale, tmp_path):
    net = Builder()
    x = RECTIFIERS[name](net, build_sums(net))
    compiled = compile_model(net.build_model(net.add_sign(x, scale)), [net.samples["x0"]])
    expected = np.where(net.samples[x] > np.float32(scale) / 2, np.float32(scale), 0)
    assert 0.02 < (expected > 0).mean() < 0.98
    assert np.array_equal(compiled.output, expected)
    compiled.source.save(tmp_path / "source.onnx")
    assert np.array_equal(compile_model(tmp_path / "source.onnx", [net.samples["x0"]]).output, expected)


@pytest.mark.parametrize("quantize", [Builder.add_sign, lambda net, x: net.add_quant(x, 1)])
@pytest.mark.parametrize("name", NON_NEGATIVE_FUNCTIONS)
def test_sign_of_other_non_negative_function_is_refused(name, quantize):
    net = Builder()
    y = quantize(net, NON_NEGATIVE_FUNCTIONS[name](net, build_sums(net)))
    with pytest.raises(BitfoldError, match=r"Quant '\w+': its input is never negative.*QuantReLU\(bit_width=1\)"):
        load_model(net.build_model(y))


def test_relu_then_centering_batch_norm_keeps_its_sign():
    net = Builder()
    y = net.add_sign(net.add_batch_norm(net.add_node("Relu", build_sums(net)), [1, -1, 2], mean=0.4))
    assert np.unique(compile_and_compare_with_qonnx(net, y).output).tolist() == [-1, 1]


def test_plain_onnx_of_a_model_without_integer_form_reads_one_bit_activations_alike(tmp_path):
    def save_float_graph(activation):
        net = Builder()
        x = net.add_node(activation, net.add_node("Sin", net.add_input(draw_integers(1, 20))))
        model = net.build_model(net.add_sign(x, 0.8))
        model.ir_version = 10
        onnx.save(model, tmp_path / "model.onnx")
        assert "no integer form" in save_plain_onnx(tmp_path / "model.onnx", tmp_path / "plain.onnx")

    save_float_graph("Relu")
    (actual,) = onnxruntime.InferenceSession(tmp_path / "plain.onnx").run(None, {"x0": draw_integers(1, 20)})
    assert np.array_equal(actual, (np.sin(draw_integers(1, 20)) > 0.4) * np.float32(0.8))
    with pytest.raises(BitfoldError, match="never negative"):
        save_float_graph("Sigmoid")


def test_repeated_outputs_and_an_input_as_output_reach_the_rtl(tmp_path):
    net = Builder()
    x = net.add_input(draw_integers(5, 6), "INT4")
    first, second = (net.add_node("MatMul", x, net.add_quant(draw_integers(6, size))) for size in (2, 3))
    outputs = [first, first, x, second, x, first]
    onnx.save(net.build_model(*outputs), tmp_path / "model.onnx")
    compilation = Compilation(Config(model_path=tmp_path / "model.onnx", board="ZedBoard"))
    assert len({port.name for port in (*compilation.host.inputs, *compilation.host.outputs)}) == 7
    for name, actual in zip(outputs, compilation.simulate([net.samples[x]]), strict=True):
        assert np.array_equal(actual, net.samples[name])


def test_float_input_as_output_is_refused():
    net = Builder()
    x = net.add_input(draw_integers(5, 6))
    y = net.add_node("MatMul", net.add_quant(x), net.add_quant(draw_integers(6, 2)))
    with pytest.raises(BitfoldError, match=r"input 'x0': it reaches an output as floats.*remove that output"):
        compile_model(net.build_model(y, x))


@pytest.mark.parametrize(("name", "keys"), [("relu_1bit", ["y"]), ("twice_out", ["y", "y1", "y2"])])
def test_reference_case_equals_pytorch(name, keys, shared_directory):
    arrays = np.load(shared_directory / "cases" / f"{name}.npz")
    compiled = compile_model(shared_directory / "cases" / f"{name}.onnx", [arrays["x0"]])
    for key, actual in zip(keys, compiled.outputs, strict=True):
        np.testing.assert_allclose(actual, arrays[key], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("sigmoid_1bit", {}, "BipolarQuant '/3/.*never negative"),
        ("resized", {"input_shape": [1, 3, 11, 11]}, "MaxPool '/2/MaxPool'.*Export the model at that size"),
    ],
)
def test_reference_case_is_refused(name, options, message, shared_directory):
    with pytest.raises(BitfoldError, match=message):
        load_source(shared_directory / "cases" / f"{name}.onnx", **options)
