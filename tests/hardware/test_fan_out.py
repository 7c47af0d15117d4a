"""Units that are wider than one enable can drive: they stay exact, and within the limits on fan-out and logic."""

import pytest

from bitfold.dataflow.graph import Add, Concat, MaxPool
from bitfold.dataflow.tensors import IntegerRange, Window
from bitfold.hardware.stitch import generate_verilog
from bitfold.synthesis import yosys
from hardware.graphs import RandomNetwork


@pytest.fixture(scope="module")
def wide_network():
    net = RandomNetwork(frames=4)
    x = net.add_input((3, 70, 280))
    net.add_node(MaxPool, x, Window((2, 2), (1, 2), padding=(1, 0, 0, 0)))
    net.add_node(MaxPool, x, Window((2, 1), (2, 1)))
    # A fork of four, a multiplexer of their lanes, and converters to and from whole pixels.
    y = net.add_input((2, 2, 135), IntegerRange(0, 3))
    net.add_conv(net.add_node(Concat, [y, y, y, y]), 2, pe=1, simd=22)
    z = net.add_input((2, 2, 100), IntegerRange(-2, 1))
    net.add_node(Add, [z, net.add_activation(z, IntegerRange(0, 7))], net.random.integers(-5, 6, (2, 100)))
    return net


def test_wide_units_are_exact_and_take_the_estimated_cycles(wide_network):
    design = wide_network.verify_design(target_cycles=280)
    assert max(stream.width for stream in design.streams.values()) > 1000


def test_wide_units_meet_the_fan_out_and_timing_limits(wide_network):
    design = wide_network.plan_design(target_cycles=280)
    synthesis = yosys.synthesize_rtl(generate_verilog(design), "xc7")
    assert synthesis.largest_fan_out <= 256
    assert synthesis.logic_delay_ns <= 2.5
    assert synthesis.logic_levels <= 4
    assert synthesis.cost.bram18 == design.cost.bram18
    assert synthesis.cost.luts == pytest.approx(design.cost.luts, rel=0.1)
