"""The results of one model on several engines, side by side."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from rich.table import Column, Table

from bitfold.common.checks import HOST_TOLERANCE
from bitfold.runtime.errors import BitfoldError


@dataclass
class EngineComparison:
    """For each engine, whether each frame's outputs differ from the first engine's."""

    mismatches: dict[str, list[bool]]

    @classmethod
    def from_names(cls, engine_names: Sequence[str]) -> Self:
        return cls({name: [] for name in engine_names})

    def add_batch(self, outputs: Sequence[Sequence[np.ndarray]]) -> None:
        """`outputs` has a batch of each output, for each engine. The tolerance is that of the build's own checks."""
        for mismatches, engine_outputs in zip(self.mismatches.values(), outputs, strict=True):
            differences = [
                ~np.isclose(
                    actual, expected, HOST_TOLERANCE * (expected.dtype.kind == "f"), np.finfo(np.float32).tiny, True
                )
                for actual, expected in zip(engine_outputs, outputs[0], strict=True)
            ]
            mismatches += np.any([x.reshape(len(x), -1).any(axis=1) for x in differences], axis=0).tolist()

    def to_json(self, accuracies: Mapping[str, float]) -> dict[str, Any]:
        return {
            name: {"test_accuracy": accuracies[name], "differing_frames": sum(mismatches)}
            for name, mismatches in self.mismatches.items()
        }

    def create_table(self, accuracies: Mapping[str, float]) -> Table:
        titles = ("Accuracy", f"Frames whose outputs differ from {next(iter(self.mismatches))}")
        table = Table("Engine", *(Column(title, justify="right") for title in titles))
        for index, (name, mismatches) in enumerate(self.mismatches.items()):
            table.add_row(
                name, f"{accuracies[name]:.2%}", f"{sum(mismatches):,} of {len(mismatches):,}" if index else "-"
            )
        return table

    def require_agreement(self) -> None:
        for name, mismatches in self.mismatches.items():
            if any(mismatches):
                raise BitfoldError(
                    f"The outputs of {name} differ from those of {next(iter(self.mismatches))} on {sum(mismatches):,} "
                    f"of {len(mismatches):,} frames, first on evaluated frame {mismatches.index(True)}. The engines of "
                    "one build must agree: build again, and report a fault if they still differ."
                )
