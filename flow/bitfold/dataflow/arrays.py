"""Exact integer arithmetic on NHWC arrays, in narrow types, because a camera frame's feature maps are large."""

from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from bitfold.dataflow.tensors import Window

BLOCK_VALUES = 2**17  # values processed at a time, so that they stay in the CPU cache


def select_integer_type(bound: float) -> np.dtype:
    """Return a narrow type for magnitudes up to `bound`, with one extra bit so that differences do not overflow."""
    return np.dtype(np.int16 if bound < 2**14 else np.int32 if bound < 2**30 else np.int64)


def get_max_magnitude(x: np.ndarray) -> int:
    return max(int(x.max(initial=0)), -int(x.min(initial=0)))


def narrow_integer_type(x: np.ndarray) -> np.ndarray:
    return x.astype(select_integer_type(get_max_magnitude(x)), copy=False)


def get_window_view(x: np.ndarray, window: Window, fill: int) -> np.ndarray:
    """Return a view of shape [frames, rows, columns, kernel rows, kernel columns, channels]."""
    if any(window.padding):
        x = np.pad(x, [(0, 0), window.padding[0::2], window.padding[1::2], (0, 0)], constant_values=fill)
    (row_stride, column_stride), (row_dilation, column_dilation) = window.stride, window.dilation
    view = sliding_window_view(x, window.span, (1, 2))
    return np.moveaxis(view[:, ::row_stride, ::column_stride, :, ::row_dilation, ::column_dilation], 3, -1)


def reduce_over_taps(combine: np.ufunc, x: np.ndarray, window: Window, fill: int) -> np.ndarray:
    first, *others = (tap for row in np.moveaxis(get_window_view(x, window, fill), (3, 4), (0, 1)) for tap in row)
    result = first.copy()
    for tap in others:
        combine(result, tap, out=result)
    return result


def multiply_matrix(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Multiply each pixel's values, flattened, by `weights`.

    BLAS has no integer product, but a float product is exact while no partial sum can exceed the significand.
    """
    (frames, rows, columns), max_gain = x.shape[:3], float(np.abs(weights).sum(0, np.float64).max())
    sums = np.empty((frames, rows, columns, weights.shape[1]), np.int16)
    cast_weights = cache(weights.astype)
    row_step = max(1, max(BLOCK_VALUES, weights.size) // (columns * len(weights)))
    for frame in range(0, frames, frame_step := max(1, row_step // rows)):
        for row in range(0, rows, row_step):
            block = np.s_[frame : frame + frame_step, row : row + row_step]
            vectors = np.ascontiguousarray(x[block]).reshape(-1, len(weights))
            float_type = np.float32 if (bound := get_max_magnitude(vectors) * max_gain) < 2**24 else np.float64
            sums = sums.astype(np.promote_types(sums.dtype, select_integer_type(bound)), copy=False)
            sums[block] = (vectors.astype(float_type) @ cast_weights(float_type)).reshape(sums[block].shape)
    return sums


def convolve(x: np.ndarray, weights: np.ndarray, window: Window, groups: int) -> np.ndarray:
    """Convolve with zero padding. `weights` is [filters, kernel rows, kernel columns, channels of one group]."""
    windows = get_window_view(x, window, 0)
    if groups > 1 and weights.shape[-1] == 1:  # depthwise: one pass for each tap is faster than one for each group
        dtype = select_integer_type(max(get_max_magnitude(x), 1) * np.abs(weights).sum((1, 2, 3), np.float64).max())
        taps = weights.reshape(groups, -1, *window.kernel).astype(dtype)
        sums = np.zeros((*windows.shape[:3], *taps.shape[:2]), dtype)
        for row, column in np.ndindex(window.kernel):
            sums += windows[:, :, :, row, column, :, None] * taps[:, :, row, column].copy()
        return sums.reshape(*sums.shape[:3], len(weights))
    matrices = weights.reshape(groups, -1, weights[0].size)
    parts = [
        multiply_matrix(part, matrix.T) for part, matrix in zip(np.split(windows, groups, -1), matrices, strict=True)
    ]
    return np.concatenate(parts, -1) if groups > 1 else parts[0]


def apply_per_channel(function: Callable[[np.ndarray], np.ndarray], x: np.ndarray) -> np.ndarray:
    """Apply an elementwise function of int64 arrays that differs by channel, through a lookup table if `x` is large."""
    channels, low, high = x.shape[-1], int(x.min(initial=0)), int(x.max(initial=0))
    if 4 * channels * (high - low + 1) > x.size:
        return narrow_integer_type(function(x.astype(np.int64)))
    table = narrow_integer_type(function(np.arange(low, high + 1)[:, None].repeat(channels, 1))).T.ravel()
    offsets, pixels = np.arange(channels) * (high - low + 1) - low, x.reshape(-1, channels)
    result = np.empty(pixels.shape, table.dtype)
    for start in range(0, len(pixels), step := max(1, BLOCK_VALUES // channels)):
        table.take(pixels[start : start + step] + offsets, out=result[start : start + step], mode="clip")
    return result.reshape(x.shape)


def count_reached_thresholds(x: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Count, for each value, the thresholds of its channel that it reaches. Each row of `thresholds` ascends."""
    if thresholds.shape[1] == 1:
        return (x >= thresholds[:, 0]).astype(np.int64)
    return np.stack([row.searchsorted(x[..., channel], "right") for channel, row in enumerate(thresholds)], -1)
