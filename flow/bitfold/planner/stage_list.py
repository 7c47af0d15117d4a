"""Builds lists of stages, with the converters that bring a stream into the layout that a unit requires."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from math import lcm

import numpy as np

from bitfold.dataflow.tensors import IntegerRange, Window
from bitfold.hardware.cost import ceil_div
from bitfold.hardware.stage import DataflowStage
from bitfold.hardware.stream import Layout
from bitfold.hardware.unit import Pipeline, Unit
from bitfold.hardware.units.buffer import Buffer
from bitfold.hardware.units.linear import Affine
from bitfold.hardware.units.pad import Pad
from bitfold.hardware.units.pixel_parallel import PixelParallel, Swizzle, create_pixel_converter
from bitfold.hardware.units.sliding_window import SlidingWindowGenerator
from bitfold.hardware.units.width_converters import Downsizer, Upsizer

StageList = tuple[DataflowStage, ...]


class StageListBuilder:
    """An immutable list of `stages` of the layer `layer`, whose last stream is `end`.

    Each method that adds stages returns a new builder. New streams are named after `name`.
    """

    def __init__(self, layer: str, end: Layout, name: str | None = None, stages: StageList = ()) -> None:
        self.layer, self.end, self.name, self.stages = layer, end, name or layer, stages

    def add_stage(self, buffer: Buffer, *units: Unit) -> StageListBuilder:
        added = DataflowStage(self.layer, (buffer,), units)
        return StageListBuilder(self.layer, added.result, self.name, (*self.stages, added))

    def add_units(self, *units: Unit) -> StageListBuilder:
        """Add a stage of `units` behind a FIFO, unless there are none."""
        return self.add_stage(Buffer.create_fifo(self.end, f"{units[0].result.name}_fifo"), *units) if units else self

    def recode(self, levels: IntegerRange) -> StageListBuilder:
        """Make the stream's codes those of the range `levels`."""
        current = self.end.tensor.levels
        if (current.low, current.step, current.bits) == (levels.low, levels.step, levels.bits):
            return self
        return self.add_units(Affine.create_recoder(self.end, f"{self.name}_recoded", levels))

    def create_converters(self, lanes: int, window: Window | None = None, padding_code: int = 0) -> list[Unit]:
        """Return the units that pad the stream for `window`, and convert it to `lanes`.

        If neither lane count divides the other, the conversion goes through whole pixels.
        """
        units: list[Unit] = []
        end, channels = self.end, self.end.tensor.channels
        if window and any(window.padding):
            units.append(Pad.create(end, f"{self.name}_padded", window, padding_code))
            end = units[-1].result
        can_downsize = end.lanes > lanes and (end.lanes % lanes == 0 or end.beats_per_pixel == 1)
        if end.lanes != lanes and not can_downsize:
            can_upsize = lanes % end.lanes == 0 or lanes == channels
            units.append(Upsizer((end,), end.derive(f"{self.name}_upsized", lanes if can_upsize else channels)))
            if not can_upsize:  # a register between the two lets them overlap
                units.append(SlidingWindowGenerator.create(units[-1].result, f"{self.name}_registered", Window()))
            end = units[-1].result
        if end.lanes != lanes:
            units.append(Downsizer.create(end, f"{self.name}_downsized", lanes))
        return units

    def convert(self, lanes: int, window: Window | None = None, padding_code: int = 0) -> StageListBuilder:
        return self.add_units(*self.create_converters(lanes, window, padding_code))

    def regroup(self, pixels_per_beat: int) -> StageListBuilder:
        """Convert the stream to `pixels_per_beat`, through the least common multiple of the two counts."""
        if pixels_per_beat == self.end.pixels_per_beat:
            return self
        builder = self.convert(self.end.tensor.channels)
        for count in lcm(pixels_per_beat, self.end.pixels_per_beat), pixels_per_beat:
            if count != builder.end.pixels_per_beat:
                builder = builder.add_units(create_pixel_converter(builder.end, f"{self.name}_by{count}", count))
        return builder

    def create_window_units(self, window: Window, padding_code: int = 0, groups: int = 1) -> list[Unit] | None:
        """Return units that take a beat of whole pixels per cycle, and output all the windows that it completes.

        A window's inputs are ordered by group, and then in raster order. The result is None unless the horizontal
        stride is a multiple or a divisor of the pixels per beat.
        """
        tensor, pixels_per_beat, (top, left, bottom, _) = self.end.feature_map, self.end.pixels_per_beat, window.padding
        rows, columns = window.get_output_size(tensor.height, tensor.width)
        stride = window.stride[1] if columns > 1 else pixels_per_beat
        if pixels_per_beat % stride and stride % pixels_per_beat:
            return None
        result = Layout.from_whole_pixels(
            replace(
                tensor, name=f"{self.name}_taps", height=rows, width=columns, channels=window.taps * tensor.channels
            ),
            max(1, pixels_per_beat // stride),
        )
        # Padding is added in whole beats. `grid` is a window over beats that contains all windows of one result beat,
        # and `taps` has each of those windows' columns within it. A swizzle then picks the taps out of the grid.
        starts = -left % pixels_per_beat + stride * np.arange(result.pixels_per_beat)
        taps = starts[:, None] + window.dilation[1] * np.arange(window.kernel[1])
        span, step, left_beats = (
            int(taps.max()) // pixels_per_beat + 1,
            ceil_div(stride, pixels_per_beat),
            ceil_div(left, pixels_per_beat),
        )
        right_beats = max(0, (result.tensor.width - 1) * step + span - left_beats - self.end.tensor.width)
        grid = Window(
            (window.kernel[0], span),
            (window.stride[0], step),
            (window.dilation[0], 1),
            (top, left_beats, bottom, right_beats),
        )
        units = self.create_converters(self.end.tensor.channels, grid, padding_code)
        if self.end.padding_pixels and window.padding[3] and not units:
            units.append(Pad.create(self.end, f"{self.name}_padded", grid, padding_code))
        end = units[-1].result if units else self.end
        generator = SlidingWindowGenerator.create(
            end, f"{self.name}_windows", remove_padding(grid), result.tensor.width
        )
        pixels = taps[:, None] + span * pixels_per_beat * np.arange(window.kernel[0])[:, None]
        words = pixels[:, None] * groups + np.arange(groups)[:, None, None]
        return [*units, generator, Swizzle((generator.result,), result, words, tensor.channels // groups)]


def replicate_per_pixel(source: Layout, create_unit: Callable[[Layout, np.ndarray], Pipeline]) -> Pipeline:
    """Return `create_unit(layout, columns)`, replicated for each pixel of a beat if `source` has several."""
    return (
        PixelParallel.create(source, create_unit)
        if source.pixels_per_beat > 1
        else create_unit(source, np.arange(source.tensor.width))
    )


@cache
def list_lane_counts(channels: int) -> list[int]:
    """Return, in ascending order, the fewest lanes that give each possible number of beats per pixel."""
    counts, lanes = [], channels
    while lanes:
        counts.append(lanes := ceil_div(channels, ceil_div(channels, lanes)))
        lanes -= 1
    return counts[::-1]


@cache
def list_divisors(value: int) -> list[int]:
    return [count for count in list_lane_counts(value) if value % count == 0]


def remove_padding(window: Window) -> Window:
    return replace(window, padding=(0, 0, 0, 0))
