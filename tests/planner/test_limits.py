"""Resource limits, and the fastest design within them."""

import re
import zlib
from dataclasses import replace
from functools import cache
from math import inf
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bitfold.common.devices import Device
from bitfold.common.resources import ResourceLimits, Resources
from bitfold.common.target import Target
from bitfold.dataflow.graph import Threshold
from bitfold.dataflow.tensors import IntegerRange, Window
from bitfold.hardware.stitch import generate_verilog
from bitfold.planner import fit
from bitfold.planner.fastest import QUICK, SCARCITY_PROFILES, THOROUGH, find_fastest_design
from bitfold.planner.folding import FoldingOptimizer
from bitfold.planner.search import Search
from bitfold.runtime.errors import BitfoldError
from bitfold.synthesis.yosys import synthesize_rtl
from hardware.graphs import RandomNetwork, create_uniform_thresholds

ZYNQ = Device.from_part("xc7z020")


def create_network(bits):
    net, levels = RandomNetwork(frames=4), IntegerRange(0, 2**bits - 1)
    weights = IntegerRange(-(2**bits) + 1, 2**bits - 1)
    sums = net.add_conv(net.add_input((12, 12, 6), levels), 24, Window((3, 3)), weights)
    thresholds = create_uniform_thresholds(levels, [0.02] * 24, range(24))
    net.add_conv(net.add_node(Threshold, sums, *thresholds), 20, Window((3, 3), (2, 2)), weights)
    return net


@cache
def create_search(bits):
    return Search(create_network(bits).graph)


def fold_network(bits, fps, device=ZYNQ, board=None, **limits):
    target = Target(device, 1e8, board, ResourceLimits(**limits))
    return FoldingOptimizer(create_search(bits), target, {}).fold("auto", fps)[1]


def get_max_cycles(bits, **limits):
    try:
        design = fold_network(bits, "max", **limits)
    except BitfoldError:
        return inf
    assert all(getattr(design.cost, name) <= limit for name, limit in limits.items())
    return design.clocks


@settings(max_examples=12)
@given(st.sampled_from([1, 4]), st.data())
def test_max_is_never_slower_with_a_larger_limit(bits, data):
    limits = {name: data.draw(st.integers(0, high)) for name, high in {"luts": 6000, "bram18": 6, "dsps": 30}.items()}
    name = data.draw(st.sampled_from(list(limits)))
    growth = data.draw(st.integers(1, 200 if name == "luts" else 3))
    assert get_max_cycles(bits, **limits | {name: limits[name] + growth}) <= get_max_cycles(bits, **limits)


@settings(max_examples=20)
@given(st.integers(0, 1000), st.integers(1, 100))
def test_fastest_design_is_monotone_for_an_erratic_search(seed, min_cycles):
    """The search's cycles and LUTs vary by a factor of two from target to target."""

    @cache
    def plan_design(target_cycles, profile):
        noise = zlib.crc32(repr((seed, target_cycles, profile)).encode())
        cycles = max(1, round(target_cycles * (1 - (noise % 100 / 100) ** 4 / 2)))
        return SimpleNamespace(clocks=cycles, cost=Resources(1e6 / cycles * (1 + noise // 100 % 100 / 100)))

    def find_cycles(luts):
        def plan_if_fits(*arguments):
            return design if (design := plan_design(*arguments)).cost.luts <= luts else None

        slowest = SimpleNamespace(clocks=10**6, cost=Resources(1))
        return find_fastest_design(plan_if_fits, [QUICK, *SCARCITY_PROFILES, THOROUGH], slowest, min_cycles).clocks

    limits = range(100, 8000, 100)
    cycles = list(map(find_cycles, limits))
    assert cycles == sorted(cycles, reverse=True)
    assert all(found <= 1.1 * max(min_cycles, 2e6 / luts) for found, luts in zip(cycles, limits, strict=True))


@pytest.mark.parametrize("fps", ["max", 5000.0])
def test_limit_of_zero_forbids_a_resource(fps):
    unlimited = fold_network(4, 5000.0).cost
    assert unlimited.bram18 and unlimited.dsps
    design = fold_network(4, fps, luts=6000, bram18=0, dsps=0, urams=0)
    assert (design.cost.bram18, design.cost.dsps) == (0, 0) and design.clocks <= 1e8 / 5000


def test_refusal_names_the_limit_and_settings_that_work():
    with pytest.raises(BitfoldError, match=r"LUTs, above max_luts 3,000, the largest part in layer 'conv") as error:
        fold_network(4, 100_000.0, luts=3000, dsps=0)
    fps, luts = re.search(r"works is ([\d.]+)\. Raise max_luts to (\d+) to keep", str(error.value)).groups()
    assert fold_network(4, float(fps), luts=3000, dsps=0).cost.luts <= 3000
    assert fold_network(4, 100_000.0, luts=int(luts), dsps=0).cost.dsps == 0


def test_limit_below_the_smallest_design_is_refused():
    with pytest.raises(BitfoldError, match=r"even at its slowest.*above max_luts 0.*max_luts to (\d+)\.$") as error:
        fold_network(1, "max", luts=0)
    fold_network(1, "max", luts=int(re.findall(r"\d+", str(error.value))[-1]))


def test_max_leaves_room_for_the_shell_and_dmas():
    device = replace(ZYNQ, luts=12_000, dsps=0)
    bare, on_board = fold_network(4, "max", device), fold_network(4, "max", device, "ZedBoard")
    overhead = fit.estimate_overhead(on_board, Target(device, 1e8, "ZedBoard"))
    assert overhead.luts > 4000 and on_board.clocks > bare.clocks
    for cost in bare.cost, on_board.cost + overhead:
        assert 0.6 * device.luts < cost.luts + cost.route_throughs <= 0.85 * device.luts
        assert cost.flip_flops <= 0.85 * 2 * device.luts


def test_traded_design_is_exact_and_synthesizes_without_blocks(monkeypatch):
    net = create_network(4)
    design = Search(net.graph).plan(20_000, {}, ResourceLimits(bram18=0, dsps=0))
    monkeypatch.setattr(net, "plan_design", lambda _: design)
    net.verify_design(stall_seeds=(1,))
    cost = synthesize_rtl(generate_verilog(design), "xc7").cost
    assert (cost.bram18, cost.dsps) == (0, 0)
