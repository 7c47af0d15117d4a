"""The range of input values that a model's first quantizer resolves, and the refusal of data on another scale."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .errors import InputError
from .host import Host, Port

SAMPLE_SIZE = 2**16
# Data is too large if this fraction of its nonzero values exceeds the quantizer's magnitude by this ratio.
OVERRANGE_FRACTION, OVERRANGE_RATIO = 0.25, 8
# Data is too small if it is this many times below the quantizer's magnitude, and spans at most this many codes.
UNDERRANGE_RATIO, UNDERRANGE_CODE_COUNT = 32, 8
# Magnitudes from this one up indicate raw integer samples, such as 0..255; smaller ones indicate normalized data.
RAW_MAGNITUDE = 16
PIXEL_MAX = 255

# The magnitudes at which a host program is probed, about 1% apart.
_PROBE_MAGNITUDES = np.exp2(np.arange(-24 * 64, 24 * 64) / 64)


@dataclass(frozen=True)
class InputRange:
    """The input values that map to the lowest and highest codes. `low` and `high` broadcast against a frame."""

    low: np.ndarray
    high: np.ndarray
    code_count: int

    @property
    def magnitude(self) -> float:
        return float(max(-self.low.min(), self.high.max()))

    @property
    def step(self) -> float:
        """The smallest distance between the inputs of neighbouring codes."""
        return float((self.high - self.low).min()) / (self.code_count - 1)


def probe_input_ranges(host: Host) -> list[InputRange | None]:
    """Return each input's range, found by running the host's quantizers. A deployment package has no source model."""
    return [_probe_input_range(host, index) for index in range(len(host.inputs))]


def _probe_input_range(host: Host, index: int) -> InputRange | None:
    if levels := host.inputs[index].levels:
        return InputRange(
            np.array(levels[0], float), np.array(levels[1], float), (levels[1] - levels[0]) // levels[2] + 1
        )

    def encode_constant(value: float) -> np.ndarray:
        frames = [np.full((1, *port.shape), value * (k == index), np.float32) for k, port in enumerate(host.inputs)]
        return np.concatenate([codes.ravel() for codes in host.before.run(frames)])

    # Bisect for the first value that leaves the lowest codes, and for the first that reaches the highest.
    values = np.concatenate([-_PROBE_MAGNITUDES[::-1], [0], _PROBE_MAGNITUDES]).tolist()
    lowest, highest = encode_constant(values[0]), encode_constant(values[-1])
    start = bisect_left(values, True, key=lambda value: not np.array_equal(encode_constant(value), lowest))
    end = bisect_left(values, True, key=lambda value: np.array_equal(encode_constant(value), highest))
    if start > end:  # the codes do not depend on this input
        return None
    low, high = values[start], values[end]
    if start == end:  # a sign is taken to halve a range that starts at 0
        return InputRange(np.array(min(2 * low, 0)), np.array(max(2 * high, 0)), 2)
    code_count = max(3, int(np.abs(highest - lowest).max()) + 1)
    half_step = (high - low) / (code_count - 2) / 2  # the codes change half-way between their values
    return InputRange(np.array(low - half_step), np.array(high + half_step), code_count)


def require_matching_range(
    port: Port, expected: InputRange | None, batch: np.ndarray, describe_remedy: Callable[[Port, np.ndarray, bool], str]
) -> None:
    """Raise `InputError` if `batch` is clearly on another scale than `expected`. Only a sample of it is read.

    `describe_remedy` takes the port, the sample, and whether the data is too large.
    """
    if expected is None or not expected.magnitude or batch.dtype.kind not in "iuf":
        return
    sample = _draw_sample(batch)
    if len(np.unique(sample)) <= 2:  # constant or binary data shows no scale
        return
    is_too_large = _is_too_large(sample, expected)
    if not (is_too_large or _is_too_small(sample, expected, port)):
        return
    # The sample may have missed the few bright frames of a dark batch.
    extremes = np.array([np.nanmin(batch), np.nanmax(batch)], float)
    if is_too_large or _is_too_small(np.append(sample, extremes), expected, port):
        raise InputError(
            f"the data for input '{port.name}' ranges from {extremes[0]:.4g} to {extremes[1]:.4g}, but the model's "
            f"first quantizer covers {expected.low.min() + 0:.4g} to {expected.high.max():.4g}. "
            + describe_remedy(port, sample, is_too_large)
        )


def _draw_sample(batch: np.ndarray) -> np.ndarray:
    if batch.size > SAMPLE_SIZE:
        batch = batch.flat[np.sort(np.random.default_rng(0).integers(batch.size, size=SAMPLE_SIZE))]
    return batch[np.isfinite(batch)].astype(float)


def _is_too_large(sample: np.ndarray, expected: InputRange) -> bool:
    # Any threshold is plausible for a sign, unless raw samples are all on one side of it.
    if expected.code_count == 2 and (sample.min() < 0 or sample.max() < RAW_MAGNITUDE):
        return False
    magnitudes = np.abs(sample[sample != 0])  # zeros are on every scale
    return bool((magnitudes > OVERRANGE_RATIO * expected.magnitude).mean() > OVERRANGE_FRACTION)


def _is_too_small(sample: np.ndarray, expected: InputRange, port: Port) -> bool:
    if port.levels and is_integral(sample):
        # Integers are dark at worst, unless input_scale shrinks the whole datatype to about one code.
        low, high, _ = port.levels
        return max(-low, high) * UNDERRANGE_RATIO <= expected.magnitude and high - low <= 2 * expected.step
    magnitude, is_raw = np.abs(sample).max(), expected.magnitude >= RAW_MAGNITUDE
    if magnitude * UNDERRANGE_RATIO > expected.magnitude or np.ptp(sample) > UNDERRANGE_CODE_COUNT * expected.step:
        return False
    # A dark image has whole pixel values or, after resampling, at least exceeds the darkest gray level.
    pixels = sample if is_raw else sample * PIXEL_MAX
    is_standardized = is_raw and sample.min() < 0 <= expected.low.min() + expected.step
    return not is_integral(pixels) and (np.abs(pixels).max() <= 1.01 or bool(is_standardized))


def is_integral(values: np.ndarray) -> bool:
    return bool(np.abs(values - np.rint(values)).max() < 1e-4)
