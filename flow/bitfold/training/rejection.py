"""Calibrates and measures the confidence below which a classifier answers "unknown"."""

from dataclasses import asdict, dataclass
from math import floor
from typing import Any, Self

import numpy as np

from bitfold.runtime.classifier.scores import compute_probabilities

THRESHOLD_SCALE = 10**6  # a threshold is rounded down, so that float noise cannot reject the frame that defines it


def calibrate_threshold(validation_scores: np.ndarray, rejection_rate: float) -> float:
    """Return the split-conformal threshold: the k-th lowest of n confidences, for k = floor(rate * (n + 1)).

    A new frame from the validation frames' distribution falls below it with a probability of k / (n + 1), however
    miscalibrated the softmax is. With too few frames for `rejection_rate`, k is 1.
    """
    confidences = np.sort(compute_probabilities(validation_scores).max(axis=1))
    rank = max(1, floor(rejection_rate * (len(confidences) + 1)))
    return floor(confidences[rank - 1] * THRESHOLD_SCALE) / THRESHOLD_SCALE


@dataclass(frozen=True)
class RejectionMetrics:
    """The fields are keys of metrics.json and evaluation.json."""

    rejection_threshold: float
    test_rejection_rate: float
    test_accepted_accuracy: float | None

    @classmethod
    def from_scores(cls, scores: np.ndarray, labels: np.ndarray, threshold: float) -> Self:
        probabilities = compute_probabilities(scores)
        is_accepted = probabilities.max(axis=1) >= threshold
        is_correct = (probabilities.argmax(axis=1) == labels)[is_accepted]
        return cls(threshold, float((~is_accepted).mean()), float(is_correct.mean()) if is_accepted.any() else None)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        accuracy = self.test_accepted_accuracy
        return (
            f'{self.test_rejection_rate:.1%} of the test images are "unknown", at a confidence below '
            f"{self.rejection_threshold:.3f}."
            + ("" if accuracy is None else f"\nAccuracy on the others: {accuracy:.2%}")
        )
