"""Maps pixel values to the scale that a model was trained on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import isfinite

import numpy as np

from ..errors import InputError
from ..host import Port
from ..input_range import PIXEL_MAX, InputRange

# The top of a first quantizer's range, if it was trained on 0 to 1 or on 0 to 255. Learned scales are not exact.
UNIT_RANGE_TOPS, MIN_PIXEL_RANGE_TOP = (0.5, 2.1), 192
UNSIGNED_TOLERANCE = 0.05  # of the top, for a range that starts at 0


@dataclass(frozen=True)
class Scaling:
    """The model sees `(value * scale - mean) / std`. `mean` and `std` have one value, or one for each channel."""

    scale: float = 1
    mean: Sequence[float] = (0,)
    std: Sequence[float] = (1,)

    @classmethod
    def parse_options(cls, scale: str | None, mean: str | None, std: str | None) -> Scaling | None:
        """Return None if no option is given. As in torchvision, `mean` and `std` imply pixels divided by 255."""
        if scale is None and mean is None and std is None:
            return None
        scales = _parse_numbers("--input-scale", scale, 1 / PIXEL_MAX)
        means, deviations = _parse_numbers("--mean", mean, 0), _parse_numbers("--std", std, 1)
        if len(scales) > 1 or min(*scales, *deviations) <= 0:
            raise InputError("--input-scale must be one positive number, such as 1/255, and --std must be positive.")
        return cls(scales[0], means, deviations)

    def scale_frames(self, frames: np.ndarray) -> np.ndarray:
        """`frames` is a channels-first batch."""
        if self == Scaling():
            return frames
        channel_count = frames.shape[1] if frames.ndim > 1 else 1
        if not {len(self.mean), len(self.std)} <= {1, channel_count}:
            raise InputError(f"--mean and --std each need one value, or one for each of the {channel_count} channels.")
        mean, std = (np.reshape(np.float32(x), (-1, *[1] * (frames.ndim - 2))) for x in (self.mean, self.std))
        # The product is rounded once, so that a scale of 1/255 gives the same floats as a division by 255.
        with np.errstate(over="ignore"):
            return ((frames * np.float64(self.scale)).astype(np.float32) - mean) / std


def infer_image_scaling(port: Port, input_range: InputRange | None) -> Scaling:
    """Return the scaling that the first quantizer's range implies, or raise `InputError` if it implies none."""
    if port.levels:
        if port.levels[0] <= 0 and port.levels[1] >= PIXEL_MAX:
            return Scaling()
        evidence = f"it takes the integers {port.levels[0]} to {port.levels[1]}"
    elif input_range is None:
        evidence = "no quantizer shows its range"
    else:
        low, high = float(input_range.low.min()), float(input_range.high.max())
        is_unsigned = abs(low) <= UNSIGNED_TOLERANCE * high
        if is_unsigned and UNIT_RANGE_TOPS[0] <= high <= UNIT_RANGE_TOPS[1]:
            return Scaling(1 / PIXEL_MAX)
        if high >= MIN_PIXEL_RANGE_TOP or (is_unsigned and high >= MIN_PIXEL_RANGE_TOP / 2):
            return Scaling()
        evidence = f"its first quantizer covers {low + 0:.4g} to {high:.4g}"
    raise InputError(
        f"Cannot tell how training scaled the pixels of input '{port.name}': {evidence}. Give --input-scale 1 for "
        "0 to 255, --input-scale 1/255 for 0 to 1, or the --mean and --std of torchvision's Normalize."
    )


def _parse_numbers(option: str, text: str | None, default: float) -> tuple[float, ...]:
    if text is None:
        return (default,)
    try:
        fractions = (part.partition("/") for part in text.strip("[]() ").split(","))
        numbers = tuple(
            float(numerator) / float(denominator if slash else 1) for numerator, slash, denominator in fractions
        )
        if all(map(isfinite, numbers)):
            return numbers
    except (ValueError, ZeroDivisionError):
        pass
    raise InputError(f"{option} is '{text}'. Give numbers such as 0.5 or 1/255, comma-separated.")
