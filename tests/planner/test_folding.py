import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bitfold.api import BitfoldError, Compilation, Config
from bitfold.common.devices import Device
from bitfold.common.target import Target
from bitfold.dataflow.tensors import IntegerRange, Window
from bitfold.planner import convolutions
from bitfold.planner.convolutions import FoldingConstraint
from bitfold.planner.folding import FoldingOptimizer
from bitfold.planner.folding_file import format_folding_file, get_folding_constraints, read_overrides
from bitfold.planner.implementation import Implementation
from bitfold.planner.search import Search
from hardware.graphs import RandomNetwork

SIGNS = Path(__file__).parents[2] / "models" / "signs_w1a1.onnx"
ZYNQ = Device.from_part("xc7z020")


@pytest.fixture(scope="module")
def signs():
    return Compilation(Config(model_path=SIGNS, board="ZedBoard")).search


def fold_network(search, strategy=None, fps=None, overrides=None, device=ZYNQ):
    return FoldingOptimizer(search, Target(device, 1e8), overrides or {}).fold(strategy, fps)


def parse_overrides(search, tmp_path, fields):
    (tmp_path / "folding.json").write_text(json.dumps(fields))
    return read_overrides(tmp_path / "folding.json", search.fused_convs)


def parse_nearest_fps(error):
    return float(re.search(r"nearest target_fps that works is ([\d.]+\d)", str(error.value))[1])


def test_filter_element_takes_nine_cycles_per_pixel(signs):
    strategy, design = fold_network(signs, "filter_element")
    assert strategy == "filter_element" and design.clocks <= 9 * 32 * 32
    assert all(matrix.cycles_per_pixel <= 9 for matrix in design.matrix_units)
    three_by_three = [
        (matrix.pe, matrix.simd) for matrix in design.matrix_units if matrix.fused_conv.conv.window.taps == 9
    ]
    assert three_by_three == [(48, 20), (48, 24), (64, 24), (64, 32)]


def test_default_is_auto_within_quarter_of_device(signs):
    small = Device("small", "xc7", 12_000, 100, 10)
    strategy, design = fold_network(signs, device=small)
    assert strategy == "auto" and 2500 < design.cost.occupied_luts <= 3000
    assert fold_network(signs)[0] == "auto"  # although filter_element fits this device


def test_max_is_faster_than_default_and_fits(signs):
    small = Device.from_part("xc7z010")
    (_, quarter), (_, fastest) = fold_network(signs, "auto", device=small), fold_network(signs, fps="max", device=small)
    assert fastest.clocks < quarter.clocks / 2 and fastest.cost.luts <= small.luts


@settings(max_examples=15)
@given(st.floats(200, 90_000))
def test_auto_reaches_any_target_within_factor_of_two(signs, fps):
    _, design = fold_network(signs, fps=fps)
    assert 1e8 / fps / 2 < design.clocks <= 1e8 / fps


def test_unreachable_target_names_layer_and_reachable_target(signs):
    large = Device.from_part("xczu9eg")
    with pytest.raises(BitfoldError, match=r"layer '\w+' takes 160 cycles") as error:
        fold_network(signs, fps=1e7, device=large)
    assert fold_network(signs, fps=parse_nearest_fps(error), device=large)[1].clocks == 160


def test_several_pixels_per_beat_only_if_one_is_too_slow(signs):
    designs = [fold_network(signs, fps=fps)[1] for fps in (97_000.0, 190_000.0)] + [
        fold_network(signs, "auto", device=Device.from_part("xczu9eg"))[1]
    ]
    assert [(design.inputs[0].pixels, design.clocks) for design in designs] == [(1, 1024), (2, 512), (1, 1024)]


def test_scarce_block_ram_is_traded_for_luts(signs):
    _, unconstrained = fold_network(signs, fps=300.0)
    _, traded = fold_network(signs, fps=300.0, device=replace(ZYNQ, bram18=3))
    assert traded.cost.bram18 <= 2 < unconstrained.cost.bram18 and traded.cost.luts > unconstrained.cost.luts
    assert traded.clocks <= 1e8 / 300


def test_dsp_use_follows_device_limit_down_to_zero():
    net, int8 = RandomNetwork(), IntegerRange(-128, 127)
    x = net.add_input((8, 8, 16), int8)
    for _ in range(3):
        net.add_conv(x, 16, levels=int8)
    costs = [fold_network(Search(net.graph), fps=2e5, device=replace(ZYNQ, dsps=dsps))[1].cost for dsps in (220, 80, 0)]
    assert costs[0].dsps > 80 > costs[1].dsps > costs[2].dsps == 0
    assert costs[0].luts < costs[1].luts < costs[2].luts


def test_oversized_target_names_layer_and_target_that_fits(signs):
    small = Device("small", "xc7", 6000, 100, 10)
    with pytest.raises(BitfoldError, match=r"does not fit.*layer '(conv|input)0'") as error:
        fold_network(signs, fps=90_000.0, device=small)
    assert fold_network(signs, fps=parse_nearest_fps(error), device=small)[1].cost.luts <= small.luts


def test_network_too_large_at_any_rate_is_refused(signs):
    with pytest.raises(BitfoldError, match="even at its slowest"):
        fold_network(signs, device=Device("tiny", "xc7", 100, 1, 1))


def test_overrides_accept_finn_names_and_defaults(signs, tmp_path):
    fields = {
        "Defaults": {"PE": [2, ["MVAU_hls"]]},
        "MVAU_hls_0": {"PE": 7, "SIMD": 11, "ram_style": "auto"},
        "mvau_rtl_2": {"simd": "20"},
        "MVAU_9": {"PE": 10},
        "ConvolutionInputGenerator_rtl_0": {"SIMD": 3},
    }
    overrides, ignored = parse_overrides(signs, tmp_path, fields)
    matrices = fold_network(signs, overrides=overrides)[1].matrix_units
    assert [matrix.pe for matrix in matrices] == [7, *[2] * 8, 10]
    assert (matrices[0].simd, matrices[2].simd) == (11, 20)
    assert ignored == ["MVAU_hls_0.ram_style", "ConvolutionInputGenerator_rtl_0"]


def test_written_folding_file_reproduces_design(signs, tmp_path):
    _, design = fold_network(signs, fps=3000.0)
    overrides, _ = parse_overrides(
        signs, tmp_path, json.loads(format_folding_file(get_folding_constraints(design), signs.fused_convs))
    )
    _, replanned = fold_network(signs, fps=3000.0, overrides=overrides)
    assert (replanned.clocks, replanned.cost) == (design.clocks, design.cost)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"MVAU_1": {"PE": 64}}, "MVAU_1 .layer 'conv1'.: PE can be 1 to 20, not 64. The nearest that works is 20"),
        ({"MVAU_0": {"SIMD": 0}}, "layer 'conv0'.*nearest that works is 1"),
        ({"MVAU_0": {"SIMD": 2.5}}, "SIMD must be a whole number"),
        ({"MVAU_0": {"PE": True}}, "PE must be a whole number"),
        ({"MVAU_10": {"PE": 1}}, "no layer 'MVAU_10'.*MVAU_9"),
        ({"MVAU_0": {"PE": 1}, "MVAU_hls_0": {"PE": 2}}, "both name layer 'conv0'"),
        ({"MVAU_0": 4}, "must hold an object"),
    ],
)
def test_illegal_overrides_are_refused(signs, tmp_path, fields, message):
    with pytest.raises(BitfoldError, match=f"folding.json.*{message}"):
        parse_overrides(signs, tmp_path, fields)


def test_override_that_misses_target_is_named(signs, tmp_path):
    overrides, _ = parse_overrides(signs, tmp_path, {"MVAU_2": {"PE": 1, "SIMD": 1}})
    with pytest.raises(BitfoldError, match=r"layer 'conv2' takes 1,24\d,\d+ cycles.*folding file") as error:
        fold_network(signs, fps=1000.0, overrides=overrides)
    fold_network(signs, fps=parse_nearest_fps(error), overrides=overrides)


def test_grouped_layers_need_divisors(tmp_path):
    net = RandomNetwork()
    net.add_conv(net.add_activation(net.add_conv(net.add_input((2, 2, 12)), 12, groups=12)), 16, groups=2)
    with pytest.raises(BitfoldError, match=r"MVAU_0.*SIMD can be one of 1, 2, 3, 6, not 5. The nearest.* is 6"):
        parse_overrides(Search(net.graph), tmp_path, {"VVAU_hls_0": {"PE": 5}, "MVAU_0": {"SIMD": 5}})


def create_perceptron(sizes, levels):
    net = RandomNetwork(frames=2)
    x = net.add_input((1, 1, sizes[0]), levels)
    for size in sizes[1:-1]:
        x = net.add_activation(net.add_conv(x, size, levels=levels), levels)
    net.add_conv(x, sizes[-1], levels=levels)
    return Search(net.graph)


@pytest.mark.parametrize(
    ("foldings", "expected_cycles"),
    [
        ([(32, 10), (32, 8), (32, 8), (1, 8)], 392),  # FINN's keyword spotter: 256 / 32 * 490 / 10
        ([(32, 10)], 392),
        ([None, (16, 16)], 256),
        ([None, None, None, (1, 8)], 384),
    ],
)
def test_omitted_layers_keep_up_with_folding_file(foldings, expected_cycles):
    search = create_perceptron([490, 256, 256, 256, 12], IntegerRange(-3, 3))
    overrides = {name: FoldingConstraint(*x) for name, x in zip(search.fused_convs, foldings, strict=False) if x}
    assert fold_network(search, overrides=overrides)[1].clocks == expected_cycles
    assert fold_network(search, fps="max", overrides=overrides)[1].clocks == expected_cycles
    with pytest.raises(BitfoldError, match=f"takes {expected_cycles} cycles"):
        fold_network(search, fps=1e7, overrides=overrides)
    if len(overrides) == 4:
        assert fold_network(search, "filter_element", overrides=overrides)[1].clocks == expected_cycles


def test_folding_file_that_outruns_input_scan_gives_scan_time():
    net = RandomNetwork(frames=2)
    sums = net.add_conv(net.add_activation(net.add_conv(net.add_input((12, 12, 3)), 8, Window((3, 3), (2, 2)))), 4)
    assert fold_network(Search(net.graph), overrides={sums.name: FoldingConstraint(4, 8)})[1].clocks == 12 * 12


def test_folding_file_faster_than_device_allows_gives_design_that_fits(signs):
    small, last_layer = Device("small", "xc7", 6000, 100, 10), [*signs.fused_convs][-1]
    _, design = fold_network(signs, overrides={last_layer: FoldingConstraint(10, 20)}, device=small)
    assert 0.7 < design.cost.get_utilization(Target(small, 1e8).device_limits) <= 0.85


@pytest.mark.parametrize(("input_count", "levels"), [(784, IntegerRange(-1, 1, 2)), (160, IntegerRange(0, 255))])
def test_nearest_fps_is_fastest_that_dma_feeds(input_count, levels):
    optimizer = FoldingOptimizer(create_perceptron([input_count, 2], levels), Target(ZYNQ, 1e8, "ZedBoard"), {})

    def count_dma_words(fps):
        return max(-(-port.frame_bytes // 8) for port in optimizer.fold("auto", fps)[1].ports)

    fps = float(optimizer.find_nearest_fps(optimizer.fold("auto", 2e7)[1]))
    cycles = round(1e8 / fps)
    assert 5 < count_dma_words(fps) <= cycles
    assert all(count_dma_words(1e8 / faster) > faster for faster in range(cycles - 3, cycles))


@given(st.integers(1, 10**9), st.floats(1, 50))
def test_formatted_fps_is_reachable_and_within_four_digits(cycles, period_ns):
    target = Target(ZYNQ, 1e9 / period_ns)
    assert cycles <= target.get_frame_cycles(float(target.format_fps(cycles))) <= 1.001 * cycles


def test_exact_fps_is_not_rounded_down():
    assert Target(ZYNQ, 1e8).format_fps(20) == "5000000"


def test_pruning_by_lower_bounds_changes_no_design(monkeypatch):
    net, int4 = RandomNetwork(frames=2), IntegerRange(0, 15)
    x = net.add_input((9, 9, 12), int4)
    for filters, groups, window in [(12, 12, Window((3, 3))), (30, 1, Window()), (7, 1, Window((3, 3), (2, 2)))]:
        x = net.add_activation(net.add_conv(x, filters, window, IntegerRange(-7, 7), groups), int4)

    def plan_designs():
        search = Search(net.graph)
        return [(x.clocks, x.cost) for x in (search.plan(cycles, {}) for cycles in (30, 200, 1500, 10**6))]

    pruned = plan_designs()
    monkeypatch.setattr(convolutions, "Implementation", UnboundedImplementation)
    assert plan_designs() == pruned


class UnboundedImplementation(Implementation):
    def __init__(self, sources, result, build_stages, *bounds):
        super().__init__(sources, result, build_stages)


@pytest.mark.parametrize("fps", [None, "max"])
def test_design_for_a_board_is_not_much_faster_than_its_dma(fps):
    search = create_perceptron([784, 16, 10], IntegerRange(-1, 1, 2))
    on_board, bare = (FoldingOptimizer(search, Target(ZYNQ, 1e8, x), {}).fold(None, fps)[1] for x in ("Pynq-Z2", None))
    assert bare.clocks <= 2 and 10 <= on_board.clocks <= 14  # 784 bits take 13 words of 64 bits
