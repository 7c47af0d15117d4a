"""The processing from a camera's topics to a class, independent of ROS. The nodes in ros/ only do the messaging."""

from __future__ import annotations

import json
from collections import deque
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from .classifier.scores import decode_predictions
from .client import Client
from .errors import InputError

T = TypeVar("T")

# For each encoding of sensor_msgs/Image: the dtype, the channel count, and the channels to select.
ENCODINGS = {
    "rgb8": ("u1", 3, slice(3)),
    "rgba8": ("u1", 4, slice(3)),
    "bgr8": ("u1", 3, slice(2, None, -1)),
    "bgra8": ("u1", 4, slice(2, None, -1)),
    "16UC1": ("u2", 1, 0),
    "mono16": ("u2", 1, 0),
    "32FC1": ("f4", 1, 0),
}
STREAMS = ("colour", "depth")
MAX_UNPAIRED_FRAMES = 30  # kept for each stream: a second of a camera that is ahead of the other
ASPECT_TOLERANCE = 0.01


def pixels(image: Any) -> np.ndarray:
    """Return a view of any object with the fields of sensor_msgs/Image: RGB [H, W, 3], or depth [H, W]."""
    if image.encoding not in ENCODINGS:
        raise InputError(f"The encoding '{image.encoding}' is not supported. Use one of: {', '.join(ENCODINGS)}.")
    kind, channels, selection = ENCODINGS[image.encoding]
    dtype = np.dtype((">" if image.is_bigendian else "<") + kind)
    shape, strides = (image.height, image.width, channels), (image.step, channels * dtype.itemsize, dtype.itemsize)
    if not (all(shape) and image.width * strides[1] <= image.step and image.height * image.step <= len(image.data)):
        raise InputError(
            f"A {image.width}x{image.height} {image.encoding} image cannot have a step of {image.step} and "
            f"{len(image.data):,} bytes. Check its publisher."
        )
    return np.ndarray(shape, dtype, image.data, 0, strides)[..., selection]  # type: ignore[index]


def image_fields(array: np.ndarray) -> dict[str, Any]:
    """Return the fields of sensor_msgs/Image, for uint8 RGB [H, W, 3] or for depth [H, W] in uint16 millimetres."""
    data = np.ascontiguousarray(array, array.dtype.newbyteorder("<")).tobytes()  # NumPy 1 copies a view far slower
    height, width = array.shape[:2]
    encoding = "rgb8" if array.ndim == 3 else "16UC1"
    return {"height": height, "width": width, "encoding": encoding, "step": len(data) // height, "data": data}


def millimetres(depth: np.ndarray) -> np.ndarray:
    """Convert to uint16, with 0 in each hole. In ROS, integer depths are in millimetres, and floats in metres."""
    if depth.dtype.kind != "f":
        return depth
    with np.errstate(invalid="ignore", over="ignore"):
        values = np.rint(depth * np.float32(1000))
        return np.where((values > 0) & (values < 2**16), values, 0).astype(np.uint16)


@dataclass(frozen=True)
class Crop:
    """In the colour image's pixels. A negative `x` or `y` centres it, and a side of 0 is the image's shorter side."""

    x: int = -1
    y: int = -1
    width: int = 0
    height: int = 0

    def __call__(self, colour: np.ndarray, depth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the same region of both, with depth in millimetres. Their resolutions may differ."""
        if (colour.ndim, depth.ndim) != (3, 2):
            raise InputError(
                "The colour topic must carry RGB images, and the depth topic depth maps. Check the topics."
            )
        rows, columns = colour.shape[:2]
        row_scale, column_scale = depth.shape[0] / rows, depth.shape[1] / columns
        if abs(row_scale / column_scale - 1) > ASPECT_TOLERANCE:
            raise InputError(
                f"Depth is {depth.shape[1]}x{depth.shape[0]} and colour {columns}x{rows}, so their views differ. "
                "Use the camera's topic of depth aligned to colour."
            )
        width, height = self.width or min(rows, columns), self.height or min(rows, columns)
        x = self.x if self.x >= 0 else (columns - width) // 2
        y = self.y if self.y >= 0 else (rows - height) // 2
        if not (0 <= x < x + width <= columns and 0 <= y < y + height <= rows):
            raise InputError(f"The crop {width}x{height} at ({x}, {y}) exceeds the {columns}x{rows} image. Change it.")
        depth_region = depth[_scale_range(y, height, row_scale), _scale_range(x, width, column_scale)]
        return colour[y : y + height, x : x + width], millimetres(depth_region)


def _scale_range(start: int, length: int, scale: float) -> slice:
    return slice(int(start * scale), int(np.ceil((start + length) * scale)))


class Pairer(Generic[T]):
    """Pairs the frames of two streams whose stamps differ by at most `slop` seconds. No frame is used twice.

    Frames are evicted in their order of arrival, so time may jump back, as it does when a recording loops.
    """

    def __init__(self, slop: float) -> None:
        self._slop = slop
        self._queues: list[deque[tuple[float, T]]] = [deque(maxlen=MAX_UNPAIRED_FRAMES) for _ in STREAMS]

    def add(self, stream: int, stamp: float, frame: T) -> tuple[T, T] | None:
        """Return the pair that this frame completes, if any, in the order of the streams."""
        own_queue, other_queue = self._queues[stream], self._queues[1 - stream]
        gaps = [abs(stamp - other_stamp) for other_stamp, _ in other_queue]
        if not gaps or min(gaps) > self._slop:
            own_queue.append((stamp, frame))
            return None
        own_queue.clear()  # frames older than this pair are stale
        other = [other_queue.popleft() for _ in range(gaps.index(min(gaps)) + 1)][-1][1]
        return (other, frame) if stream else (frame, other)


def parse_parameter(name: str, value: Any, default: Any) -> Any:
    """Convert a node's parameter to the type of its default."""
    try:
        return type(default)(str(value))
    except ValueError:
        raise InputError(f"The parameter {name} must be a number such as {default}, not {value!r}.") from None


def require_fresh_frame(age: float, max_age: float) -> None:
    """Both are in seconds. A `max_age` of 0 accepts any age."""
    if 0 < max_age < age:
        raise InputError(f"It is {age:.2f} s old. Check the clocks, or raise max_age; 0 accepts any age.")


def format_result(result: dict[str, Any], seconds: int, nanoseconds: int, frame_id: str) -> str:
    """Return the JSON of the topic `result`, for a result of `recognise` and the colour image's header."""
    return json.dumps({"stamp": {"secs": seconds, "nsecs": nanoseconds}, "frame_id": frame_id, **result})


def recognise(
    client: Client, colour: np.ndarray, depth: np.ndarray, stream: str = STREAMS[0], threshold: float = -1
) -> dict[str, Any]:
    """Each image is [3, size, size], as `rgbd.preprocess` gives it. A model with a single input gets `stream`.

    Below the confidence `threshold`, the class is None and the label "unknown". A negative one selects the model's.
    """
    if stream not in STREAMS:
        raise InputError(f"The stream must be {' or '.join(STREAMS)}, not '{stream}'.")
    ports = client.inputs
    if tuple(ports[0].shape) != colour.shape:
        client.close()  # reconnect next time, in case the server restarts with another model
        raise InputError(
            f"The model takes {list(ports[0].shape)}, not {list(colour.shape)}. Set size to {ports[0].shape[-1]}."
        )
    images = [colour, depth] if len(ports) > 1 else [(colour, depth)[STREAMS.index(stream)]]
    scores = client.run([image[None] for image in images])[0]
    threshold = getattr(client, "rejection_threshold", 0) if threshold < 0 else threshold  # a plain engine has none
    [prediction] = decode_predictions(scores, client.classes, threshold)
    result = {"class": prediction.index, "label": prediction.label, "scores": scores.ravel().tolist()}
    return {**result, "confidence": prediction.confidence} if threshold else result
