"""Each supported form of each operator, against qonnx's executor from end to end."""

import numpy as np
import pytest
from onnx.helper import make_attribute

from bitfold.dataflow.tensors import IntegerRange
from bitfold.frontend.operators import READ_RULES
from bitfold.runtime.errors import BitfoldError
from frontend.builder import Builder
from frontend.pipeline import (
    ROOT,
    compile_and_compare_with_qonnx,
    compile_model,
    compile_samples,
    draw_integers,
    draw_signs,
)

NEAREST = {"mode": "nearest", "nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}


def build_feature_map(net: Builder, *size: int) -> str:
    """Return four channels of 4-bit codes, with a scale of 8, behind a layer."""
    x = net.add_input(draw_integers(6, 2, *size), "INT4")
    return net.add_quant(net.add_conv(x, draw_integers(4, 2, *[1] * len(size))), 4, 8)


def test_documentation_lists_every_supported_operator():
    text = (ROOT / "docs" / "operators.md").read_text()
    assert [name for name in READ_RULES if f"`{name}`" not in text] == []


@pytest.mark.parametrize(
    ("size", "weights", "attributes"),
    [
        ((7, 9), (5, 4, 2, 3), {"strides": [2, 3], "dilations": [2, 1], "pads": [1, 0, 2, 1]}),
        ((7, 6), (6, 2, 3, 3), {"group": 2, "auto_pad": "SAME_UPPER", "strides": [2, 2]}),
        ((7, 6), (4, 1, 2, 2), {"group": 4, "auto_pad": "SAME_LOWER"}),
        ((5, 5), (8, 1, 3, 3), {"group": 4, "auto_pad": "VALID"}),
        ((3, 3), (2, 4, 1, 1), {"pads": [2, 1, 0, 1]}),
        ((1, 1), (2, 4, 3, 3), {"pads": [1] * 4}),
        ((11,), (3, 4, 3), {"strides": [2], "dilations": [2], "pads": [3, 0]}),
    ],
)
def test_convolution_matches_qonnx(size, weights, attributes):
    net = Builder()
    y = net.add_conv(
        build_feature_map(net, *size), draw_integers(*weights), draw_integers(weights[0]) / 4, **attributes
    )
    assert compile_and_compare_with_qonnx(net, y).get_node("conv1").groups == attributes.get("group", 1)


@pytest.mark.parametrize("size", [(9,), (6, 7)])
def test_dilated_same_padding_equals_explicit_padding(size):
    net, rank = Builder(), len(size)
    y = net.add_conv(
        build_feature_map(net, *size),
        draw_integers(3, 4, *[2] * rank),
        dilations=[3] * rank,
        pads=[1] * rank + [2] * rank,
    )
    model = net.build_model(y)
    next(x for x in model.graph.node[-1].attribute if x.name == "pads").CopyFrom(
        make_attribute("auto_pad", "SAME_UPPER")
    )
    assert (compile_model(model, [net.samples["x0"]]).output == net.samples[y]).all()


@pytest.mark.parametrize("size", [(6,), (4, 5)])
@pytest.mark.parametrize("consumer", ["Conv", "MaxPool"])
def test_pad_is_fused_only_into_a_convolution(size, consumer):
    net, rank = Builder(), len(size)
    x = net.add_node("Pad", build_feature_map(net, *size), np.array([0, 0, *[2] * rank, 0, 0, *[1] * rank]))
    y = (
        net.add_conv(x, draw_integers(3, 4, *[3] * rank))
        if consumer == "Conv"
        else net.add_node(consumer, x, kernel_shape=[2] * rank)
    )
    assert ("SumPool" in compile_and_compare_with_qonnx(net, y).kinds) == (consumer != "Conv")


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("MaxPool", [], {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1}),
        ("MaxPool", [], {"kernel_shape": [2, 2], "strides": [3, 3], "dilations": [3, 2], "ceil_mode": 1}),
        ("MaxPool", [], {"kernel_shape": [3, 2], "strides": [2, 2], "auto_pad": "SAME_UPPER"}),
        ("AveragePool", [], {"kernel_shape": [3, 3], "pads": [1] * 4}),
        ("AveragePool", [], {"kernel_shape": [3, 3], "pads": [1] * 4, "count_include_pad": 1}),
        ("AveragePool", [], {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1, "count_include_pad": 1}),
        ("AveragePool", [], {"kernel_shape": [2, 2], "dilations": [2, 2]}),
        ("AveragePool", [], {"kernel_shape": [3, 2], "strides": [2, 2], "auto_pad": "SAME_LOWER"}),
        ("GlobalAveragePool", [], {}),
        ("GlobalMaxPool", [], {}),
        ("ReduceMean", [np.array([-1, -2])], {"keepdims": 0}),
        ("ReduceMean", [np.array([2])], {"keepdims": 0}),
        ("ReduceMax", [np.array([3])], {}),
        ("Resize", ["", [1, 1, 2, 3]], NEAREST),
        ("Resize", ["", [1, 1, 2, 2]], {}),
    ],
)
def test_pools_and_upsampling_run_in_hardware(op_type, inputs, attributes):
    net = Builder()
    compiled = compile_and_compare_with_qonnx(
        net, net.add_node(op_type, build_feature_map(net, 6, 7), *inputs, **attributes)
    )
    assert compiled.kinds[-1] in ("MaxPool", "SumPool", "Upsample")


@pytest.mark.parametrize(
    ("op_type", "constants"),
    [
        *((name, []) for name in ["Relu", "LeakyRelu", "Elu", "Selu", "Celu", "Sigmoid", "HardSigmoid", "Tanh"]),
        *((name, []) for name in ["Softplus", "Softsign", "Neg", "Round", "Floor", "Ceil"]),
        ("Clip", [-1, 0.7]),
        ("PRelu", [[0.1, 0.6]]),
        ("Max", [[0.1, -0.6]]),
        ("Min", [0.3]),
    ],
)
def test_monotone_activations_become_thresholds(op_type, constants):
    net = Builder()
    sums = net.add_node("MatMul", net.add_input(np.arange(-128, 128)[:, None], "INT8"), net.add_quant([[1.0, -1]]))
    x = net.add_node(op_type, net.add_node("Sub", 0.0123, net.add_node("Div", sums, 41)), *constants)
    compiled = compile_and_compare_with_qonnx(net, net.add_quant(x, 6, 0.0713))
    assert compiled.kinds == ["Conv", "Threshold"]
    assert len(np.unique(compiled.output)) > 4


def test_quantizer_is_hoisted_over_padding():
    net = Builder()
    x = net.add_node(
        "Relu", net.add_conv(net.add_input(draw_integers(4, 2, 4, 4), "INT4"), draw_integers(3, 2, 1, 1), [1, -2, 3])
    )
    x = net.add_quant(net.add_node("Pad", x, np.array([0, 0, 0, 1, 0, 0, 1, 1])), 4, 8)
    assert compile_and_compare_with_qonnx(net, net.add_conv(x, draw_integers(2, 3, 3, 3))).kinds == [
        "Conv",
        "Threshold",
        "SumPool",
        "Conv",
    ]


def test_per_channel_zero_points_widen_the_range():
    net, channel_shape = Builder(), (4, 1, 1)
    x = net.add_conv(net.add_input(draw_integers(6, 2, 5, 5), "INT4"), draw_integers(4, 2, 1, 1))
    x = net.add_quant(
        x, 4, np.reshape([4, 8, 16, 2], channel_shape), np.reshape([7, 8, 0, 15], channel_shape), signed=False
    )
    weights = net.add_quant(draw_integers(3, 4, 3, 3), 4, np.reshape([1, 2, 0.5], (3, 1, 1, 1)), 5, signed=False)
    assert compile_and_compare_with_qonnx(net, net.add_node("Conv", x, weights, pads=[1] * 4)).get_node(
        "act0"
    ).levels == IntegerRange(-15, 15)


def test_quantize_linear_rounds_before_it_adds_its_zero_point():
    net, parameters = Builder(), (2, np.uint8(3))
    x = net.add_node("QuantizeLinear", net.add_input(np.arange(-4, 6)[:, None], "INT4"), *parameters)
    output = compile_and_compare_with_qonnx(net, net.add_node("DequantizeLinear", x, *parameters)).output
    assert output.ravel().tolist() == [-4, -4, -2, 0, 0, 0, 2, 4, 4, 4]


@pytest.mark.parametrize("constants", [(2, 0, 6, 4), (2, 0, 6, 16, 3)])
def test_both_trunc_versions_become_thresholds(constants):
    net = Builder()
    x = net.add_node("AveragePool", build_feature_map(net, 4, 4), kernel_shape=[2, 2])
    y = net.add_node("Trunc", x, *constants, rounding_mode="FLOOR")
    assert compile_and_compare_with_qonnx(net, y).kinds[-2:] == ["SumPool", "Threshold"]


def test_sums_beyond_float32_are_exact():
    net, weights = Builder(), draw_integers(2, 160, 3, 3, low=100, high=127)
    x = net.add_input(draw_integers(3, 160, 3, 4, low=200, high=255), "UINT8")
    compiled = compile_samples(net, net.add_conv(x, weights))
    exact = np.einsum("nchw,fchw->nf", net.samples[x][..., 1:].astype(int), weights.astype(int))
    assert exact.min() > 2**25
    assert (compiled.reference.layers["conv0"][:, 0, 1] == exact).all()


def test_gemm_applies_alpha_beta_and_rescaled_weights():
    net = Builder()
    weights = net.add_node("Mul", net.add_quant(draw_integers(6, 3)), [[0.5, 2, -4]])
    compile_and_compare_with_qonnx(
        net, net.add_node("Gemm", net.add_input(draw_integers(5, 6), "INT4"), weights, [1, 2, 3], alpha=0.5, beta=2.0)
    )


def test_an_offset_ahead_of_a_layer_becomes_its_bias():
    net = Builder()
    x = net.add_node("Div", net.add_node("Add", net.add_input(draw_signs(8, 3, 4, 4), "BIPOLAR"), 1), 2)
    assert (
        compile_and_compare_with_qonnx(
            net, net.add_quant(net.add_conv(x, draw_integers(4, 3, 2, 2)), 5)
        ).host.describe()
        == []
    )


def test_linear_layer_applies_to_each_pixel():
    net = Builder()
    x = net.add_node("Transpose", build_feature_map(net, 3, 5), perm=[0, 2, 3, 1])
    x = net.add_quant(
        net.add_node("Add", net.add_node("MatMul", x, net.add_quant(draw_integers(4, 6))), draw_integers(6)), 4, 64
    )
    y = net.add_conv(net.add_node("Transpose", x, perm=[0, 3, 1, 2]), draw_integers(2, 6, 2, 2))
    compile_and_compare_with_qonnx(net, y, x, net.add_node("ArgMax", x, axis=3))


@pytest.mark.parametrize("datatype", [None, "INT4"])
@pytest.mark.parametrize("quantize_first", [False, True])
def test_the_host_rearranges_a_channels_last_input(datatype, quantize_first):
    net = Builder()
    x = net.add_node("Sub", net.add_input(draw_integers(4, 5, 6, 3), datatype), [1, 0, -1])
    steps = [lambda x: net.add_node("Transpose", x, perm=[0, 3, 1, 2]), lambda x: net.add_quant(x, 3, 2)]
    compiled = compile_and_compare_with_qonnx(
        net, net.add_conv(steps[not quantize_first](steps[quantize_first](x)), draw_integers(2, 3, 3, 3))
    )
    assert compiled.graph.inputs[0].shape == (5, 6, 3)


def test_host_runs_operators_before_the_first_quantizer():
    net = Builder()
    x = net.add_node(
        "Concat", net.add_input(draw_integers(4, 2, 8, 8)), net.add_input(draw_integers(4, 1, 8, 8)), axis=1
    )
    x = net.add_node("MaxPool", net.add_node("Sub", x, draw_integers(3, 8, 8)), kernel_shape=[3, 3], pads=[1] * 4)
    x = net.add_node(
        "Resize", net.add_node("AveragePool", x, kernel_shape=[2, 2], strides=[2, 2]), "", [1, 1, 2, 1], **NEAREST
    )
    assert compile_and_compare_with_qonnx(net, net.add_conv(net.add_quant(x, 5), draw_integers(2, 3, 3, 3))).kinds == [
        "Conv"
    ]


def test_host_runs_operators_after_the_last_layer():
    net = Builder()
    x = net.add_conv(build_feature_map(net, 4, 4), draw_integers(5, 4, 1, 1))
    scores = net.add_node(
        "Flatten", net.add_node("GlobalAveragePool", net.add_node("Relu", net.add_node("Div", x, 256)))
    )
    probabilities = net.add_node("Softmax", scores)
    outputs = (
        probabilities,
        net.add_node("TopK", probabilities, np.array([1]), outputs=2),
        net.add_quant(scores, 16, 2**-10),
    )
    compiled = compile_and_compare_with_qonnx(
        net, *outputs, net.add_node("LogSoftmax", scores), net.add_node("Mul", x, draw_integers(5, 4, 4))
    )
    assert compiled.kinds == ["Conv", "Threshold", "Conv"]
    assert any("softmax" in line for line in compiled.host.describe())


@pytest.mark.parametrize("op_type", ["Cast", "DequantizeLinear"])
def test_uint8_input_has_integer_levels(op_type):
    net = Builder()
    x = net.add_input(draw_integers(4, 2, 3, 3, low=0, high=255), dtype=np.uint8)
    x = net.add_node("Cast", x, to=1) if op_type == "Cast" else net.add_node(op_type, x, 0.5, np.uint8(128))
    assert compile_and_compare_with_qonnx(net, net.add_conv(x, draw_integers(2, 2, 2, 2))).graph.inputs[
        0
    ].levels == IntegerRange(0, 255)


def test_old_opsets_give_arguments_as_attributes():
    net = Builder(opset=9)
    x = net.add_node("Upsample", net.add_node("Pad", build_feature_map(net, 3, 3), pads=[0, 0, 1, 1] * 2), [1, 1, 2, 2])
    x = net.add_node("ReduceMean", net.add_quant(net.add_node("Clip", x, min=-9.0, max=17.0), 4, 4), axes=[3])
    compile_and_compare_with_qonnx(
        net, net.add_node("Softmax", net.add_node("Dropout", net.add_node("Squeeze", x, axes=[3])))
    )


def test_fixed_batch_and_unsorted_nodes_are_accepted():
    net = Builder()
    x = net.add_node("Reshape", build_feature_map(net, 2, 2), np.array([6, 16]))
    y = net.add_node("MatMul", x, net.add_quant(draw_integers(16, 3)))
    model = net.build_model(y, batch=6)
    model.graph.node.reverse()
    assert (compile_model(model, [net.samples["x0"][:5]]).output == net.samples[y][:5]).all()


def test_unused_input_is_dropped_and_quantized_input_is_an_output():
    net = Builder()
    net.add_input(draw_integers(3, 2))
    x = net.add_quant(net.add_input(draw_integers(3, 4)), 4)
    y = net.add_node("MatMul", x, net.add_quant(draw_integers(4, 2)))
    compiled = compile_and_compare_with_qonnx(net, y, x, net.add_node("Neg", y), net.add_node("Add", x, x))
    assert [tensor.name for tensor in compiled.graph.inputs] == ["input1"]


@pytest.mark.parametrize(
    ("steps", "rows", "attributes"),
    [
        (1, 4, {"out_dtype": "BIPOLAR", "out_scale": 2.0, "out_bias": -1.0}),
        (3, 1, {"out_dtype": "UINT2"}),
        (15, 4, {"out_dtype": "INT4", "out_bias": -8.0}),
        (2, 4, {"out_dtype": "TERNARY", "out_bias": -1.0, "data_layout": "NHWC"}),
    ],
)
def test_multi_threshold_matches_qonnx_on_input_and_between_layers(steps, rows, attributes):
    """The thresholds are unsorted, and many values lie exactly on one."""
    net = Builder()
    x = net.add_node(
        "MultiThreshold", net.add_input(draw_integers(8, 2, 6, 6) / 2), draw_integers(2, 3) / 2, out_dtype="UINT2"
    )
    x = net.add_node("MaxPool", net.add_conv(x, draw_integers(4, 2, 1, 1, low=-3, high=3)), kernel_shape=[2, 2])
    x = net.add_node("Mul", x, np.reshape([1, -1, 0.5, -2], (4, 1, 1)))
    is_channels_last = attributes.get("data_layout") == "NHWC"
    x = net.add_node("Transpose", x, perm=[0, 2, 3, 1]) if is_channels_last else x
    x = net.add_node("MultiThreshold", x, draw_integers(rows, steps, seed=1), **attributes)
    x = net.add_node("Transpose", x, perm=[0, 3, 1, 2]) if is_channels_last else x
    y = net.add_conv(x, draw_integers(3, 4, 3, 3), pads=[1] * 4)
    assert compile_and_compare_with_qonnx(net, y).passed
    assert compile_model(net.build_model(y)).passed


def test_multi_threshold_with_a_nan_is_refused():
    net, reason = Builder(), "none of them NaN"
    x = net.add_node("MultiThreshold", net.add_input(draw_integers(4, 2, 3, 3)), [[0.0], [np.nan]], out_dtype="UINT2")
    with pytest.raises(BitfoldError, match=f"MultiThreshold 'multithreshold0': .*{reason}"):
        compile_samples(net, net.add_conv(x, draw_integers(3, 2, 1, 1)))
