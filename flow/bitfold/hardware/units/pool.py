"""Maxima and sums over windows, and the arg-max over channels."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple, Self

import numpy as np
from amaranth.hdl import Cat, Const, Mux, Signal, Value

from bitfold.common.resources import CostWeights, Resources, sum_resources
from bitfold.dataflow.tensors import IntegerRange, Window
from bitfold.hardware.cells.fan_out import (
    align_stream,
    build_masked_register,
    count_distribution_cycles,
    distribute_signal,
)
from bitfold.hardware.cells.ram import DelayLine
from bitfold.hardware.cells.reduction_tree import build_reduction_tree, count_tree_levels
from bitfold.hardware.circuit import Circuit, Counter
from bitfold.hardware.cost import estimate_adder, estimate_comparator, estimate_counters
from bitfold.hardware.stream import Layout, Stream
from bitfold.hardware.unit import Pipeline
from bitfold.hardware.units.sliding_window import get_last_tap_pixels

Combine = Callable[..., Value]


def build_max(a: Value, b: Value, is_first: Value | int = 0) -> Value:
    """Return the larger of `a` and `b`, or `a` if `is_first`."""
    return Mux(is_first | (a > b), a, b)


def build_sum(a: Value, b: Value, is_first: Value | int = 0) -> Value:
    return a + Mux(is_first, 0, b)


@cache
def _estimate_combination(bits: int, is_sum: bool) -> Resources:
    """Estimate one sum or maximum of two values, with its register."""
    if is_sum:
        return estimate_adder(bits)
    return Resources(bits, flip_flops=bits) + (estimate_comparator(bits) if bits > 2 else Resources())


class Reduction(NamedTuple):
    """Combines `group_size` beats that are `distance` beats apart, with the partial results in a delay line.

    An axis has `extent` positions of `distance` beats each. Those left after its last whole group are dropped.
    """

    group_size: int
    distance: int
    extent: int

    def estimate_cost(self, lanes: int, bits: int, is_sum: bool, cost_weights: CostWeights) -> Resources:
        counters = estimate_counters(
            self.group_size, self.distance, self.extent if self.extent % self.group_size else 1
        )
        return sum_resources(
            [
                DelayLine(self.distance, lanes * bits, cost_weights).cost,
                _estimate_combination(bits, is_sum) * lanes,
                counters,
                Resources(1 - counters.luts / 2 + is_sum * lanes * (bits - 1), flip_flops=3),
            ]
        )

    def count_loads(self, width: int, cost_weights: CostWeights) -> int:
        """Return the most pins that one of its control signals drives, for `width` bits in all lanes."""
        return max(2 * width, DelayLine(self.distance, width, cost_weights).load_count)

    def build(
        self,
        circuit: Circuit,
        source: Stream,
        values: list[Value],
        bits: int,
        combine: Combine,
        cost_weights: CostWeights,
    ) -> tuple[list[Value], Stream]:
        """Return the results and their stream, one cycle later. `values` stand in for the payload of `source`."""
        position_step = Counter(circuit, self.distance, source.valid).wraps
        restart = Counter(circuit, self.extent, position_step).wraps if self.extent % self.group_size else None
        phase = Counter(circuit, self.group_size, position_step, restart)
        combined = Signal(len(values) * bits, name="combined")
        partial = DelayLine(self.distance, len(combined), cost_weights).build(
            circuit, combined, source.valid, source.lag
        )
        first_flags = distribute_signal(circuit, phase.value == 0, [2 * bits] * len(values), source.lag)
        for lane, (value, is_first) in enumerate(zip(values, first_flags, strict=True)):
            circuit.drive(combined.word_select(lane, bits), combine(value, partial.word_select(lane, bits), is_first))
        registered = circuit.delay(combined)
        result = replace(source, valid=circuit.delay(source.valid & phase.last, reset=True))
        return [registered.word_select(lane, bits) for lane in range(len(values))], result


@dataclass(frozen=True, eq=False)
class Pool(Pipeline):
    """The maximum or the sum of codes. With `tiles` its source is the map itself, and otherwise a stream of windows."""

    is_sum: bool
    reductions: tuple[Reduction, ...]
    tiles: Window | None

    @classmethod
    def create_tiled(cls, source: Layout, name: str, kernel: tuple[int, int], is_sum: bool) -> Self:
        """Pool non-overlapping, adjacent windows, which need only one row of partial results."""
        (height, width, _), tiles = source.tensor.shape, Window(kernel, kernel)
        rows, columns = tiles.get_output_size(height, width)
        result = source.derive(name, height=rows, width=columns, levels=_get_pooled_range(source, tiles.taps, is_sum))
        horizontal, vertical = (
            Reduction(kernel[1], source.beats_per_pixel, width),
            Reduction(kernel[0], columns * source.beats_per_pixel, height),
        )
        return cls(
            (source,),
            result,
            is_sum,
            tuple(reduction for reduction in (horizontal, vertical) if reduction.group_size > 1),
            tiles,
        )

    @classmethod
    def create_windowed(cls, windows: Layout, name: str, channels: int, taps: int, is_sum: bool) -> Self:
        """Pool a stream of windows in which all `taps` of each beat of channels are consecutive."""
        result = windows.derive(name, channels=channels, levels=_get_pooled_range(windows, taps, is_sum))
        return cls((windows,), result, is_sum, (Reduction(taps, 1, taps),) if taps > 1 else (), None)

    @cached_property
    def _lag(self) -> int:
        load_counts = (reduction.count_loads(self.result.width, self.cost_weights) for reduction in self.reductions)
        return max(1, count_distribution_cycles(max(load_counts, default=0)))

    @property
    def latency(self) -> int:
        return self._lag + len(self.reductions)

    def get_completing_pixels(self) -> np.ndarray | None:
        return get_last_tap_pixels(self, self.tiles) if self.tiles else None

    @cached_property
    def cost(self) -> Resources:
        shape = self.result.lanes, self.result.bits, self.is_sum, self.cost_weights
        reductions = (reduction.estimate_cost(*shape) for reduction in self.reductions)
        return sum_resources([Resources(flip_flops=self._lag * self.source.width), *reductions])

    def build_datapath(self, circuit: Circuit, result: Stream, source: Stream) -> None:
        stream = align_stream(circuit, source, self._lag)
        values, combine = self.source.split_lanes(stream.payload), build_sum if self.is_sum else build_max
        for reduction in self.reductions:
            values, stream = reduction.build(circuit, stream, values, self.result.bits, combine, self.cost_weights)
        circuit.drive(result.payload, Cat(values))
        circuit.drive(result.valid, stream.valid)
        result.lag = stream.lag


@dataclass(frozen=True, eq=False)
class ParallelPool(Pipeline):
    """The maximum or the sum over all taps of a window, which arrive in one beat."""

    is_sum: bool

    @classmethod
    def create(cls, windows: Layout, name: str, taps: int, is_sum: bool) -> Self:
        lanes = windows.lanes // taps
        return cls(
            (windows,),
            windows.derive(name, lanes, channels=lanes, levels=_get_pooled_range(windows, taps, is_sum)),
            is_sum,
        )

    @property
    def _taps(self) -> int:
        return self.source.lanes // self.result.lanes

    @property
    def latency(self) -> int:
        return count_tree_levels(self._taps)

    @cached_property
    def cost(self) -> Resources:
        combination = _estimate_combination(self.source.bits + self.is_sum, self.is_sum)
        return combination * (self.result.lanes * (self._taps - 1)) + Resources(flip_flops=self.latency)

    def build_datapath(self, circuit: Circuit, result: Stream, source: Stream) -> None:
        codes, lanes = self.source.split_lanes(source.payload), self.result.lanes
        pooled = (
            build_reduction_tree(circuit, codes[lane::lanes], build_sum if self.is_sum else build_max)
            for lane in range(lanes)
        )
        circuit.drive(result.payload, Cat(value[: self.result.bits] for value in pooled))
        circuit.drive(result.valid, circuit.delay(source.valid, self.latency, reset=True))


def _get_pooled_range(source: Layout, taps: int, is_sum: bool) -> IntegerRange:
    levels = source.tensor.levels
    return IntegerRange(levels.low * taps, levels.high * taps, levels.step) if is_sum else levels


@dataclass(frozen=True, eq=False)
class ArgMax(Pipeline):
    """Finds the lowest index of the largest value: within each beat by a tree, and then over the beats."""

    @property
    def _beat_reduction(self) -> Reduction:
        return Reduction(self.source.beats_per_pixel, 1, self.source.beats_per_pixel)

    @property
    def _mask_lag(self) -> int:
        return count_distribution_cycles((self.source.lanes - self.source.last_beat_lanes) * self.source.bits)

    @property
    def latency(self) -> int:
        return self._mask_lag + 3 + count_tree_levels(self.source.lanes)

    @cached_property
    def cost(self) -> Resources:
        source, key_bits = self.source, self.source.bits + self.result.bits
        tree = (_estimate_combination(source.bits, is_sum=False) + Resources(1, flip_flops=2)) * (source.lanes - 1)
        cost = tree + Resources(flip_flops=source.width + 2 * key_bits + self.latency)
        if source.beats_per_pixel == 1:
            return cost
        indices = estimate_counters(source.beats_per_pixel, 2**self.result.bits) + estimate_adder(self.result.bits)
        return cost + indices + self._beat_reduction.estimate_cost(1, key_bits, False, self.cost_weights)

    def build_datapath(self, circuit: Circuit, result: Stream, source: Stream) -> None:
        layout, bits = self.source, self.result.bits
        # Padding lanes become 0, and lose every tie because their indices are the highest.
        payload, used_bits = circuit.delay(source.payload, self._mask_lag), layout.last_beat_lanes * layout.bits
        parts = [circuit.delay(payload[:used_bits])]
        if used_bits < layout.width:
            is_last_beat = Counter(circuit, layout.beats_per_pixel, source.valid).last
            zeros = Const(0, layout.width - used_bits)
            parts.append(build_masked_register(circuit, payload[used_bits:], zeros, is_last_beat, self._mask_lag))
        values = layout.split_lanes(circuit.add_wire(Cat(parts), "values"))
        winner = self._build_tournament(circuit, values)

        valid = circuit.delay(source.valid, self.latency - 2, reset=True)
        first_index = Signal(bits, name="first_index")
        circuit.load(
            first_index, Mux(Counter(circuit, layout.beats_per_pixel, valid).last, 0, first_index + layout.lanes), valid
        )
        # With the index inverted below the value, the larger of two equal values is the earlier one.
        key = circuit.delay(Cat(~(first_index + winner[layout.bits :])[:bits], winner[: layout.bits]))
        keys = replace(source, valid=circuit.delay(valid, reset=True))
        [best], done = self._beat_reduction.build(circuit, keys, [key], len(key), build_max, self.cost_weights)
        circuit.drive(result.payload, ~best[:bits])
        circuit.drive(result.valid, done.valid)

    def _build_tournament(self, circuit: Circuit, values: list[Value]) -> Value:
        """Return the largest value, followed by its lowest lane index. Each level of the tree adds a bit to that."""

        def select_winner(left: Value, right: Value) -> Value:
            is_right = right[: self.source.bits] > left[: self.source.bits]
            return Cat(Mux(is_right, right, left), is_right)

        return build_reduction_tree(circuit, values, select_winner)
