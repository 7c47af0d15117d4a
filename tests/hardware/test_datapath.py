import pytest
from amaranth.hdl import Signal
from amaranth.lib import stream
from hypothesis import given
from hypothesis import strategies as st

from bitfold.common.resources import Resources
from bitfold.hardware.cells.lut_cells import build_gpc
from bitfold.hardware.cells.timing import FROM_REGISTER
from bitfold.hardware.circuit import MAX_FAN_OUT, Circuit
from bitfold.hardware.datapath import Datapath, Kind
from bitfold.hardware.matrix.shift_add import list_signed_digits

pytestmark = pytest.mark.filterwarnings("ignore::amaranth.hdl.UnusedElaboratable")


def build_xor(_, a, b):
    return [a[0] ^ b[0]]


@pytest.mark.parametrize("register_count", [0, 1, 5])
def test_added_registers_delay_the_other_operand_and_are_costed(register_count):
    path, circuit, inputs = Datapath(), Circuit({}), [Signal(3), Signal(3)]
    late, early = path.add_input([3], Kind.CONTROL), path.add_input([3], Kind.CONTROL)
    for _ in range(register_count):
        late = path.add_register(late)
    # Both operations read one chain of registers.
    path.add_operation(build_xor, late, early, widths=[3], cost=Resources(3))
    total = path.add_operation(build_xor, late, early, widths=[3], cost=Resources(3))
    assert (total.cycle, path.cost) == (register_count, Resources(6, flip_flops=6 * register_count))
    result = circuit.add_wire(path.elaborate(circuit, inputs[:1], inputs[1:])[total][0], "result")
    assert [circuit.measure_latency(signal, result) for signal in inputs] == [register_count] * 2


def test_constant_is_not_delayed():
    path = Datapath()
    constant = path.add_input([8], Kind.CONSTANT)
    path.add_operation(build_xor, path.delay_until(path.add_input([1]), 4), constant, widths=[8])
    assert path.cost.flip_flops == 4


def test_copies_beyond_the_fan_out_limit_take_a_second_level():
    path = Datapath()
    flag = path.add_input([1])
    assert [path.add_copies(flag, count).cycle for count in (1, 100, MAX_FAN_OUT + 1)] == [1, 1, 2]
    assert path.add_copies(flag, 3, cycle=7).cycle == 7


def test_wrong_declared_width_fails_at_elaboration():
    path = Datapath()
    path.add_operation(build_xor, *[path.add_input([3])] * 2, widths=[4])
    with pytest.raises(AssertionError, match=r"widths \[3\], but declares \[4\]"):
        path.elaborate(Circuit({}), [Signal(3)])


def test_wrong_declared_latency_fails_at_elaboration():
    circuit, source, result = Circuit({}), stream.Signature(1).create(), stream.Signature(1).create()
    [counter] = circuit.build_loop_counters(circuit.delay(source.valid, 2, reset=True), 5)
    circuit.emit_beat(result, source.payload, counter.wraps)
    circuit.assert_latency(source, result, 3)
    with pytest.raises(AssertionError, match="latency=2, but its circuit has 3"):
        circuit.assert_latency(source, result, 2)


@given(st.integers(-(2**20), 2**20))
def test_signed_digits_add_up_and_are_not_adjacent(value):
    digits = list_signed_digits(value)
    shifts = {shift for _, shift in digits}
    assert sum(sign << shift for sign, shift in digits) == value and not shifts & {shift + 1 for shift in shifts}


@given(st.lists(st.integers(1, 3), min_size=1, max_size=32))
def test_ternary_adder_of_up_to_32_bits_is_within_the_timing_budget(heights):
    assert build_gpc(tuple(heights), len(heights)).meets_timing(FROM_REGISTER)
