"""What a classifier's first output and its metadata say about its classes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod

import numpy as np

from ..detector import CLASSES_KEY, parse_metadata
from ..errors import InputError
from ..host import Port

REJECTION_KEY = "bitfold.rejection_threshold"  # of the model's metadata: a confidence from 0 to 1


def is_class_index(port: Port) -> bool:
    """Return whether the output is a class index, as from ArgMax, and not a score for each class."""
    return prod(port.shape) == 1 and np.dtype(port.dtype).kind in "iu"


def resolve_classes(port: Port, metadata: Mapping[str, str], names: Sequence[str] | None = None) -> list[str]:
    """Return `names`, or else the model's class names, or else an empty list. `port` is the model's first output."""
    if sum(size > 1 for size in port.shape) > 1:
        raise InputError(
            f"The output '{port.name}' is a map of {list(port.shape)}, not one score for each class. Use `bitfold "
            "detect` for a detector, or give a model or build whose input is one classifier window."
        )
    classes = [str(name) for name in names or parse_metadata(metadata, CLASSES_KEY, list)]
    score_count = prod(port.shape)
    if classes and score_count > 1 and len(classes) != score_count:
        raise InputError(
            f"{'--classes' if names else 'The metadata'} names {len(classes)} classes, but the output '{port.name}' "
            f"has {score_count} scores. Give --classes with one name for each score, comma-separated."
        )
    return classes


def read_rejection_threshold(metadata: Mapping[str, str]) -> float:
    """Return the confidence below which a prediction is "unknown". It is 0 for a model that has none."""
    try:
        threshold = float(metadata.get(REJECTION_KEY, 0))
    except (TypeError, ValueError):
        threshold = -1
    if not 0 <= threshold <= 1:
        raise InputError(f"The model's metadata '{REJECTION_KEY}' is not a number from 0 to 1. Export the model again.")
    return threshold
