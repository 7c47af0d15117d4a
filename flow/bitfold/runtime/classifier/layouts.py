"""Matches an array's axes to a model's input: one frame or a batch, with channels first or last."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..errors import InputError
from ..host import Port

LAYOUTS = ("first", "last")  # the position of a frame's channel axis
IMAGE_CHANNEL_COUNTS = (1, 3)
MIN_RESIZED_SIDE = 5  # so that no channel axis, RGBA's included, is taken for a side


def is_channels_last(port: Port) -> bool:
    """Return whether the model itself takes images as [H, W, C]."""
    shape = port.shape
    return len(shape) == 3 and shape[2] in IMAGE_CHANNEL_COUNTS and shape[0] not in IMAGE_CHANNEL_COUNTS


def get_channels_first_shape(port: Port) -> tuple[int, ...]:
    return (port.shape[2], *port.shape[:2]) if is_channels_last(port) else tuple(port.shape)


def is_image_port(port: Port) -> bool:
    shape = get_channels_first_shape(port)
    return len(shape) == 3 and shape[0] in IMAGE_CHANNEL_COUNTS


def list_interpretations(array: np.ndarray, port: Port, layout: str | None = None) -> list[np.ndarray]:
    """Return each distinct view of `array` as a channels-first batch for `port`.

    If none has the port's shape, uint8 images of another size qualify, since they can be resized.
    """
    shape = get_channels_first_shape(port)
    views = list(_iterate_views(array, shape, layout)) if array.dtype.kind in "buif" else []
    matches = [view for view in views if view.shape[1:] == shape]
    if not matches and is_image_port(port) and array.dtype == np.uint8 and array.ndim > 2:
        matches = [view for view in views if view.shape[1] == shape[0] and min(view.shape[2:]) >= MIN_RESIZED_SIDE]
    # Views are the same batch if they differ only in the strides of axes of length 1.
    distinct = {
        (x.shape, *(stride for stride, size in zip(x.strides, x.shape, strict=True) if size > 1)): x for x in matches
    }
    return list(distinct.values())


def arrange_frames(array: np.ndarray, port: Port, layout: str | None = None) -> np.ndarray:
    """Return the one view of `array` as a channels-first batch for `port`, or raise `InputError`."""
    if array.dtype.kind not in "buif":
        raise InputError(f"Input '{port.name}' needs real numbers, not {array.dtype}.")
    views, shape = list_interpretations(array, port, layout), get_channels_first_shape(port)
    if len(views) > 1:
        raise InputError(
            f"The shape {list(array.shape)} fits input '{port.name}' with channels first and with channels last. "
            "Give --channels first or --channels last."
        )
    if not views:
        shapes = {"first": list(shape), "last": [*shape[1:], *shape[:1]]}
        expected = " or ".join(dict.fromkeys(str(shapes[name]) for name in ([layout] if layout else LAYOUTS)))
        raise InputError(
            f"Input '{port.name}' takes frames of {expected}, singly or in a batch, not {array.dtype} "
            f"{list(array.shape)}.{' Only uint8 images are resized.' if is_image_port(port) else ''}"
        )
    if not len(views[0]):
        raise InputError(f"The array of {list(array.shape)} has no frames. Save at least one.")
    return views[0]


def _iterate_views(array: np.ndarray, shape: tuple[int, ...], layout: str | None) -> Iterator[np.ndarray]:
    for batch in (array, array[None]):
        if batch.ndim == len(shape) + 1:
            if layout != "last" or len(shape) < 2:
                yield batch
            if layout != "first" and len(shape) >= 2:
                yield np.moveaxis(batch, -1, 1)
        elif batch.ndim == len(shape) and shape[:1] == (1,):  # a single channel needs no axis
            yield batch[:, None]
