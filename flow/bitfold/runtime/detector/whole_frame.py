"""Runs a network that takes a whole image at once, on an engine with a fixed frame size."""

from __future__ import annotations

import numpy as np

from ..boxes import Boxes
from ..engine import Engine
from ..errors import InputError
from ..pictures import resized

PADDING_VALUE = 114  # pads the image, here and in training


class WholeFrame:
    """An image is aligned to the frame's top left corner. It is downscaled to fit, and never upscaled."""

    def __init__(self, engine: Engine, channels: int) -> None:
        inputs, outputs = ([list(port.shape) for port in ports] for ports in (engine.inputs, engine.outputs))
        if [(len(shape), shape[0]) for shape in inputs + outputs] != [(3, 3), (3, channels)]:
            raise InputError(
                f"The model maps {inputs} to {outputs}, but its metadata and classes describe one from RGB "
                f"to a map of {channels} channels. Give the classes that it was trained on, or export it again."
            )
        self._engine = engine
        _, self.height, self.width = inputs[0]

    def compute_feature_map(self, image: np.ndarray) -> np.ndarray:
        """Return the network's output [channels, rows, columns] for a uint8 RGB image [H, W, 3]."""
        height, width = self._compute_fitted_size(image)
        if (height, width) != image.shape[:2]:
            image = resized(image, height, width)
        frame = np.full((1, 3, self.height, self.width), PADDING_VALUE, np.uint8)
        frame[0, :, :height, :width] = image.transpose(2, 0, 1)
        return self._engine.run([frame])[0][0]

    def map_to_image(self, boxes: Boxes, image: np.ndarray) -> Boxes:
        """Convert from the frame's coordinates to the image's. A box entirely in the padding is dropped."""
        height, width = self._compute_fitted_size(image)
        edges = boxes.clip_to_image(height, width).edges * np.tile([image.shape[1] / width, image.shape[0] / height], 2)
        return Boxes(edges, boxes.scores, boxes.labels)[(edges[:, 2:] > edges[:, :2]).all(1)]

    def _compute_fitted_size(self, image: np.ndarray) -> tuple[int, int]:
        height, width = image.shape[:2]
        scale = min(1, self.height / height, self.width / width)
        return max(1, round(height * scale)), max(1, round(width * scale))


def check_fractions(**settings: float) -> None:
    for name, value in settings.items():
        if not (isinstance(value, (int, float)) and 0 <= value <= 1):
            raise InputError(f"The {name} is {value!r}. Give a number from 0 to 1.")


def parse_anchors(anchors: object) -> np.ndarray:
    """Return the width and height of each anchor in pixels, as [anchors, 2]."""
    try:
        sizes = np.array(anchors, float)
    except (ValueError, TypeError):
        sizes = np.empty(0)
    if sizes.shape[1:] != (2,) or not (np.isfinite(sizes) & (sizes > 0)).all():
        raise InputError("The anchors in the model's metadata are not widths and heights. Export the model again.")
    return sizes
