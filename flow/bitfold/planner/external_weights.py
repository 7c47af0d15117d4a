"""Selects the layers whose weights are external, with their foldings and bands, and plans the design around them.

    design with all weights on chip --> options of each layer --> integer program --> folding search --> fits?
                                        its own stages, or a      one option each,     with those              |
                                        `StreamedFolding`         within the limits    layers fixed            |
                                                                        ^                                      |
                                                                        +------------- tighter limits <--------+

The program's costs are estimates, since a buffer's depth depends on its neighbours' bands. A bit that is read from DDR
costs what it would in block RAM, each time that it is read. So weights stay on chip while they fit, and bands are as
tall as memory allows.

Bandwidth is shared by rate: each layer counts with the rate that it has while it runs, and these add up to at most the
usable bandwidth. So the schedule holds even when all layers run at once.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, lru_cache
from heapq import nsmallest
from itertools import chain
from math import ceil
from typing import NamedTuple

import numpy as np

from bitfold.common.resources import (
    DEFAULT_COST_WEIGHTS,
    NO_LIMITS,
    PROHIBITIVE_WEIGHT,
    URAM_COST_WEIGHTS,
    CostWeights,
    ResourceLimits,
    Resources,
    sum_resources,
)
from bitfold.common.target import Target
from bitfold.dataflow.graph import Threshold
from bitfold.dataflow.tensors import Tensor
from bitfold.hardware.cells.block_ram import BLOCK_BITS
from bitfold.hardware.cells.ram import Ram
from bitfold.hardware.cost import ceil_div
from bitfold.hardware.design import Design
from bitfold.hardware.matrix.fused_conv import FusedConv
from bitfold.hardware.memory_reader import estimate_master
from bitfold.hardware.stage import DataflowStage
from bitfold.hardware.stream import Layout
from bitfold.hardware.weight_join import WeightJoin
from bitfold.planner.convolutions import UNCONSTRAINED, FoldingConstraint, approximate_logic_cost, get_sole_consumer
from bitfold.planner.implementation import Implementation
from bitfold.planner.port_formats import Ports
from bitfold.planner.search import Search
from bitfold.planner.stage_list import StageListBuilder, list_divisors, list_lane_counts
from bitfold.planner.streamed_layers import MAX_BURST_FRACTION, StreamedFolding
from bitfold.planner.trading import COST_WEIGHT_VARIANTS, URAM_VARIANTS, solve_knapsack

COST_PER_READ_BYTE = 8 * DEFAULT_COST_WEIGHTS.bram18 / BLOCK_BITS
# The fractions of each resource's slack, above the least that the options need, that successive attempts may use.
# Estimates are more often too low than too high.
SLACK_FRACTIONS = (0.9, 0.8, 0.65, 0.5, 0.3, 1, 1.15)
MAX_RETRIES = 4  # of the integer program, each without the options that missed the target
COSTED_SHAPES = 5  # pairs of PE and SIMD for each layer
MAX_EXCESS_PRODUCTS = 1.3  # relative to the fewest products per cycle that meet the target
MEMORY_VARIANTS = (DEFAULT_COST_WEIGHTS, DEFAULT_COST_WEIGHTS._replace(bram18=PROHIBITIVE_WEIGHT))
URAM_MEMORY_VARIANTS = (URAM_COST_WEIGHTS, URAM_COST_WEIGHTS._replace(bram18=PROHIBITIVE_WEIGHT))
BYPASS_WIDTH = 36  # of the FIFO that is assumed for a tensor that waits


class _Option(NamedTuple):
    """One way to build a layer. `folding` is None if its weights stay on chip."""

    cost: Resources
    folding: StreamedFolding | None = None
    cycles: int = 0
    bus_utilization: float = 0
    bytes_per_frame: int = 0

    @property
    def usage(self) -> tuple[float, ...]:
        """The resources, the bandwidth, and -1 for an external layer, so that a limit can require one."""
        return *self.cost.counts, self.bus_utilization, -bool(self.folding)

    @property
    def weighted_cost(self) -> float:
        return self.cost.weighted_cost + COST_PER_READ_BYTE * self.bytes_per_frame


class _StreamedLayer(NamedTuple):
    """All that a layer's external options depend on, but for the target."""

    fused_conv: FusedConv
    activation: Threshold | None
    source: Layout
    constraint: FoldingConstraint
    word_bytes: int
    dsp_weight: float
    has_urams: bool


class ExternalWeightSearch(Search):
    """Its designs read at least one layer's weights from DDR, unless the bandwidth suffices for none."""

    def __init__(self, search: Search, target: Target) -> None:
        """It plans the graph of `search`, with the same ports."""
        super().__init__(search.graph)
        self.port_selector, self.fused_convs = search.port_selector, search.fused_convs
        self._target = target
        self._get_streamed_options = cache(self._list_streamed_options)

    def plan(
        self,
        target_cycles: int,
        constraints: Mapping[str, FoldingConstraint],
        limits: ResourceLimits = NO_LIMITS,
        quick: bool = False,
        cost_weights: CostWeights = DEFAULT_COST_WEIGHTS,
    ) -> Design:
        """If no selection meets `limits` and the target, return the nearest attempt, or the design without DDR."""
        on_chip = super().plan(target_cycles, constraints, NO_LIMITS, True, cost_weights)
        target_cycles = max(target_cycles, on_chip.clocks)
        layers = self._list_options(on_chip, target_cycles, constraints, limits)
        stage_limits = limits.reserve_resources(estimate_master(self._target.memory_word_bytes))
        bounds = np.array([*stage_limits, self._get_bus_limit(on_chip, target_cycles), -1])
        attempts: list[Design] = []
        proposals, retry_count = _propose_selections(layers, bounds), 0
        while (foldings := next(proposals, None)) is not None:
            fixed = {x.fused_conv.conv.name: FoldingConstraint(x.pe, x.simd, streaming=x) for x in foldings}
            design = super().plan(target_cycles, {**constraints, **fixed}, stage_limits, quick, cost_weights)
            if sum(x.bus_utilization for x in design.weight_joins) <= self._get_bus_limit(design, design.clocks):
                attempts.append(design)
                if design.cost.get_utilization(limits) <= 1 and design.clocks <= target_cycles:
                    return design
            # An option assumes the lanes that its input has on chip. Another producer can make its converter too slow.
            slow_layers = {stage.layer for stage in design.stages if stage.cycles_per_frame > target_cycles}
            if retry_count < MAX_RETRIES and (slow := [x for x in foldings if x.fused_conv.conv.name in slow_layers]):
                layers = [[x for x in layer if x.folding not in slow] or layer for layer in layers]
                proposals, retry_count = _propose_selections(layers, bounds), retry_count + 1
        attempts.append(super().plan(target_cycles, constraints, limits, quick, cost_weights))
        return min(attempts, key=lambda x: (max(1, x.cost.get_utilization(limits)), max(x.clocks, target_cycles)))

    def connect_stages(self, selected: Sequence[Implementation], ports: Ports) -> Design:
        """Buffers hold whole bands, and rounding their depths up to powers of two would waste a third of the memory."""
        design = super().connect_stages(selected, ports)
        return replace(design, stages=tuple(stage.with_any_buffer_depth() for stage in design.stages))

    def _get_bus_limit(self, design: Design, cycles: int) -> float:
        return self._target.get_weight_bytes_per_frame(cycles, design.ports) / cycles / self._target.memory_word_bytes

    def _list_options(
        self, on_chip: Design, cycles: int, constraints: Mapping[str, FoldingConstraint], limits: ResourceLimits
    ) -> list[list[_Option]]:
        """Return the options of each layer of `on_chip`. An activation is part of the convolution that it follows."""
        has_urams = self._target.device.urams > 0 and limits.urams >= 1
        owners = {x.name: name for name, x in self._activations.items() if x}
        stages_by_layer = defaultdict[str, list[DataflowStage]](list)
        for stage in on_chip.stages:
            stages_by_layer[owners.get(stage.layer, stage.layer)].append(stage)
        layers = []
        for name, stages in stages_by_layer.items():
            variants = chain(COST_WEIGHT_VARIANTS, URAM_VARIANTS * has_urams)
            options = [
                _Option(sum_resources(x.with_cost_weights(weights).cost for x in stages)) for weights in variants
            ]
            constraint = constraints.get(name, UNCONSTRAINED)
            if name in self._activations and constraint.band_rows != 0:
                fused_conv = self.fused_convs[name]
                source = Layout(fused_conv.input, min(stages[0].buffers[0].source.lanes, fused_conv.input.channels))
                fields = fused_conv, self._activations[name], source, constraint, self._target.memory_word_bytes
                dsp_weights = [DEFAULT_COST_WEIGHTS.dsp] * (limits.dsps >= 1)
                for dsp_weight in dsp_weights + [PROHIBITIVE_WEIGHT] * (on_chip.cost.dsps >= limits.dsps):
                    layer = _StreamedLayer(*fields, dsp_weight, has_urams)
                    options += self._get_streamed_options(layer, cycles, on_chip.clocks)
            if constraint.band_rows:  # it is ignored if that band is too slow
                options = [x for x in options if x.folding and x.folding.band_rows == constraint.band_rows] or options
            layers.append(_drop_dominated(options))
        return layers

    @cached_property
    def _activations(self) -> dict[str, Threshold | None]:
        """For each convolution whose weights may be external, the activation of several bits that alone reads it."""
        activations = {}
        for name, fused_conv in self.fused_convs.items():
            if fused_conv.conv.groups == 1:
                consumer = None if fused_conv.activation else get_sole_consumer(self.graph, fused_conv.output)
                activations[name] = consumer if isinstance(consumer, Threshold) else None
        return activations

    @cached_property
    def _bypasses(self) -> dict[str, list[Tensor]]:
        """For each node, the tensors that wait for it: those that a join takes from another branch of one fork."""
        ancestors = {tensor.name: {tensor.name} for tensor in self.graph.inputs}
        bypasses = defaultdict(list)
        for node in self.graph.nodes:
            branches = [ancestors[tensor.name] for tensor in node.inputs]
            ancestors[node.name] = {node.name}.union(*branches)
            for tensor, own in zip(node.inputs, branches, strict=True):
                for name in {name for other in branches if other & own for name in other - own}:
                    bypasses[name].append(tensor)
        return bypasses

    def _list_streamed_options(self, layer: _StreamedLayer, cycles: int, period: int) -> list[_Option]:
        """`period` is the expected cycles per frame of the whole design, which may be below the target `cycles`."""
        bypasses, options = tuple(self._bypasses.get(layer.fused_conv.conv.name, ())), []
        early_cycles = int(period * (1 - MAX_BURST_FRACTION))
        for shape in dict.fromkeys([*_list_shapes(layer, early_cycles), *_list_shapes(layer, cycles)]):
            for band_rows in list_divisors(shape.output.height):
                word_bits = shape.pe * shape.simd * layer.fused_conv.weight_levels.bits
                if word_bits <= 8 * shape.word_bytes * band_rows * shape.output.width:
                    folding = shape._replace(band_rows=band_rows)
                    options += _estimate_options(
                        folding, layer.source, bypasses, shape.cycles <= early_cycles, layer.has_urams
                    )
        return [option for option in options if option.cycles <= cycles]


@lru_cache(maxsize=2**14)
def _estimate_options(
    folding: StreamedFolding, source: Layout, bypasses: tuple[Tensor, ...], finishes_early: bool, has_urams: bool
) -> list[_Option]:
    """Return an option for each kind of memory. `bypasses` wait for the layer's result."""
    stages = folding.build_stages(StageListBuilder(folding.fused_conv.conv.name, source))
    [(windows, join)] = ((x.buffers[0], x.units[0]) for x in stages if x.units and isinstance(x.units[0], WeightJoin))
    window, band_count = folding.fused_conv.conv.window, join.matrix.band_count
    # The next band arrives while this one is read. A whole map may instead come in one burst, between two frames.
    band_rows = folding.band_rows * window.stride[0]
    rows = band_rows - window.stride[0] + window.span[0] + band_rows * (band_count > 1 or not finishes_early)
    buffers = [buffer for stage in stages for buffer in stage.buffers]
    sized = [replace(x, pixels=rows * x.source.tensor.width) if x is windows else x for x in buffers]
    sized = [replace(buffer, allows_any_depth=True) for buffer in sized]
    # A band's last windows reach into the next band of the input, so the result is two bands late.
    delay = min(1, (1 + (window.kernel[0] > 1)) / band_count) * (1 if finishes_early else 1.25)
    bypass_depths = [ceil(delay * x.pixels * x.channels * x.levels.bits / BYPASS_WIDTH) for x in bypasses]

    units = [unit for stage in stages for unit in stage.units]
    # Describing a unit again takes far longer than costing a memory, so only those that use block RAM are varied.
    varied = [unit for unit in units if unit.cost.bram18]
    logic = sum_resources([*(stage.cost for stage in stages), *(unit.cost * -1 for unit in (*buffers, *varied))])
    cycles, options = max(stage.cycles_per_frame for stage in stages), []
    for weights in MEMORY_VARIANTS + URAM_MEMORY_VARIANTS * has_urams:
        unit_weights = weights._replace(dsp=folding.dsp_weight)
        costs = [unit.with_cost_weights(unit_weights).cost for unit in (*sized, *varied)]
        costs += [Ram(depth, BYPASS_WIDTH, weights).cost for depth in bypass_depths]
        options.append(
            _Option(sum_resources([logic, *costs]), folding, cycles, join.bus_utilization, join.bytes_per_frame)
        )
    return options


def _list_shapes(layer: _StreamedLayer, cycles: int) -> list[StreamedFolding]:
    """Return the most promising PEs and SIMDs that take at most `cycles` per frame, each with a band of one row."""
    fused_conv, source, constraint = layer.fused_conv, layer.source, layer.constraint
    (filters, *_, channels), window = fused_conv.conv.weights.shape, fused_conv.conv.window
    pixel_cycles = min(cycles // fused_conv.output.pixels, constraint.cycles_per_pixel or cycles)
    shapes = set[tuple[int, int]]()
    for pe in [constraint.pe] if constraint.pe else list_lane_counts(filters):
        if max_beats := pixel_cycles // (ceil_div(filters, pe) * window.taps):
            # Multiples and divisors of the source's lanes need only a simple converter.
            min_simd = ceil_div(channels, max_beats)
            divisor = next((x for x in list_divisors(source.lanes) if x >= min_simd), min_simd)
            simds = [min_simd, min_simd + min_simd % 2, min_simd + -min_simd % source.lanes, divisor]
            simds = [constraint.simd] if constraint.simd else [min(simd, channels) for simd in simds]
            shapes.update((pe, simd) for simd in simds if min_simd <= simd <= channels)
    # More products than the target needs finish sooner, and so raise the layer's rate on the bus.
    max_products = MAX_EXCESS_PRODUCTS * min((pe * simd for pe, simd in shapes), default=0) + 1
    shapes = {(pe, simd) for pe, simd in shapes if pe * simd <= max_products}
    # Any other PE leaves the next layer to convert whole pixels.
    shapes = {(pe, simd) for pe, simd in shapes if filters % pe == 0} or shapes

    def approximate_cost(folding: StreamedFolding) -> float:
        converters = sum_resources(stage.cost for stage in folding.convert_input(StageListBuilder("", source)).stages)
        return (
            approximate_logic_cost(fused_conv, (folding.pe, folding.simd)) + converters.luts + converters.flip_flops / 8
        )

    foldings = [
        StreamedFolding(fused_conv, layer.activation, *x, 1, layer.word_bytes, layer.dsp_weight) for x in sorted(shapes)
    ]
    return nsmallest(COSTED_SHAPES, foldings, key=approximate_cost)


def _drop_dominated(options: Sequence[_Option]) -> list[_Option]:
    """Return the options that no other equals or beats in cost, LUTs, blocks and bandwidth."""
    options = sorted(options, key=lambda option: option.weighted_cost)
    usage = np.array([(x.cost.luts, x.cost.bram18, x.cost.urams, x.cost.dsps, *x.usage[-2:]) for x in options])
    return [option for index, option in enumerate(options) if not (usage[:index] <= usage[index]).all(1).any()]


def _propose_selections(layers: Sequence[Sequence[_Option]], bounds: np.ndarray) -> Iterator[list[StreamedFolding]]:
    """Yield the external layers' foldings for each of `SLACK_FRACTIONS`. `bounds` limits `_Option.usage`."""
    options, lengths = [option for layer in layers for option in layer], [len(layer) for layer in layers]
    usage, costs = np.array([option.usage for option in options]), [option.weighted_cost for option in options]
    least = sum(np.min([option.usage for option in layer], axis=0) for layer in layers)
    is_resource, proposed = np.arange(len(bounds)) < len(NO_LIMITS), []
    infeasible_fraction = 0.0
    for fraction in SLACK_FRACTIONS:
        limits = np.where(is_resource, least + fraction * (bounds - least), bounds)
        indices = solve_knapsack(costs, usage, lengths, limits) if fraction > infeasible_fraction else []
        if not indices:
            infeasible_fraction = max(infeasible_fraction, fraction)
        elif (foldings := [folding for index in indices if (folding := options[index].folding)]) not in proposed:
            proposed.append(foldings)
            yield foldings
