"""Normalizes ONNX's descriptions of a sliding window: two axes, with explicit padding."""

from collections.abc import Mapping, Sequence
from typing import Any

from bitfold.dataflow.tensors import Window


def read_window(attributes: Mapping[str, Any], size: Sequence[int], kernel: Sequence[int]) -> Window:
    """Return the window of a Conv or pool over a map of `size`. A sequence is a map of one row."""
    rank = len(size)
    strides, dilations = attributes.get("strides", [1] * rank), attributes.get("dilations", [1] * rank)
    pads, mode = attributes.get("pads", [0] * 2 * rank), attributes.get("auto_pad", "NOTSET")
    if min(pads) < 0 or min(*kernel, *strides, *dilations) < 1:
        raise ValueError("its padding is negative, or a kernel size, stride or dilation is not positive")
    axes = [(1, 1, 1, 0, 0)] * (2 - rank)
    for axis, (length, taps, stride, dilation) in enumerate(zip(size, kernel, strides, dilations, strict=True)):
        before, after, span = pads[axis], pads[rank + axis], (taps - 1) * dilation + 1
        if mode.startswith("SAME"):
            total = max(0, (length - 1) // stride * stride + span - length)
            before = total // 2 if mode == "SAME_UPPER" else total - total // 2
            after = total - before
        elif attributes.get("ceil_mode"):
            last_start = -(-(before + length + after - span) // stride) * stride
            if last_start < before + length:  # no window starts beyond the data
                after = max(after, last_start + span - before - length)
        axes.append((taps, stride, dilation, before, after))
    kernel, stride, dilation, before, after = zip(*axes, strict=True)
    return Window(kernel, stride, dilation, before + after)


def count_valid_taps(
    window: Window, size: Sequence[int], counted_padding: Sequence[int]
) -> tuple[tuple[int, ...], ...]:
    """Count the taps on the map or on `counted_padding`, for each output row and for each output column."""
    counts = []
    for axis, outputs in enumerate(window.get_output_size(*size)):
        offsets = [tap * window.dilation[axis] - window.padding[axis] for tap in range(window.kernel[axis])]
        valid_range = range(-counted_padding[axis], size[axis] + counted_padding[axis + 2])
        starts = range(0, outputs * window.stride[axis], window.stride[axis])
        counts.append(tuple(sum(start + offset in valid_range for offset in offsets) for start in starts))
    return tuple(counts)
