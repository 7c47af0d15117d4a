"""Converts a classifier's scores to probabilities and predictions. The client uses this, so it runs on Python 3.8."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..errors import InputError

UNKNOWN_LABEL = "unknown"


@dataclass(frozen=True)
class Prediction:
    """`confidence` is the best class's probability. Below the threshold, `index` is None and `label` is "unknown"."""

    index: int | None
    label: str
    confidence: float


def compute_probabilities(scores: np.ndarray) -> np.ndarray:
    """Return the softmax of each frame's scores as [frames, classes], or the scores if they are a softmax already."""
    rows = scores.reshape(len(scores), int(np.prod(scores.shape[1:]))).astype(np.float64)
    is_distribution = (rows >= 0).all(axis=1) & (np.abs(rows.sum(axis=1) - 1) < 1e-5)
    powers = np.exp(rows - rows.max(axis=1, keepdims=True))
    return np.where(is_distribution[:, None], rows, powers / powers.sum(axis=1, keepdims=True))


def decode_predictions(scores: np.ndarray, classes: Sequence[str], threshold: float = 0) -> list[Prediction]:
    """Return a prediction for each frame. Without a name for each score, the labels are the class indices."""
    if not 0 <= threshold <= 1:
        raise InputError(f"The rejection threshold must be from 0 to 1, not {threshold:g}.")
    if np.prod(scores.shape[1:]) < 2:
        raise InputError("A prediction needs a score for each class, but the model has one output value.")
    predictions = []
    for row in compute_probabilities(scores):
        index = int(row.argmax())
        label, confidence = classes[index] if len(classes) == len(row) else str(index), float(row[index])
        is_rejected = confidence < threshold
        predictions.append(
            Prediction(None if is_rejected else index, UNKNOWN_LABEL if is_rejected else label, confidence)
        )
    return predictions
