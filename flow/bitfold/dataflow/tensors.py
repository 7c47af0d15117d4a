"""The types of the graph's edges, integer feature maps with known ranges, and sliding windows."""

from dataclasses import dataclass
from typing import Self

import numpy as np


@dataclass(frozen=True)
class IntegerRange:
    """The integers `low, low + step, ..., high`. Hardware represents a value by its code, its index in that list."""

    low: int
    high: int
    step: int = 1

    def __post_init__(self) -> None:
        if self.step < 1 or self.high < self.low or (self.high - self.low) % self.step:
            raise ValueError(
                f"Invalid integer range low={self.low}, high={self.high}, step={self.step}: "
                "step must be positive, and high - low a non-negative multiple of step."
            )

    @classmethod
    def from_values(cls, values: np.ndarray) -> Self:
        """Return the range with the fewest levels that contains all of `values`."""
        low, high = int(values.min()), int(values.max())
        return cls(low, high, int(np.gcd.reduce(np.unique(values).astype(np.int64) - low)) or 1)

    @property
    def top_code(self) -> int:
        return (self.high - self.low) // self.step

    @property
    def bits(self) -> int:
        return max(1, self.top_code.bit_length())

    def to_codes(self, values: np.ndarray) -> np.ndarray:
        return (values - self.low) // self.step

    def to_values(self, codes: np.ndarray) -> np.ndarray:
        return codes * self.step + self.low

    def __contains__(self, value: int) -> bool:
        return self.low <= value <= self.high and (value - self.low) % self.step == 0


BIPOLAR = IntegerRange(-1, 1, 2)


@dataclass(frozen=True)
class Tensor:
    """One frame of a feature map, streamed row by row with the channels innermost. A vector is a single pixel."""

    name: str
    height: int
    width: int
    channels: int
    levels: IntegerRange

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, self.channels

    @property
    def pixels(self) -> int:
        return self.height * self.width


@dataclass(frozen=True)
class Window:
    """A sliding window. Pairs are (rows, columns); padding is (top, left, bottom, right), as in ONNX.

    Rows and columns beyond the last complete window are dropped, so `ceil_mode` is extra padding.
    """

    kernel: tuple[int, int] = (1, 1)
    stride: tuple[int, int] = (1, 1)
    dilation: tuple[int, int] = (1, 1)
    padding: tuple[int, int, int, int] = (0, 0, 0, 0)

    @property
    def taps(self) -> int:
        return self.kernel[0] * self.kernel[1]

    @property
    def span(self) -> tuple[int, int]:
        """The rows and columns from the first tap to the last."""
        return (self.kernel[0] - 1) * self.dilation[0] + 1, (self.kernel[1] - 1) * self.dilation[1] + 1

    def transpose(self) -> Window:
        """Return the window with its rows and columns exchanged."""
        top, left, bottom, right = self.padding
        return Window(self.kernel[::-1], self.stride[::-1], self.dilation[::-1], (left, top, right, bottom))

    def get_padded_size(self, height: int, width: int) -> tuple[int, int]:
        top, left, bottom, right = self.padding
        return top + height + bottom, left + width + right

    def get_output_size(self, height: int, width: int) -> tuple[int, int]:
        rows, columns = self.get_padded_size(height, width)
        return (rows - self.span[0]) // self.stride[0] + 1, (columns - self.span[1]) // self.stride[1] + 1
