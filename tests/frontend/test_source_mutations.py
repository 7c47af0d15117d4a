"""Mutation tests of the first check: each fault in bitfold's reading of a file must stop the build.

Most faults are planted by reading a slightly different file while the checker keeps the true one. Every later step
then agrees with the faulty reading, as it would after a real fault in tidying or in a reader's rule.
"""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper

from bitfold import frontend
from bitfold.api import Compilation, Config, MismatchError
from bitfold.frontend import Golden, check_source, generate_stimuli
from bitfold.frontend import operations as ops
from bitfold.frontend.step_functions import find_step_edges
from bitfold.runtime.host.operations import ELEMENTWISE
from frontend.builder import Builder

RANDOM = np.random.default_rng(0)
CONV_WEIGHTS, DEPTHWISE_WEIGHTS = RANDOM.integers(1, 8, (4, 2, 2, 2)) - 4.0, RANDOM.choice([-1.0, 1.0], (4, 1, 3, 3))
DENSE_WEIGHTS = RANDOM.integers(-127, 128, (3, 36)).astype(float)
THRESHOLDS = np.array([[-1.37, 0.21, 1.13]] * 4)


def change_one(array, index, change):
    array = np.array(array, np.float32)
    array[index] = change(array[index])
    return array


# Channel 3 of the first layer is always 0 behind its ReLU, and channel 2 has a gamma of 0.
CORRECT = {
    "mean": 0.4371,
    "input_rounding": "ROUND",
    "input_scale": np.float32(0.0173),
    "input_narrow": False,
    "input_bits": 6,
    "conv_weights": CONV_WEIGHTS,
    "conv_bias": [0.1, -0.2, 0.3, 0.4],
    "auto_pad": "SAME_UPPER",
    "gamma": [1.1, -0.9, 0, 1],
    "beta": [0.3, 0.2, 0.7, -1e4],
    "epsilon": 1e-5,
    "activation": "Relu",
    "activation_zero": 0,
    "activation_rounding": "HALF_UP",
    "activation_signed": False,
    "depthwise_weights": DEPTHWISE_WEIGHTS,
    "depthwise_pads": [1, 1, 1, 1],
    "slope": 0.1,
    "thresholds": THRESHOLDS,
    "pool_pads": [0, 0, 1, 1],
    "count_include_pad": 0,
    "quantize_linear_zero": 1,
    "swap_axes": False,
    "dense_weights": DENSE_WEIGHTS,
    "weight_rounding": "ROUND",
    "alpha": 0.5,
    "sign_threshold": None,
    "output_order": [0, 1, 1],
}
FAULTS = {
    "normalization_offset": {"mean": 0.4372},
    "round_read_as_floor": {"input_rounding": "FLOOR"},
    "ties_away_from_zero": {"input_rounding": "HALF_UP"},
    "ties_toward_zero": {"input_rounding": "HALF_DOWN"},
    "scale_off_by_one_ulp": {"input_scale": np.nextafter(CORRECT["input_scale"], 1)},
    "narrow_range": {"input_narrow": True},
    "bit_width": {"input_bits": 7},
    "flipped_weight": {"conv_weights": change_one(CONV_WEIGHTS, (0, 0, 0, 0), lambda x: -x or 1)},
    "weight_in_saturated_channel": {"conv_weights": change_one(CONV_WEIGHTS, (3, 1, 1, 0), lambda x: x + 1)},
    "weight_behind_zero_gamma": {"conv_weights": change_one(CONV_WEIGHTS, (2, 1, 0, 1), lambda x: x + 1)},
    "mirrored_kernel": {"conv_weights": CONV_WEIGHTS[..., ::-1]},
    "bias_in_saturated_channel": {"conv_bias": [0.1, -0.2, 0.3, 0.41]},
    "dilated_same_padding": {"auto_pad": "SAME_LOWER"},
    "gamma_in_saturated_channel": {"gamma": [1.1, -0.9, 0, -1]},
    "beta_in_saturated_channel": {"beta": [0.3, 0.2, 0.7, -2e4]},
    "epsilon": {"epsilon": 1e-3},
    "activation_function": {"activation": "Softplus"},
    "zero_point": {"activation_zero": 1},
    "ties_to_even_behind_a_layer": {"activation_rounding": "ROUND"},
    "signedness": {"activation_signed": True},
    "weight_on_constant_input": {"depthwise_weights": change_one(DEPTHWISE_WEIGHTS, (3, 0, 2, 2), np.negative)},
    "shifted_padding": {"depthwise_pads": [2, 1, 0, 1]},
    "leaky_slope": {"slope": 0.1001},
    "threshold_excludes_tie": {"thresholds": change_one(THRESHOLDS, (3, 1), lambda x: np.nextafter(x, 9))},
    "pool_padding": {"pool_pads": [1, 1, 0, 0]},
    "average_counts_padding": {"count_include_pad": 1},
    "quantize_linear_adds_zero_point_first": {"quantize_linear_zero": None},
    "flatten_order": {"swap_axes": True},
    "last_bit_of_8_bit_weight": {"dense_weights": change_one(DENSE_WEIGHTS, (1, 35), lambda x: x - np.sign(x))},
    "folded_weight_rounding": {"weight_rounding": "CEIL"},
    "gemm_alpha": {"alpha": 1.0},
    "sign_of_zero": {"sign_threshold": 1e-45},
    "repeated_output_dropped": {"output_order": [0, 1]},
    "outputs_swapped": {"output_order": [1, 0, 0]},
}


class NamedBuilder(Builder):
    def rename_last(self, name):
        """Give the last node's output a name that does not depend on the number of nodes."""
        self.samples[name] = self.samples[self._nodes[-1].output[0]]
        self._nodes[-1].output[0] = name
        return name


def build_model(**changes):
    options, net = CORRECT | changes, NamedBuilder()
    x = net.add_node("Sub", net.add_input(np.zeros((1, 2, 6, 6))), options["mean"])
    x = net.add_quant(
        x,
        options["input_bits"],
        options["input_scale"],
        narrow=options["input_narrow"],
        rounding=options["input_rounding"],
    )
    x = net.add_conv(x, options["conv_weights"], options["conv_bias"], dilations=[3, 3], pads=[1, 1, 2, 2])
    x = net.add_node(
        "BatchNormalization", x, options["gamma"], options["beta"], [0] * 4, [1] * 4, epsilon=options["epsilon"]
    )
    x = net.add_node(options["activation"], x)
    x = net.add_quant(
        x,
        3,
        0.313,
        options["activation_zero"],
        signed=options["activation_signed"],
        rounding=options["activation_rounding"],
    )
    x = net.add_conv(x, options["depthwise_weights"], group=4, pads=options["depthwise_pads"])
    x = net.add_node(
        "MultiThreshold", net.add_node("LeakyRelu", x, alpha=options["slope"]), options["thresholds"], out_dtype="UINT2"
    )
    x = net.add_node("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2], pads=options["pool_pads"])
    x = net.add_node(
        "AveragePool", x, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=options["count_include_pad"]
    )
    if options["quantize_linear_zero"] is None:
        net.add_node("Identity", x)  # keeps the numbering of later nodes
        net.add_quant(x, 8, 0.2371, 1, signed=False)
    else:
        net.add_node("DequantizeLinear", net.add_node("QuantizeLinear", x, 0.2371, np.uint8(1)), 0.2371, np.uint8(1))
    x = net.add_node(
        "Transpose", net.rename_last("pooled"), perm=[0, 1, 3, 2] if options["swap_axes"] else [0, 1, 2, 3]
    )
    weights = net.add_quant(np.minimum(options["dense_weights"] + 0.25, 127), rounding=options["weight_rounding"])
    scores = net.add_node("Gemm", net.add_node("Flatten", x), weights, alpha=options["alpha"], transB=1)
    if options["sign_threshold"] is None:
        net.add_sign(scores)
    else:
        net.add_node(
            "MultiThreshold", scores, [[options["sign_threshold"]]], out_dtype="BIPOLAR", out_scale=2.0, out_bias=-1.0
        )
    outputs = scores, net.rename_last("signs")
    model = net.build_model(*(outputs[index] for index in options["output_order"]))
    conv = next(node for node in model.graph.node if node.op_type == "Conv")
    conv.attribute.remove(next(attribute for attribute in conv.attribute if attribute.name == "pads"))
    conv.attribute.append(helper.make_attribute("auto_pad", options["auto_pad"]))
    return model


@pytest.fixture
def build_graph(tmp_path, monkeypatch):
    """Return a function that compiles the correct file as far as `lower`, with `mutate` applied to its `Source`."""
    onnx.save(build_model(), tmp_path / "correct.onnx")
    source = frontend.load_source(tmp_path / "correct.onnx")

    def build_with_mutation(mutate):
        monkeypatch.setattr(frontend, "load_source", lambda *_, **__: mutate(source))
        compilation = Compilation(Config(model_path=tmp_path / "correct.onnx", board="ZCU104", target_fps=1))
        assert compilation.graph.nodes
        return compilation

    return build_with_mutation


def require_export_mismatch(build_graph, mutate):
    with pytest.raises(MismatchError) as caught:
        build_graph(mutate)
    assert caught.value.stage == "export"


def test_unmutated_control_passes_every_check(build_graph):
    checks = build_graph(lambda source: source).checks
    assert [(check.stage, check.status) for check in checks] == [
        (x, "passed") for x in ("export", "streamline", "lower")
    ]


@pytest.mark.parametrize("fault", FAULTS)
def test_misread_file_stops_the_build(build_graph, tmp_path, fault):
    onnx.save(build_model(**FAULTS[fault]), tmp_path / "misread.onnx")
    misread = frontend.load_source(tmp_path / "misread.onnx")
    check_source(misread, Golden(misread).compute_reference(generate_stimuli(misread, 2, 0)))  # it is valid in itself
    require_export_mismatch(build_graph, lambda source: replace(misread, original=source.original))


def replace_operation(source, function, /, **changes):
    target = next(x for x in source.operations if isinstance(x, ops.Elementwise) and x.function == function)
    return replace(source, operations=tuple(replace(x, **changes) if x is target else x for x in source.operations))


MUTATIONS = {
    "half_even_as_floor": lambda source: replace_operation(source, "half_even", function="floor"),
    "half_up_as_half_down": lambda source: replace_operation(source, "half_up", function="half_down"),
    "clamp_dropped": lambda source: replace_operation(source, "min", constant=np.float32([[[1e9]]])),
    "sign_taken_for_unsigned": lambda source: replace(source, unsigned_quantizers=(source.quantizers[-1].output,)),
    "input_scale_ignored": lambda source: replace(source, input_scale=0.5),
}


@pytest.mark.parametrize("mutation", MUTATIONS)
def test_wrong_operation_stops_the_build(build_graph, mutation):
    require_export_mismatch(build_graph, MUTATIONS[mutation])


@pytest.mark.parametrize(
    ("function", "mutant"),
    [
        ("bipolar", lambda x: np.where(x > 0, np.float32(1), np.float32(-1))),
        ("bipolar", lambda x: np.copysign(np.float32(1), x)),
        ("bipolar", lambda x: np.where(x >= 0, np.float32(-1), np.float32(1))),
        ("half_even", lambda x: np.floor(x + np.float32(0.5))),
    ],
)
def test_wrong_numpy_quantizer_stops_the_build(build_graph, monkeypatch, function, mutant):
    monkeypatch.setitem(ELEMENTWISE, function, mutant)
    require_export_mismatch(build_graph, lambda source: source)


@settings(max_examples=12)
@given(st.sampled_from([(2, 3000, 1, 1), (2, 300, 3, 3), (3, 2, 5, 5)]), st.integers(0, 2**32))
def test_last_bit_of_any_weight_is_seen_in_a_wide_saturated_layer(tmp_path_factory, shape, seed):
    random, directory = np.random.default_rng(seed), tmp_path_factory.mktemp("weights")
    weights = random.choice([-127.0, 126.0], shape)
    sources = []
    for values in (weights, change_one(weights, tuple(random.integers(shape)), lambda x: x + 1)):
        net = Builder()
        x = net.add_conv(
            net.add_input(np.zeros((1, shape[1], 7, 7)), "INT4"), values, np.full(shape[0], -1e9), strides=[2, 2]
        )
        onnx.save(net.build_model(net.add_sign(x)), directory / "model.onnx")
        sources.append(frontend.load_source(directory / "model.onnx"))
    reference = Golden(sources[1]).compute_reference(generate_stimuli(sources[1], 1, 0))
    check_source(sources[1], reference)
    with pytest.raises(MismatchError, match="conv0"):
        check_source(replace(sources[1], original=sources[0].original), reference)


def test_step_edges_are_the_floats_on_both_sides_of_each_threshold():
    thresholds = np.float32([[-3e20, 1e-40, 0.1], [2.5, 2.5, 7]])
    edges = find_step_edges(lambda x: (x[..., None] >= thresholds).sum(-1), (2,))
    for column, row in enumerate(thresholds):
        assert {*row, *np.nextafter(row, np.float32(-np.inf))} <= set(edges[:, column])
