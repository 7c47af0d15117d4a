"""Packs images of any size into fixed-size frames, so that every window lies entirely in some frame.

Each image is cut into tiles that overlap by a window minus a stride. Small tiles share a frame, because hardware takes
as long for an empty frame as for a full one. The packing is best-fit with guillotine cuts, largest tile first.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple


class Tile(NamedTuple):
    """A block of windows. Positions and sizes are in strides, so they index score maps directly."""

    image_index: int
    row: int
    column: int
    rows: int
    columns: int
    frame_row: int = 0
    frame_column: int = 0


def plan_frames(grids: Sequence[tuple[int, int]], frame: tuple[int, int], gap: int) -> list[list[Tile]]:
    """Return each frame's tiles. `grids` and `frame` count windows, and `gap` windows straddle two adjacent tiles."""
    tiles = [
        Tile(index, row, column, min(frame[0], rows - row), min(frame[1], columns - column))
        for index, (rows, columns) in enumerate(grids)
        for row in range(0, rows, frame[0])
        for column in range(0, columns, frame[1])
    ]
    frames: list[list[Tile]] = []
    free_rectangles: list[_FreeRectangle] = []
    for tile in sorted(tiles, key=lambda tile: -tile.rows * tile.columns):
        fitting = [free for free in free_rectangles if free.rows >= tile.rows and free.columns >= tile.columns]
        if fitting:
            free = min(fitting, key=lambda free: free.rows * free.columns)
            free_rectangles.remove(free)
        else:
            free = _FreeRectangle(len(frames), 0, 0, *frame)
            frames.append([])
        frames[free.frame].append(tile._replace(frame_row=free.row, frame_column=free.column))
        free_rectangles += free.split_remainder(tile.rows, tile.columns, gap)
    return frames


class _FreeRectangle(NamedTuple):
    frame: int
    row: int
    column: int
    rows: int
    columns: int

    def split_remainder(self, rows: int, columns: int, gap: int) -> list[_FreeRectangle]:
        """Return the space below and beside a tile in the top left corner. The wider strip gets the far corner."""
        below = self._replace(row=self.row + rows + gap, rows=self.rows - rows - gap)
        beside = self._replace(column=self.column + columns + gap, columns=self.columns - columns - gap)
        if below.rows > beside.columns:
            beside = beside._replace(rows=rows)
        else:
            below = below._replace(columns=columns)
        return [free for free in (below, beside) if free.rows > 0 and free.columns > 0]
