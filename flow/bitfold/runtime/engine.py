"""The interface of every inference engine, on the board or off it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from .host import Port


class Engine(Protocol):
    """Takes a batch of each of the model's inputs and returns a batch of each output, all in the model's own layout."""

    @property
    def inputs(self) -> Sequence[Port]: ...

    @property
    def outputs(self) -> Sequence[Port]: ...

    def run(self, inputs: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]: ...
