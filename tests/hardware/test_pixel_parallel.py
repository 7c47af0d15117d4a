"""Targets below the pixel count, which need several pixels per beat. The map widths leave padding pixels."""

import numpy as np
import pytest

from bitfold.dataflow.graph import Add, ArgMax, Concat, Flatten, MaxPool, SumPool, Threshold, Upsample
from bitfold.dataflow.tensors import IntegerRange, Window
from hardware.graphs import RandomNetwork, create_uniform_thresholds

PADDED, INT3 = Window((3, 3), padding=(1, 1, 1, 1)), IntegerRange(-4, 3)


@pytest.mark.parametrize("target_cycles", [75, 45])
def test_convolutions_with_several_pixels_per_beat(target_cycles):
    net = RandomNetwork(frames=4)
    windows = [PADDED, Window((2, 3), (1, 2), (2, 1), (0, 3, 1, 0)), Window((1, 2), (2, 3), (1, 3), (0, 0, 0, 2))]
    for window in [*windows, Window((1, 2), padding=(0, 0, 0, 1)), Window((2, 17), (2, 1))]:
        net.add_activation(net.add_conv(net.add_input((6, 17, 2)), 3, window))
    net.add_activation(net.add_conv(net.add_input((5, 19, 4), INT3), 6, PADDED, INT3, groups=2), INT3)
    design = net.verify_design(target_cycles, stall_seeds=[1])
    assert design.clocks <= target_cycles and all(port.pixels > 1 for port in design.inputs)


@pytest.mark.parametrize("target_cycles", [75, 30])
def test_other_operators_with_several_pixels_per_beat(target_cycles):
    net = RandomNetwork(frames=4)
    x = net.add_input((5, 19, 2), INT3)
    for window in [Window((2, 2), (2, 2)), Window((3, 3), (2, 2), padding=(0, 1, 0, 1)), Window((2, 1), (2, 1))]:
        net.add_node(MaxPool, x, window)
    net.add_node(SumPool, x, Window((1, 2), padding=(0, 1, 0, 0)), (1, 2, 1, 1, 3), (2, *[1] * 18))
    sums = net.add_node(Add, [x, net.add_input((5, 19, 2))], np.array([[30, -20], [1, 5]]))
    requantized = net.add_node(
        Threshold, sums, *create_uniform_thresholds(IntegerRange(0, 255), [0.9, -1.3], [-100, -90])
    )
    net.add_node(ArgMax, net.add_node(Concat, [x, net.add_activation(requantized, INT3)]))
    y = net.add_input((4, 24, 2))
    net.add_node(SumPool, y, Window((4, 24)), (1,), (1,))
    net.add_conv(net.add_node(Flatten, y), 2)
    net.add_node(Upsample, net.add_input((2, 7, 2)), (2, 3))
    assert net.verify_design(target_cycles, stall_seeds=[1]).clocks <= target_cycles


def test_pixels_per_beat_rise_for_padded_consumer_and_fall_after_pool():
    net = RandomNetwork(frames=4)
    padded = net.add_activation(net.add_conv(net.add_input((7, 13, 3)), 4, PADDED))
    net.add_conv(net.add_node(MaxPool, padded, Window((2, 2), (2, 2))), 4, PADDED)
    design = net.verify_design(7 * 13)
    assert design.clocks == 7 * 13 and design.inputs[0].pixels == design.outputs[0].pixels == 1
    assert max(stream.pixels_per_beat for stream in design.streams.values()) == 2
