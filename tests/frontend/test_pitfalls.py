"""Small cases that compilers of this kind are known to get wrong."""

import numpy as np
import pytest

from bitfold.dataflow.tensors import BIPOLAR
from frontend.builder import Builder
from frontend.pipeline import compile_and_compare_with_qonnx, compile_samples, draw_integers, draw_signs

ROUNDING_MODES = ["ROUND", "CEIL", "FLOOR", "UP", "DOWN", "HALF_UP", "HALF_DOWN"]
EVERY_INT8 = np.arange(-128, 128).reshape(-1, 1)


def test_padding_on_bipolar_data_is_zero():
    net = Builder()
    x = net.add_input(np.ones((1, 1, 4, 4)), "BIPOLAR")
    compiled = compile_samples(net, net.add_node("Conv", x, net.add_sign(np.ones((1, 1, 3, 3))), pads=[1] * 4))
    assert compiled.output[0, 0].tolist() == [[4, 6, 6, 4], [6, 9, 9, 6], [6, 9, 9, 6], [4, 6, 6, 4]]
    assert compiled.get_node("conv0").input.levels == BIPOLAR


@pytest.mark.parametrize("behind_a_layer", [False, True])
@pytest.mark.parametrize("norm_first", [False, True])
def test_max_pool_respects_the_sign_of_gamma(norm_first, behind_a_layer):
    windows = np.array(list(np.ndindex(2, 2, 2, 2)))
    net = Builder()
    x = net.add_input((windows * 2 - 1).reshape(16, 1, 2, 2).repeat(3, 1), "BIPOLAR")
    x = net.add_conv(x, np.eye(3).reshape(3, 3, 1, 1)) if behind_a_layer else x
    steps = [lambda x: net.add_node("MaxPool", x, kernel_shape=[2, 2]), lambda x: net.add_batch_norm(x, [1, -1, 0])]
    compiled = compile_samples(net, net.add_sign(steps[not norm_first](steps[norm_first](x))))
    rising, falling, flat = (compiled.output[:, :, 0, 0] > 0).T
    assert (rising == windows.any(1)).all()
    assert (falling == ((1 - windows).any(1) if norm_first else (1 - windows).all(1))).all()
    assert flat.all()
    assert not behind_a_layer or compiled.kinds[:3] == ["Conv", "Threshold", "MaxPool"]


@pytest.mark.parametrize("gamma", [1, -1])
def test_sign_of_zero_sum_is_positive(gamma):
    net = Builder()
    x = net.add_input([[1, -1], [1, 1], [-1, -1]], "BIPOLAR")
    sums = net.add_node("MatMul", x, net.add_sign(np.zeros((2, 1)), 0.1))  # a weight of 0.0 is +1 too
    assert compile_samples(net, net.add_sign(net.add_batch_norm(sums, gamma))).output.ravel().tolist() == [
        1,
        gamma,
        -gamma,
    ]


def test_sums_of_zero_are_exact_where_float_sums_are_not():
    net, weights = Builder(), draw_signs(64, 32)
    x = net.add_input(draw_signs(50, 64), "BIPOLAR")
    compiled = compile_samples(net, net.add_sign(net.add_node("MatMul", x, net.add_sign(weights, 0.1))))
    assert (compiled.output == np.where(net.samples[x] @ weights >= 0, 1, -1)).all()
    assert "within float error of a boundary" in compiled.checks[0].note


@pytest.mark.parametrize("width", [5, 4])
@pytest.mark.parametrize("options", [{}, {"ceil_mode": 1}, {"pads": [1] * 4}, {"ceil_mode": 1, "pads": [1] * 4}])
def test_max_pool_drops_remainder_and_ignores_padding(width, options):
    frames = draw_integers(2, 1, 5, width, high=-2)
    frames[:, :, -1] = -1
    net = Builder()
    pooled = net.add_node("MaxPool", net.add_input(frames, "INT4"), kernel_shape=[2, 2], strides=[2, 2], **options)
    assert compile_and_compare_with_qonnx(net, pooled).output.max() == (-1 if options else frames[:, :, :4, :4].max())


def test_flattened_weights_are_permuted_to_stream_order():
    net, weights = Builder(), draw_integers(5, 24)
    x = net.add_input(draw_integers(4, 2, 3, 4), "INT4")
    compiled = compile_and_compare_with_qonnx(
        net, net.add_node("Gemm", net.add_node("Flatten", x), net.add_quant(weights), transB=1)
    )
    (conv,) = compiled.graph.nodes
    assert conv.window.kernel == (3, 4)
    assert (conv.weights == weights.reshape(5, 2, 3, 4).transpose(0, 2, 3, 1)).all()


def test_concat_of_flattened_streams_keeps_their_order():
    net = Builder()
    streams = [net.add_input(draw_integers(4, *shape), "INT4") for shape in [(2, 3, 4), (3, 2, 2)]]
    joined = net.add_node(
        "Concat",
        *(net.add_node("Flatten", net.add_conv(x, draw_integers(2, net.get_shape(x)[0], 1, 1))) for x in streams),
        axis=1,
    )
    compile_and_compare_with_qonnx(net, net.add_node("MatMul", joined, net.add_quant(draw_integers(32, 5))), joined)


@pytest.mark.parametrize("join", ["Add", "Concat"])
@pytest.mark.parametrize("scales", [(0.5, 0.125), (0.3, 0.7)])
def test_branches_keep_their_own_scales(join, scales):
    net = Builder()
    x = net.add_node("Mul", net.add_input(draw_integers(20, 3, 4, 4), "INT4"), 0.25)
    branches = [
        net.add_quant(net.add_conv(x, draw_signs(3, 3, 1, 1, seed=i)), 4, scale) for i, scale in enumerate(scales)
    ]
    joined = net.add_node(join, *branches, **({"axis": 1} if join == "Concat" else {}))
    assert compile_and_compare_with_qonnx(net, net.add_quant(joined, 5, 0.37), joined).passed


def test_forked_signed_activation_needs_no_host_operation():
    net = Builder()
    x = net.add_quant(net.add_conv(net.add_input(draw_integers(4, 2, 5, 5), "INT4"), draw_signs(3, 2, 1, 1)), 3, 4)
    branches = [net.add_conv(x, draw_signs(2, 3, 3, 3, seed=i), pads=[1] * 4) for i in range(2)]
    compiled = compile_and_compare_with_qonnx(net, net.add_quant(net.add_node("Add", *branches), 6))
    assert compiled.host.describe() == []


def test_batch_norm_after_a_concat_is_split_over_the_branches():
    net = Builder()
    x = net.add_input(draw_signs(8, 4, 5, 5), "BIPOLAR")
    joined = net.add_node(
        "Concat", net.add_conv(x, draw_signs(2, 4, 1, 1)), net.add_conv(x, draw_signs(3, 4, 3, 3), pads=[1] * 4), axis=1
    )
    compiled = compile_and_compare_with_qonnx(
        net, net.add_sign(net.add_batch_norm(joined, [1, -1, 2, -3, 1], [0.5, 1.5, -2.5, 0.5, 3.5]))
    )
    assert [x.levels for x in compiled.graph.nodes[-1].inputs] == [BIPOLAR, BIPOLAR]


@pytest.mark.parametrize("rounding", ROUNDING_MODES)
@pytest.mark.parametrize("scale", [0.25, 0.1])
def test_float_inputs_within_one_ulp_of_boundaries_match_qonnx(rounding, scale):
    boundaries = np.float32(np.arange(-20, 21) / 2 * scale)
    net = Builder()
    x = net.add_input(np.stack([np.nextafter(boundaries, -np.inf), boundaries, np.nextafter(boundaries, np.inf)], 1))
    compile_and_compare_with_qonnx(net, net.add_quant(x, 4, scale, rounding=rounding))


@pytest.mark.parametrize("rounding", ROUNDING_MODES)
@pytest.mark.parametrize(("step", "zero"), [(0.25, 0), (0.1, 3)])
def test_sums_on_boundaries_match_qonnx(rounding, step, zero):
    net = Builder()
    sums = net.add_node("MatMul", net.add_input(EVERY_INT8, "INT8"), net.add_quant([[step, -step]], 2, step))
    compiled = compile_and_compare_with_qonnx(net, net.add_quant(sums, 6, 4 * step, zero, rounding=rounding))
    assert compiled.kinds == ["Conv", "Threshold"]


def test_halves_round_to_even_after_a_relu():
    net = Builder()
    x = net.add_node("Relu", net.add_node("Div", net.add_input(np.arange(8).reshape(-1, 1), "UINT4"), 2))
    assert compile_samples(net, net.add_quant(x, 4, signed=False)).output.ravel().tolist() == [0, 0, 1, 2, 2, 2, 3, 4]


@pytest.mark.parametrize("bits", [1, 4])
def test_constant_channels_survive_threshold_clipping(bits):
    net = Builder()
    sums = net.add_node("MatMul", net.add_input(EVERY_INT8, "INT8"), net.add_quant(np.ones((1, 6))))
    x = net.add_batch_norm(sums, [1, -1, 1, -1, 1e-12, 1e-12], [1e6, 1e6, -1e6, -1e6, 1, -1])
    compiled = compile_and_compare_with_qonnx(net, net.add_quant(x, bits))
    assert (compiled.output == ([1, 1, -1, -1, 1, -1] if bits == 1 else [7, 7, -8, -8, 1, -1])).all()
    thresholds = compiled.get_node("act0").thresholds
    assert (thresholds.min(), thresholds.max()) == (-128, 128)


@pytest.mark.parametrize(("scale", "expected"), [(0.5, [1, 0, 1]), (-0.5, [2, 2, 0]), (0, [0, 0, 0])])
def test_arg_max_handles_ties_and_negative_scores_and_scales(scale, expected):
    net = Builder()
    scores = net.add_node(
        "MatMul", net.add_input([[-5, -2, -9], [3, 3, 1], [0, 4, 4]], "INT8"), net.add_quant(np.eye(3))
    )
    compiled = compile_and_compare_with_qonnx(
        net, net.add_node("ArgMax", net.add_node("Mul", scores, scale), axis=1, keepdims=0)
    )
    assert compiled.output.tolist() == expected
    assert compiled.kinds[-1] == "ArgMax"


def test_full_map_window_gives_equal_results_for_equal_frames():
    net, frames = Builder(), draw_integers(2, 2, 8, 8)[[0, 1, 0]]
    x = net.add_conv(net.add_input(frames, "INT4"), draw_integers(3, 2, 3, 3), strides=[2, 2])
    output = compile_and_compare_with_qonnx(
        net, net.add_conv(net.add_quant(x, 4, 16), draw_integers(4, 3, 3, 3))
    ).output
    assert (output[0] == output[2]).all()
    assert (output[0] != output[1]).any()
