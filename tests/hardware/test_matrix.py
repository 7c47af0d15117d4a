import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from bitfold.common.resources import DEFAULT_COST_WEIGHTS
from bitfold.dataflow.execute import compute_node
from bitfold.dataflow.graph import Threshold
from bitfold.dataflow.tensors import BIPOLAR, IntegerRange, Tensor, Window
from bitfold.hardware.matrix.direct import BitwiseProducts
from bitfold.hardware.matrix.dsp_packed import DspPacked
from bitfold.hardware.matrix.unit import PRODUCT_CIRCUITS
from bitfold.hardware.matrix.winograd import WinogradCarry, WinogradLut, WinogradRom
from bitfold.hardware.units.requantize import Requantize, fit_linear_requantization
from hardware.graphs import RandomNetwork, create_uniform_thresholds

PADDED = Window((3, 3), padding=(1, 1, 1, 1))
UINT8, INT3, TERNARY = IntegerRange(0, 255), IntegerRange(-4, 3), IntegerRange(-1, 1)
both_forms = pytest.mark.parametrize("primitives", [False, True], ids=["portable", "primitives"])


@both_forms
def test_binary_layers_at_each_depth_of_weight_memory(primitives):
    net = RandomNetwork()
    for pe, simd in [(12, 36), (6, 18), (5, 7), (4, 3), (1, 4), (2, 1)]:
        net.add_activation(net.add_conv(net.add_input((4, 3, 4)), 12, PADDED, pe=pe, simd=simd))
    net.add_activation(net.add_conv(net.add_input((1, 1, 400)), 48, pe=15, simd=10))  # 4 blocks wide, and 6 bits
    products = [matrix.products for matrix in net.verify_design(primitives=primitives).matrix_units]
    assert {type(circuit) for circuit in products} == {BitwiseProducts, WinogradLut, WinogradRom}
    assert any(circuit.cost.bram18 for circuit in products)


@both_forms
def test_wider_weights_and_inputs(primitives):
    net = RandomNetwork()
    cases = [
        (UINT8, BIPOLAR, 5, 6),
        (INT3, INT3, 6, 5),
        (BIPOLAR, TERNARY, 6, 4),
        (TERNARY, IntegerRange(-128, 127), 1, 2),
    ]
    for inputs, weights, pe, simd in [
        *cases,
        (IntegerRange(-3, 3, 2), IntegerRange(0, 3), 3, 3),
        (IntegerRange(-3, 6, 3), INT3, 1, 6),
    ]:
        net.add_conv(
            net.add_input((3, 4, 3), inputs), 6, Window((2, 1), padding=(1, 0, 0, 0)), weights, pe=pe, simd=simd
        )
    for weights, simd in [(BIPOLAR, 8), (TERNARY, 5)]:
        net.add_conv(net.add_input((2, 1, 160), IntegerRange(0, 31)), 6, levels=weights, pe=6, simd=simd)
    assert WinogradCarry in {type(matrix.products) for matrix in net.verify_design(primitives=primitives).matrix_units}


@both_forms
def test_wide_weights_are_packed_into_dsps(primitives):
    """The first two filters have the extreme weights, and the inputs include the extremes: no field may overflow."""
    net, int8, int4, window = (
        RandomNetwork(),
        IntegerRange(-128, 127),
        IntegerRange(-7, 7),
        Window((2, 1), padding=(1, 0, 0, 0)),
    )
    cases = [  # inputs, weights, channels, groups, PE, SIMD and DSPs
        (UINT8, int8, 3, 1, 2, 3, 3),
        (int8, UINT8, 1, 1, 3, 1, 2),
        (IntegerRange(-60, 60, 4), IntegerRange(-40, -9), 3, 1, 2, 5, 5),
        (IntegerRange(0, 15), int4, 20, 1, 3, 11, 11),
        (UINT8, IntegerRange(-127, 127), 1, 1, 6, 2, 6),
        (UINT8, int4, 4, 2, 6, 2, 8),
    ]
    for inputs, levels, channels, groups, pe, simd, _ in cases:
        weights = net.draw_values(levels, (6, 2, 1, channels // groups))
        weights[0], weights[1] = levels.low, levels.high
        x = net.add_input((3, 2, channels), inputs)
        sums = net.add_conv(x, 6, window, groups=groups, pe=pe, simd=simd, weights=weights)
    net.add_activation(sums)
    products = [matrix.products for matrix in net.verify_design(primitives=primitives).matrix_units]
    assert {type(circuit) for circuit in products} == {DspPacked}
    assert [circuit.cost.dsps for circuit in products] == [case[-1] for case in cases]


def test_units_with_replicated_registers():
    """Each layer has a net that would drive over 256 pins: an input, an address, an enable or the padding flag."""
    net, int4 = RandomNetwork(frames=3), IntegerRange(-8, 7)
    for channels, inputs, filters, weights, pe, simd in [
        (6, BIPOLAR, 131, BIPOLAR, 131, 2),
        (34, BIPOLAR, 122, TERNARY, 121, 2),
        (4, IntegerRange(0, 1), 70, int4, 35, 2),
        (162, BIPOLAR, 8, BIPOLAR, 8, 11),
        (150, BIPOLAR, 64, BIPOLAR, 8, 150),
        (41, UINT8, 1, BIPOLAR, 1, 40),
    ]:
        net.add_conv(net.add_input((1, 2, channels), inputs), filters, levels=weights, pe=pe, simd=simd)
    net.verify_design()


def test_groups_strides_and_dilations():
    net, window = RandomNetwork(), Window((3, 2), (2, 3), (1, 2), (2, 0, 1, 3))
    for channels, filters, groups, pe, simd in [(5, 5, 5, 2, 1), (4, 8, 4, 1, 1), (6, 12, 2, 3, 3), (6, 6, 3, 6, 2)]:
        net.add_activation(
            net.add_conv(net.add_input((7, 8, channels)), filters, window, INT3, groups, pe, simd), TERNARY
        )
    for simd in (2, 11):
        net.add_conv(net.add_input((8, 9, 3)), 4, window, pe=3, simd=simd)
    net.verify_design()


def test_padding_of_bipolar_data_counts_as_zero():
    net = RandomNetwork()
    sums = net.add_conv(net.add_input((4, 4, 1), values=1), 1, PADDED, weights=np.ones((1, 3, 3, 1), int))
    assert net.values[sums.name][0, ..., 0].tolist() == [[4, 6, 6, 4], [6, 9, 9, 6], [6, 9, 9, 6], [4, 6, 6, 4]]
    net.verify_design()


def test_large_bias_tables_use_block_ram():
    net = RandomNetwork(frames=3)
    net.add_activation(net.add_conv(net.add_input((3, 4, 8)), 90, PADDED, pe=2, simd=24))
    net.add_conv(net.add_input((1, 2, 9), INT3), 700, pe=1, simd=9)
    assert all(matrix.cost.bram18 > matrix.products.cost.bram18 for matrix in net.verify_design().matrix_units)


def test_thresholds_outside_accumulator_range_give_constant_outputs():
    net = RandomNetwork()
    for levels in (BIPOLAR, IntegerRange(0, 3)):
        sums = net.add_conv(net.add_input((2, 2, 8)), 4, pe=2, simd=3)
        thresholds = np.repeat([[-(10**9)], [10**9], [-(10**9)], [10**9]], levels.top_code, 1)
        result = net.add_node(Threshold, sums, thresholds, np.array([False, False, True, True]), levels)
        assert (net.values[result.name] == [levels.high, levels.low, levels.low, levels.high]).all()
    net.verify_design()


@both_forms
def test_activations_of_2_to_8_bits(primitives):
    net = RandomNetwork()
    for levels, pe in [(TERNARY, 3), (IntegerRange(-7, 7), 2), (UINT8, 1), (IntegerRange(-127, 127), 2)]:
        net.add_activation(
            net.add_conv(net.add_input((5, 5, 2), IntegerRange(0, 63)), 5, levels=INT3, pe=pe, simd=1), levels
        )
    net.verify_design(primitives=primitives)


@given(st.floats(0.003, 40), st.booleans(), st.floats(-3000, 3000), st.sampled_from([IntegerRange(-7, 7), UINT8]))
@example(1.15, False, 0.0, UINT8)
def test_linear_requantization_equals_thresholds_on_every_input(slope, is_descending, start, levels):
    sums = Tensor("sums", 1, 1, 1, IntegerRange(-2000, 2000))
    node = Threshold("act", (sums,), *create_uniform_thresholds(levels, [-slope if is_descending else slope], [start]))
    (slopes, intercepts, shift), codes = fit_linear_requantization(node), np.arange(4001)[:, None]
    requantized = ((slopes * codes + intercepts) >> shift).clip(0, levels.top_code)
    np.testing.assert_array_equal(levels.to_values(requantized), compute_node(node, codes - 2000))


def test_only_uniform_thresholds_use_requantize():
    net, slopes, starts = RandomNetwork(), [0.37, -0.0713, 2.9, 0.5, -1.0], [-300.2, -900, 0, -(10**6), 7]
    for levels in (UINT8, IntegerRange(-31, 31)):
        sums = net.add_conv(net.add_input((9, 9, 2), UINT8), 5, levels=INT3, pe=2, simd=1)
        net.add_node(Threshold, sums, *create_uniform_thresholds(levels, slopes, starts))
    assert (
        fit_linear_requantization(net.nodes[-1])
        and net.add_activation(sums, UINT8)
        and not fit_linear_requantization(net.nodes[-1])
    )
    assert sum(isinstance(unit, Requantize) for unit in net.verify_design().all_units) == 2


def test_degenerate_layers():
    net = RandomNetwork()
    for value, pe in [(0, 1), (0, 5), (1, 5), (-1, 1), (-6, 5)]:
        net.add_conv(net.add_input((2, 2, 6), INT3), 5, pe=pe, weights=np.full((5, 1, 1, 6), value))
    constant = net.add_activation(net.add_conv(net.add_input((1, 1, 1)), 1, weights=np.zeros((1, 1, 1, 1), int)))
    net.add_conv(constant, 2, Window((2, 2), padding=(3, 3, 3, 3)), IntegerRange(-12, 12, 6))
    net.add_activation(
        net.add_conv(net.add_input((1, 7, 1), IntegerRange(5, 5)), 1, Window((1, 3)), IntegerRange(3, 9, 3)), INT3
    )
    net.verify_design()


@given(
    st.tuples(st.integers(1, 40), st.integers(1, 80), st.just(1), st.integers(1, 5000)),
    st.sampled_from([BIPOLAR, TERNARY, INT3, UINT8]),
    st.integers(1, 8),
)
def test_product_circuit_cost_is_at_least_its_lower_bound(folding, weights, input_bits):
    circuits = [kind(*folding, weights, input_bits, 0, 24, DEFAULT_COST_WEIGHTS) for kind in PRODUCT_CIRCUITS]
    for circuit in circuits:
        if circuit.is_applicable:
            assert circuit.min_cost.get_utilization(circuit.cost) <= 1
