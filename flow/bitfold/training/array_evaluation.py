"""Evaluates a classifier on a user's own arrays and labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path

import numpy as np

from bitfold.runtime.classifier.array_files import ArrayFile
from bitfold.runtime.classifier.inputs import InputConverter, InputOptions
from bitfold.runtime.classifier.outputs import is_class_index, resolve_classes
from bitfold.runtime.classifier.scaling import Scaling
from bitfold.runtime.errors import BitfoldError
from bitfold.training.array_labels import parse_labels, select_labels
from bitfold.training.evaluate import evaluate_frames
from bitfold.training.fingerprints import FINGERPRINT, compute_fingerprint
from bitfold.training.images import select_evenly
from bitfold.training.leakage import read_seen_fingerprints, select_unseen
from bitfold.training.model import Model
from bitfold.training.model_loader import find_input_ranges


@dataclass(frozen=True)
class ArrayData:
    """Without `labels`, they are in the archive `frames`. `classes` override the model's."""

    frames: Path
    labels: Path | None
    options: InputOptions
    classes: Sequence[str] | None = None
    limit: int | None = None


def evaluate_arrays(model: Model, data: ArrayData, output_directory: Path) -> None:
    if data.limit is not None and data.limit < 1:
        raise BitfoldError(f"--limit is {data.limit}. Give 1 or more.")
    file = ArrayFile(data.frames)
    with model.open(None) as engine:
        output = engine.outputs[0]
        classes = resolve_classes(output, model.metadata, data.classes)
        converter = InputConverter(engine.inputs, model.metadata, find_input_ranges(model.path, engine), data.options)
        batches = converter.arrange_arrays(file)

        label_file, input_names = (ArrayFile(data.labels), []) if data.labels else (file, converter.select_arrays(file))
        class_count = (len(classes) or None) if is_class_index(output) else max(2, prod(output.shape))
        labels = parse_labels(
            select_labels(label_file, len(batches[0]), input_names), classes, class_count, label_file.path
        )
        classes = classes or [str(index) for index in range(class_count or 0)]

        indices = _select_unseen_frames(model, batches, data.options.scaling or Scaling())
        indices = indices[select_evenly(len(indices), data.limit)]
        evaluate_frames(
            model,
            engine,
            lambda part: converter.convert_frames([batch[indices[part]] for batch in batches]),
            labels[indices],
            classes,
            output_directory,
        )


def _select_unseen_frames(model: Model, batches: Sequence[np.ndarray], scaling: Scaling) -> np.ndarray:
    """Return the indices of the frames whose pixels are not those of a training or validation image."""
    seen, frames = read_seen_fingerprints(model), batches[0]
    if seen is None or len(batches) > 1 or frames.ndim != 4:
        return np.arange(len(frames))
    with np.errstate(invalid="ignore"):
        images = (scaling.scale_frames(frame[None])[0].round().astype(np.uint8) for frame in frames)
        fingerprints = [compute_fingerprint(image.transpose(1, 2, 0)) for image in images]
    return np.flatnonzero(select_unseen(np.array(fingerprints, FINGERPRINT), seen))
