"""Lookup tables at any lane count, in LUTs and in block RAM."""

import pytest

from bitfold.dataflow.graph import Lookup
from bitfold.dataflow.tensors import IntegerRange
from bitfold.hardware.stitch import generate_verilog
from bitfold.synthesis import yosys
from hardware.graphs import RandomNetwork


def add_lookup(net, x, entry_count, shift=0, first_index=0, bits=5):
    return net.add_node(Lookup, x, net.random.integers(2**bits, size=(x.channels, entry_count)), shift, first_index)


def test_lookup_shifts_and_clamps_the_input_code():
    net = RandomNetwork(frames=2)
    x = net.add_input((1, 8, 1), IntegerRange(-7, 7, 2), values=[[value] for value in range(-7, 8, 2)])
    y = net.add_node(Lookup, x, net.values[x.name][0, 0, 5:7].T, 1, 1)  # the table is [[3, 5]]
    assert net.values[y.name][0].ravel().tolist() == [3, 3, 3, 3, 5, 5, 5, 5]


def test_lookup_is_exact_at_any_lane_count():
    net = RandomNetwork()
    for pe in (1, 3, 7):
        add_lookup(net, net.add_conv(net.add_input((2, 3, 12)), 7, pe=pe), 5, shift=1, first_index=4)
    add_lookup(net, net.add_input((2, 3, 5), IntegerRange(-512, 511)), 700, first_index=200, bits=12)
    add_lookup(net, net.add_input((2, 3, 2), IntegerRange(0, 3)), 4)
    add_lookup(net, net.add_input((2, 3, 2)), 1)
    add_lookup(net, net.add_input((12, 16, 2), IntegerRange(0, 7)), 6, first_index=1)
    design = net.verify_design(target_cycles=100)
    assert max(stream.pixels_per_beat for stream in design.streams.values()) > 1


def test_lookup_meets_the_fan_out_and_timing_limits():
    net = RandomNetwork()
    add_lookup(net, net.add_input((1, 1, 10), IntegerRange(-4096, 4095)), 801, shift=1, first_index=1234, bits=13)
    design = net.plan_design(target_cycles=10)
    synthesis = yosys.synthesize_rtl(generate_verilog(design), "xc7")
    assert synthesis.largest_fan_out <= 256
    assert synthesis.logic_levels <= 4
    assert synthesis.cost.bram18 == design.cost.bram18 > 0
    assert synthesis.cost.luts == pytest.approx(design.cost.luts, rel=0.3)
