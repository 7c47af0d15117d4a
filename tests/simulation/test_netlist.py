"""RTL simulation cannot show a badly inferred memory or multiplier, so one unit of each kind is synthesized."""

import re
from dataclasses import replace

import numpy as np

from bitfold.dataflow.graph import (
    Add,
    ArgMax,
    Concat,
    Crop,
    FloatKeys,
    Lookup,
    MaxPool,
    Multiply,
    Reorder,
    SumPool,
    Threshold,
    Upsample,
)
from bitfold.dataflow.tensors import IntegerRange, Window
from bitfold.hardware.matrix.interleaved import InterleavedUnit
from bitfold.hardware.matrix.unit import MatrixVectorUnit
from bitfold.hardware.parameter_words import compute_parameter_words
from bitfold.hardware.stitch import generate_verilog
from bitfold.hardware.unit import Unit
from bitfold.hardware.units.buffer import Buffer
from bitfold.hardware.units.tiled_buffer import Tile
from bitfold.planner.pacing import pace_design
from bitfold.runtime.driver.parameters import ParameterData
from bitfold.simulation.verilator import Harness, Simulator
from bitfold.synthesis import yosys
from hardware.graphs import create_uniform_thresholds
from hardware.streamed_graphs import StreamedNetwork
from hardware.tiled_graphs import force_tiles

PADDED = Window((3, 3), padding=(1, 1, 1, 1))


def find_leaf_classes(base):
    return set().union(*map(find_leaf_classes, base.__subclasses__())) or {base}


def test_netlist_of_every_unit_type_matches_the_graph(monkeypatch, unoptimized_simulators):
    net, nibble = StreamedNetwork(word_bytes=8, frames=3), IntegerRange(0, 15)
    x = net.add_input((4, 150, 3), IntegerRange(0, 255))
    sums = net.add_conv(x, 4, PADDED, pe=2, simd=9)
    even = net.add_node(
        Threshold,
        sums,
        *create_uniform_thresholds(IntegerRange(0, 255), [0.37, -0.0713, 0.21, 0.5], [-300, -900, 0, 7]),
    )
    small = net.add_node(MaxPool, even, Window((2, 2), (2, 2)))
    uneven = net.add_activation(net.add_conv(small, 4, Window((2, 3), (1, 25)), pe=2, simd=2), nibble)
    signs = net.add_activation(net.add_conv(net.add_node(Upsample, uneven, (3, 3)), 40, PADDED, pe=4, simd=4))
    wide = net.add_conv(signs, 20, Window((3, 3), (3, 3)), pe=4, simd=8)
    tiled = net.add_conv(uneven, 8, Window((1, 2), padding=(0, 1, 0, 0)), pe=4, simd=2)
    force_tiles(monkeypatch, lambda conv: Tile(1, 3) if conv.name == tiled.name else None)
    joined = net.add_node(Concat, [wide, net.add_node(Add, [uneven, uneven], np.array([[1, 2, 3, 4], [-1, 1, 0, 2]]))])
    net.add_node(ArgMax, joined)
    net.add_node(Lookup, uneven, np.random.default_rng(0).integers(100, size=(4, 16)))
    net.add_node(FloatKeys, uneven, ("add",), np.float32([[0.1, -7, 1e-3, -2.5]]))
    net.add_node(SumPool, joined, Window((1, 2)), (1,), (2, 3))
    net.add_conv(even, 4, Window((1, 2), (2, 50)), IntegerRange(-128, 127), pe=4, simd=2)
    net.add_activation(net.add_streamed_conv(uneven, 3, Window(), IntegerRange(-2, 1), 1, 2, 1), IntegerRange(0, 3))
    shuffled = net.add_node(Reorder, uneven, np.arange(12).reshape(3, 2, 2).swapaxes(0, 1))
    net.add_node(Multiply, [net.add_node(Crop, shuffled, (0, column), (2, 2)) for column in (0, 1)])
    unrolled = net.add_conv(net.add_input((100, 150, 3), nibble), 2, levels=IntegerRange(-7, 7))
    starts = np.median(net.values[unrolled.name], (0, 1, 2)) - 20
    net.add_node(Threshold, unrolled, *create_uniform_thresholds(IntegerRange(0, 63), [0.75] * 2, starts))
    # Its rows are so long that it needs several pixels per cycle.
    long = net.add_node(Upsample, net.add_input((100, 150, 1)), (1, 3))
    net.add_node(MaxPool, net.add_conv(long, 1, Window((1, 2), padding=(0, 1, 0, 0))), Window((1, 3), (10, 2)))
    net.add_conv(net.add_input((100, 199, 1)), 1, Window((1, 1), (10, 2), padding=(0, 2, 0, 2)))
    net.add_conv(net.add_input((1, 1, 5), nibble), 20, levels=IntegerRange(-1, 1), pe=4, simd=1)
    net.nodes[-1] = replace(net.nodes[-1], declared_weights=IntegerRange(-1, 1))
    net.add_activation(net.nodes[-1].output, IntegerRange(0, 7))
    net.nodes[-1] = replace(net.nodes[-1], is_writable=True)
    design, graph = pace_design(net.plan_design(20_000)), net.graph
    # The netlist of a search takes minutes. `check_netlist()` on such a config simulates it.
    unit_types = {x for x in find_leaf_classes(Unit) if not x.__module__.startswith("bitfold.hardware.detection")}
    unit_types |= {Buffer, InterleavedUnit, MatrixVectorUnit}  # which have subclasses
    assert unit_types - {type(unit) for unit in (*design.all_units, *design.base_units)} == set()

    rtl = generate_verilog(design)
    assert {"RAMB18E1", "RAM32M", "DSP48E1", "LUT6_2"} <= set(
        re.findall(r"(?m)^  (\w+) ", yosys.synthesize_netlist(rtl))
    )
    parameters = ParameterData(compute_parameter_words(design).tobytes(), design.weight_image, design.memory_word_bytes)
    with Simulator.from_netlist(rtl, Harness.from_design(design, graph), parameters).run(
        [net.values[x.name] for x in graph.inputs]
    ) as run:
        for tensor, values in zip(graph.outputs, run.outputs, strict=True):
            np.testing.assert_array_equal(values, net.values[tensor.name])
            assert len(np.unique(values)) > 1
