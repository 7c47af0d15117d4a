"""Reads the labels of a user's arrays: class indices, one-hot rows or class names."""

import re
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from bitfold.common.user_files import suggest_name
from bitfold.runtime.classifier.array_files import ArrayFile, prefer_test_split
from bitfold.runtime.errors import BitfoldError

MAX_CLASS_COUNT = 4096  # where only the labels show it
_LABELS_NAME = re.compile(r"(^|[\W_])y($|[\W_]|test|train|val)|(test|train|val)y$|label|target", re.IGNORECASE)


def select_labels(file: ArrayFile, frame_count: int, input_names: Collection[str] = ()) -> np.ndarray:
    """Return the array of `file` that has a label for each frame. `input_names` are its arrays that hold the frames."""
    if file.keys and not input_names:
        names = file.keys
    else:
        names = [name for name in file.arrays if name not in input_names]
        # Beside the frames, only the name shows that an array holds labels and not, for instance, sample numbers.
        if len(names) > 1 or input_names:
            names = [name for name in names if _LABELS_NAME.search(name) or name.startswith("arr_")]
        names = [name for name in names if file.arrays[name].shape[:1] == (frame_count,)] or names
        if len(names) > 1 and all("test" in name.lower() for name in input_names):
            names = prefer_test_split(names)
    if len(names) != 1:
        raise BitfoldError(
            f"Cannot tell which array of {file.path} holds the labels. {file.describe_arrays()} "
            "Give --labels FILE.npy or --labels FILE.npz:KEY."
        )
    labels = file.arrays[names[0]]
    if labels.shape[:1] != (frame_count,):
        raise BitfoldError(
            f"{file.path}: the labels are {list(labels.shape)}, but there are {frame_count:,} frames. Give one each."
        )
    return labels


def parse_labels(
    labels: np.ndarray, classes: Sequence[str], class_count: int | None, origin: object
) -> NDArray[np.int64]:
    """Return class indices. `classes` may be empty, and `class_count` is None if the model does not show it."""
    rows = labels.reshape(len(labels), -1)
    if labels.dtype.kind in "US" and rows.shape[1] == 1:
        return _parse_names(rows[:, 0], classes, class_count, origin)
    if labels.dtype.kind not in "buif":
        raise BitfoldError(
            f"{origin}: the labels are {labels.dtype} {list(labels.shape)}. Give class indices, one-hot rows or names."
        )
    if rows.shape[1] != 1:
        return _parse_one_hot_rows(rows, class_count, origin)
    if classes and all(name.isdecimal() for name in classes) and list(map(int, classes)) != list(range(len(classes))):
        raise BitfoldError(
            f"{origin}: the classes are named {', '.join(classes[:4])} and so on, so a number could be an index or a "
            "name. Save the labels as names, with astype(str), or as one-hot rows."
        )
    return _parse_indices(rows[:, 0].astype(np.float64), class_count, origin)


def _parse_indices(values: NDArray[np.float64], class_count: int | None, origin: object) -> NDArray[np.int64]:
    limit = class_count or MAX_CLASS_COUNT
    if not (is_valid := np.isin(values, np.arange(limit))).all():
        frame = int(is_valid.argmin())
        raise BitfoldError(
            f"{origin}: the label of frame {frame} is {values[frame]:g}, but class indices are the integers 0 to "
            f"{limit - 1}. Number the classes from 0, in the order of the model's scores."
        )
    return values.astype(np.int64)


def _parse_one_hot_rows(rows: np.ndarray, class_count: int | None, origin: object) -> NDArray[np.int64]:
    if rows.shape[1] != (class_count or min(rows.shape[1], MAX_CLASS_COUNT)):
        raise BitfoldError(
            f"{origin}: each label has {rows.shape[1]} values, but the model has "
            f"{class_count or f'at most {MAX_CLASS_COUNT}'} classes. Give one-hot rows of that length, or indices."
        )
    if not (is_valid := ((rows == 1).sum(axis=1) == 1) & (np.count_nonzero(rows, axis=1) == 1)).all():
        raise BitfoldError(
            f"{origin}: the label of frame {is_valid.argmin()} is not one 1 among zeros. Give one class for each frame."
        )
    return rows.argmax(axis=1)


def _parse_names(
    values: np.ndarray, classes: Sequence[str], class_count: int | None, origin: object
) -> NDArray[np.int64]:
    """Letter case counts only where two classes differ in nothing else."""
    distinct, inverse = np.unique(values, return_inverse=True)
    names = [(x.decode(errors="replace") if isinstance(x, bytes) else x).strip() for x in distinct.tolist()]
    if not classes:
        if all(name.isdecimal() for name in names):
            return _parse_indices(np.array(list(map(float, names)))[inverse], class_count, origin)
        raise BitfoldError(
            f"{origin}: the labels are names, but the model does not name its classes. Give --classes with the names "
            "in the order of its scores, comma-separated."
        )
    index_by_name = {name.lower(): index for index, name in enumerate(classes)}
    index_by_name |= {name: index for index, name in enumerate(classes)}
    indices = [index_by_name.get(name, index_by_name.get(name.lower(), -1)) for name in names]
    if -1 in indices:
        name = names[indices.index(-1)]
        raise BitfoldError(f"{origin}: '{name}' is not one of the model's classes. {suggest_name(name, classes)}")
    return np.array(indices, np.int64)[inverse]
