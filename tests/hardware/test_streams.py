"""Windows, pools, joins and buffers, where the order and the timing of beats matter."""

from dataclasses import replace

import numpy as np
import pytest

from bitfold.dataflow.graph import Add, ArgMax, Concat, Flatten, MaxPool, SumPool, Upsample
from bitfold.dataflow.tensors import IntegerRange, Window
from bitfold.runtime.errors import BitfoldError
from hardware.graphs import RandomNetwork

PADDED = Window((3, 3), padding=(1, 1, 1, 1))
INT3 = IntegerRange(-4, 3)


def test_width_converters_between_any_lanes():
    net = RandomNetwork()
    for pe, simd in [(2, 6), (6, 2), (3, 4), (4, 3), (5, 14), (14, 5), (4, 8), (1, 14)]:
        x = net.add_activation(net.add_conv(net.add_input((2, 3, 2), INT3), 14, pe=pe, simd=2), IntegerRange(0, 3))
        net.add_conv(x, 3, Window((1, 2)), pe=2, simd=simd)
    net.verify_design()


@pytest.mark.parametrize("target_cycles", [None, 10_000], ids=["fast", "slow"])
def test_pools_with_remainders_overlap_and_padding(target_cycles):
    net = RandomNetwork()
    windows = [Window((2, 2), (2, 2)), Window((3, 3), (2, 2), padding=(0, 0, 1, 1)), PADDED, Window((5, 4), (9, 9))]
    for window in [*windows, Window((2, 2), (3, 3)), Window((2, 2), dilation=(2, 1))]:
        for x in (net.add_input((5, 5, 30), INT3), net.add_input((5, 4, 3))):
            rows, columns = net.add_node(MaxPool, x, window).shape[:2]
            uneven = window == PADDED
            net.add_node(SumPool, x, window, (1 + 2 * uneven, *[1] * (rows - 1)), (*[1] * (columns - 1), 1 + uneven))
    net.verify_design(target_cycles)


def test_arg_max_takes_the_lowest_index_of_a_tie():
    net = RandomNetwork()
    indices = net.add_node(ArgMax, net.add_input((1, 2, 3), IntegerRange(-16, 15), values=[[-5, -2, -9], [4, 4, 4]]))
    assert net.values[indices.name][0].ravel().tolist() == [1, 0]
    for pe in (1, 4, 10):
        net.add_node(ArgMax, net.add_conv(net.add_input((3, 3, 4)), 10, pe=pe))
    net.verify_design()


@pytest.mark.parametrize("target_cycles", [None, 10_000], ids=["fast", "slow"])
def test_joins_upsampling_and_flattening(target_cycles):
    net = RandomNetwork()
    x = net.add_input((3, 4, 6), INT3)
    left, right = net.add_conv(x, 6, pe=4), net.add_activation(net.add_conv(x, 6, PADDED, pe=3))
    net.add_node(Add, [left, right, x], net.random.integers(-5, 6, (3, 6)))
    joined = net.add_node(Concat, [right, x, right, net.add_activation(net.add_conv(x, 5, pe=2), IntegerRange(0, 3))])
    net.add_conv(net.add_node(Flatten, net.add_node(Upsample, joined, (2, 3))), 2, simd=23)
    net.verify_design(target_cycles)


def test_full_map_window_with_slow_source():
    net = RandomNetwork()
    for simd in (2, 32):
        slow = net.add_activation(net.add_conv(net.add_input((4, 4, 8)), 2, pe=1, simd=1))
        net.add_conv(slow, 3, Window((4, 4)), simd=simd)
    net.verify_design(stall_seeds=range(1, 9))


def test_results_do_not_depend_on_previous_frames():
    net = RandomNetwork(frames=3)
    first, second = net.draw_values(INT3, (2, 8, 8, 2))
    for simd in (1, 18):
        x = net.add_input((8, 8, 2), INT3, values=np.stack([first, second, first]))
        result = net.values[net.add_conv(x, 2, Window((3, 3), (2, 2)), pe=1, simd=simd).name]
        assert (result[0] == result[2]).all() and (result[0] != result[1]).any()
    net.verify_design()


@pytest.fixture(scope="module")
def skip_connection():
    net = RandomNetwork(frames=4)
    x = y = net.add_input((6, 90, 4))
    for _ in range(3):
        y = net.add_activation(net.add_conv(y, 4, PADDED))
    net.add_node(Add, [x, y], np.ones((2, 4), int))
    return net


def test_skip_connection_buffer_covers_latency_of_other_branch(skip_connection):
    design = skip_connection.verify_design(target_cycles=5000, stall_seeds=range(1, 5))
    [join] = [stage for stage in design.stages if len(stage.buffers) == 2]
    assert 3 * 90 <= join.buffers[0].pixels < 6 * 90


def test_deadlock_stops_simulation_and_names_full_buffer(skip_connection):
    design = skip_connection.plan_design(target_cycles=5000)
    [join] = [stage for stage in design.stages if len(stage.buffers) == 2]
    undersized = replace(join, buffers=(replace(join.buffers[0], pixels=8), join.buffers[1]))
    broken = replace(design, stages=tuple(undersized if stage is join else stage for stage in design.stages))
    with pytest.raises(BitfoldError, match=rf"stopped moving.*'{join.buffers[0].result.name}'"):
        with skip_connection.create_simulator(broken).run([skip_connection.values["input0"]]):
            pass
