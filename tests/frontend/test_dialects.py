"""Other spellings of a model give the results of its standard QONNX form."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

from bitfold.runtime.errors import BitfoldError
from frontend.builder import Builder
from frontend.pipeline import compile_model, compile_samples, draw_integers, load_model


def assert_equal_outputs(model, net, y, transform=np.asarray):
    compiled = compile_model(model, [transform(net.samples["x0"])])
    np.testing.assert_allclose(compiled.output, transform(net.samples[y]), rtol=1e-6)
    saved = compile_model(compiled.source.model, compiled.reference.inputs)
    np.testing.assert_array_equal(saved.output, compiled.output)


def test_default_domain_and_round_to_zero():
    net = Builder()
    x = net.add_quant(net.add_input(draw_integers(4, 2, 9) / 3), 4, 0.5, rounding="DOWN")
    y = net.add_node("Conv", x, net.add_quant(draw_integers(3, 2, 2) / 3, 3, 0.5, rounding="DOWN"))
    model = net.build_model(y)
    for node in model.graph.node[:2]:
        node.domain = ""
        next(x for x in node.attribute if x.name == "rounding_mode").s = b"ROUND_TO_ZERO"
    assert_equal_outputs(model, net, y)


@pytest.mark.parametrize(("domain", "dtype"), [("", np.uint8), ("com.microsoft", np.int8)])
def test_qdq_with_a_cast(domain, dtype):
    net = Builder(opset=13)
    x = net.add_node("QuantizeLinear", net.add_input(draw_integers(4, 6) / 3), 0.25, dtype(3))
    x = net.add_node("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
    weights = net.add_node("DequantizeLinear", draw_integers(6, 3).astype(np.int8), 0.5)
    y = net.add_node("MatMul", net.add_node("DequantizeLinear", x, 0.25, dtype(3)), weights)
    model = net.build_model(y)
    for node in model.graph.node:
        node.domain = domain if node.op_type.endswith("Linear") else ""
    assert_equal_outputs(model, net, y)


@pytest.mark.parametrize("size", [(11,), (6, 7)])
def test_channels_last_nodes(size):
    def build_model(transform):
        net, rank = Builder(), len(size)
        samples = net.add_input(transform(draw_integers(4, 3, *size)), "INT4")
        weights = net.add_quant(transform(draw_integers(5, 3, *[2] * rank)))
        return net, samples, weights

    net, x, weights = build_model(np.asarray)
    x = net.add_batch_norm(net.add_node("Conv", x, weights), [1, -1, 0.5, 2, 1], [0.3, 1.1, -2.2, 0.1, 5.1])
    y = net.add_node("MaxPool", net.add_quant(x, 4, 8), kernel_shape=[2] * len(size))
    model = net.build_model(y)
    start, *_ = build_model(lambda array: np.moveaxis(array, 1, -1))
    template = start.build_model("x0").graph
    model.graph.input[0].CopyFrom(template.input[0])
    model.graph.initializer[0].CopyFrom(template.initializer[0])
    for node in model.graph.node:
        node.domain = node.domain or "qonnx.custom_op.channels_last"
    assert_equal_outputs(model, net, y, lambda array: np.moveaxis(array, 1, -1))


@pytest.mark.parametrize(("datatype", "layout", "kernel", "stride"), [("UINT4", "NCHW", 2, 2), ("INT4", "NHWC", 3, 1)])
def test_finn_average_pool(datatype, layout, kernel, stride):
    net, axes = Builder(), (2, 3) if layout == "NCHW" else (1, 2)
    codes = draw_integers(4, 5, 6, 7) + 8 * (datatype == "UINT4")
    model = net.build_model(net.add_node("Identity", net.add_input(codes, datatype)))
    attributes = {"kernel": kernel, "stride": stride, "ibits": 4, "obits": 3, "data_layout": layout}
    pool = helper.make_node(
        "QuantAvgPool2d", ["x0"], model.graph.node[0].output, signed=int(codes.min() < 0), **attributes
    )
    model.graph.node[0].CopyFrom(pool)
    sums = np.lib.stride_tricks.sliding_window_view(codes, (kernel, kernel), axes).sum((-2, -1))
    expected = sums[(*[slice(None)] * axes[0], *[slice(None, None, stride)] * 2)] // (8 if kernel == 2 else 32)
    np.testing.assert_array_equal(compile_model(model, [codes]).output, expected)


def test_gather_of_pixels_with_the_batch_behind_them():
    net = Builder()
    x = net.add_conv(net.add_input(draw_integers(3, 2, 3, 4), "INT4"), draw_integers(3, 2, 1, 1))
    pairs = np.stack(np.meshgrid(np.arange(9) // 3, np.arange(8) // 2, indexing="ij"), -1)
    x = net.add_node("GatherND", net.add_node("Transpose", net.add_quant(x, 4, 8), perm=[2, 3, 0, 1]), pairs)
    y = net.add_conv(net.add_node("Transpose", x, perm=[2, 3, 0, 1]), draw_integers(2, 3, 2, 2))
    assert_equal_outputs(net.build_model(y), net, y)


def test_fields_of_a_quant_tensor_are_not_outputs():
    net = Builder()
    x = net.add_input(draw_integers(3, 4), "INT4")
    first, second = (net.add_node("MatMul", x, net.add_quant(draw_integers(4, count))) for count in (2, 3))
    model = net.build_model(first)
    fields = {"scale": np.ones((1, 2), np.float32), "zero": np.float32(0), "bits": np.float32(9), "signed": np.True_}
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(value), name) for name, value in fields.items())
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, [*fields, second]))
    assert [port.name for port in compile_model(model).source.outputs] == [first, second]
    del model.graph.output[2:5]
    with pytest.raises(BitfoldError, match="Output 'scale' does not depend"):
        load_model(model)


@pytest.mark.parametrize("per_filter", [False, True])
def test_folded_weights_get_their_integers_back(per_filter):
    net, codes = Builder(), draw_integers(4, 30, low=-127, high=127)
    scales = np.float32([[0.013], [0.0071], [0.19], [3.3e-5]] if per_filter else 0.013)
    y = net.add_node("Gemm", net.add_input(draw_integers(3, 30), "INT4"), codes * scales, transB=1)
    assert (compile_samples(net, y).graph.nodes[0].weights.reshape(4, 30) == codes).all()
