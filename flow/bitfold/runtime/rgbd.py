"""Converts an RGB-D camera's images to a dual-stream network's inputs. Training and the robot both use this.

A depth map may be in any unit. A hole is a pixel that is not a positive, finite number: 0 or NaN, typically.
"""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from .errors import InputError

RADIUS = 2  # of the median's window, which is 5x5
BLOCK_HOLES = 2048  # filled at a time, so that their windows stay in the cache

# Blue, cyan, green, yellow and red, as a row for each channel.
JET = np.rint(255 * np.clip(1.5 - np.abs(4 * np.arange(256) / 255 - [[3], [2], [1]]), 0, 1)).astype(np.uint8)


def preprocess(colour: np.ndarray, depth: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Convert an RGB image [H, W, 3] and its depth map [H, W] to two uint8 arrays [3, size, size]."""
    return encode_colour(colour, size), encode_depth(fill_holes(depth), size)


def encode_colour(colour: np.ndarray, size: int) -> np.ndarray:
    colour = np.asarray(colour)
    if colour.dtype != np.uint8 or colour.shape[2:] != (3,) or not colour.size:
        raise InputError(f"A colour image must be uint8 [rows, columns, 3], not {colour.dtype} {list(colour.shape)}.")
    return np.ascontiguousarray(np.rint(resize(colour, size)).transpose(2, 0, 1), np.uint8)


def encode_depth(depth: np.ndarray, size: int) -> np.ndarray:
    """ColorJET: the nearest pixel is dark blue and the farthest dark red. A remaining hole counts as depth 0."""
    values = _mark_holes(depth, hole=0)
    values = resize(values - values.min(), size)  # a flat map is then all zeros, however the weights round
    values = values - values.min()
    return JET.take(np.rint(values / (values.max() or 1) * 255).astype(np.uint8), axis=1)


def fill_holes(depth: np.ndarray) -> np.ndarray:
    """The recursive median filter. A map without a single measurement becomes all 0.

    In each pass, every hole with known pixels in its window takes their median. Of an even number that is the lower
    middle one, so no depth is interpolated between an object and its background. Known pixels never change.
    """
    # Both kinds of unknown value sort after every depth: infinity is a hole, and NaN is beyond the border.
    padded = np.pad(_mark_holes(depth, hole=np.inf), RADIUS, constant_values=np.nan)
    pixels, offsets = padded.ravel(), np.arange(-RADIUS, RADIUS + 1)
    window = (offsets[:, None] * padded.shape[1] + offsets).ravel()
    # The frontier: the holes that have a known pixel in their window.
    frontier = np.flatnonzero(_dilate_mask(np.isfinite(pixels), padded.shape[1]) & (pixels == np.inf))
    last_occurrence = np.empty(pixels.size, np.intp)
    # Each hole of the next pass lies RADIUS rows, columns or both from one of this pass. So all passes together visit
    # each hole only a few times, however wide it is.
    neighbour_offsets = window.reshape(len(offsets), -1)[::RADIUS, ::RADIUS].reshape(-1, 1)
    while frontier.size:
        blocks = (frontier[start : start + BLOCK_HOLES, None] for start in range(0, frontier.size, BLOCK_HOLES))
        pixels[frontier] = np.concatenate([_compute_medians(pixels.take(block + window)) for block in blocks])
        frontier = (neighbour_offsets + frontier).ravel()
        frontier = frontier.compress(pixels.take(frontier) == np.inf)  # five times faster than a mask as index
        last_occurrence[frontier] = order = np.arange(frontier.size)
        frontier = frontier.compress(last_occurrence.take(frontier) == order)  # removes duplicates without sorting
    filled = padded[RADIUS:-RADIUS, RADIUS:-RADIUS]
    return (np.zeros_like(filled) if filled[0, 0] == np.inf else filled).astype(np.asarray(depth).dtype)


def resize(image: np.ndarray, size: int) -> np.ndarray:
    """Resize to floats [size, size, ...] with an antialiased bilinear filter.

    It uses no matrix product, whose order of summation would differ between a workstation and a robot.
    """
    if size < 1:
        raise InputError(f"The size must be 1 or more, not {size}.")
    for _ in range(2):
        if len(image) != size:
            rows, weights = _compute_taps(len(image), size)
            flat = image.reshape(len(image), -1)
            total = flat[rows[0]] * weights[0]
            for tap in range(1, len(rows)):
                total += flat[rows[tap]] * weights[tap]
            image = total.reshape(size, *image.shape[1:])
        image = image.swapaxes(0, 1)
    return image.astype(np.promote_types(image.dtype, np.float32), copy=False)


@lru_cache(maxsize=1024)
def _compute_taps(length: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows [taps, size] that each output row reads, and their weights [taps, size, 1]."""
    centres, width = (np.arange(size) + 0.5) * length / size - 0.5, max(1.0, length / size)
    rows = np.floor(centres - width).astype(np.intp) + 1 + np.arange(int(np.ceil(2 * width)))[:, None]
    weights = np.clip(1 - np.abs(rows - centres) / width, 0, 1) * ((rows >= 0) & (rows < length))
    return rows.clip(0, length - 1), (weights / weights.sum(axis=0)).astype(np.float32)[..., None]


def _mark_holes(depth: np.ndarray, hole: float) -> np.ndarray:
    """Return floats in C order that hold every depth exactly, with `hole` in each hole."""
    depth = np.asarray(depth)
    if depth.ndim != 2 or depth.dtype.kind not in "uif" or not depth.size:
        raise InputError(f"A depth map must be numbers [rows, columns], not {depth.dtype} {list(depth.shape)}.")
    values = depth.astype(np.promote_types(depth.dtype, np.float32), order="C")
    with np.errstate(invalid="ignore"):
        np.putmask(values, ~((values > 0) & (values < np.inf)), hole)
    return values


def _compute_medians(windows: np.ndarray) -> np.ndarray:
    """Return the lower median of each row's finite values. Every row has a finite value and a hole."""
    windows.sort(axis=1)
    known = np.isfinite(windows).argmin(axis=1)
    return windows[np.arange(len(windows)), (known - 1) // 2]


def _dilate_mask(mask: np.ndarray, columns: int) -> np.ndarray:
    """Dilate the mask of a flattened, padded image by the median's window."""
    for step in [1, columns] * RADIUS:
        dilated = mask.copy()
        dilated[step:] |= mask[:-step]
        dilated[:-step] |= mask[step:]
        mask = dilated
    return mask
