"""Evaluates an exported classifier, not the PyTorch module that it came from. It does not import PyTorch."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import BarColumn

from bitfold.common.progress import create_progress
from bitfold.runtime.classifier.outputs import is_class_index, read_rejection_threshold
from bitfold.runtime.engine import Engine
from bitfold.runtime.errors import BitfoldError
from bitfold.runtime.host import Port
from bitfold.training.array_labels import MAX_CLASS_COUNT
from bitfold.training.confusion import Confusion, count_confusions, create_accuracy_table
from bitfold.training.engine_comparison import EngineComparison
from bitfold.training.images import LabelledImages, Pixels
from bitfold.training.model import Model
from bitfold.training.outputs import EVALUATION_FILE, make_json_writer, publish_files
from bitfold.training.rejection import RejectionMetrics

VALUES_PER_RUN = 2**20  # small enough for the progress bar to advance on simulated hardware
BATCH_SIZE = 128  # qonnx's executor starts a session for each node, which would dominate with single frames


def evaluate_classifier(
    model: Model, engine: Engine, test: LabelledImages, classes: list[str], output_directory: Path
) -> None:
    """Print the metrics, and write them and their plots. `engine` is the opened `model`."""
    batches = _split_channels(engine, test.images)
    model.require_pixel_scale(batches)
    _require_class_count(engine, len(classes))
    evaluate_frames(model, engine, lambda part: [x[part] for x in batches], test.labels, classes, output_directory)


def evaluate_frames(
    model: Model,
    engine: Engine,
    load_inputs: Callable[[slice], Sequence[np.ndarray]],
    labels: NDArray[np.int64],
    classes: list[str],
    output_directory: Path,
) -> None:
    """Evaluate `engine` and the engines of `model.comparisons`. `load_inputs` returns a slice of the frames.

    `classes` is empty only if the output is a class index and the model does not name its classes.
    """
    names = [x.engine_name for x in (model, *model.comparisons)]
    comparison, first_outputs = EngineComparison.from_names(names), []
    with ExitStack() as stack:
        engines = [engine, *(stack.enter_context(other.open(None)) for other in model.comparisons)]
        for part in _track_batches(engine, len(labels)):
            inputs = load_inputs(part)
            comparison.add_batch(outputs := [x.run(inputs) for x in engines])
            first_outputs.append([engine_outputs[0] for engine_outputs in outputs])
    scores = list(map(np.concatenate, zip(*first_outputs, strict=True)))
    predictions = [_predict_classes(x, engine.outputs[0], len(classes) or MAX_CLASS_COUNT) for x in scores]
    classes = classes or [str(index) for index in range(max(labels.max(), np.max(predictions)) + 1)]
    confusions = {
        name: Confusion.from_predictions(x, labels, classes) for name, x in zip(names, predictions, strict=True)
    }

    console, confusion = Console(markup=False, highlight=False), confusions[model.engine_name]
    console.print(create_accuracy_table(confusions), confusion.create_matrix_table())
    metrics = {"model": model.description, **confusion.to_json()}
    if threshold := read_rejection_threshold(model.metadata):
        print(rejection := RejectionMetrics.from_scores(scores[0], labels, threshold))
        metrics |= rejection.to_json()
    if model.comparisons:
        accuracies = {name: x.accuracy for name, x in confusions.items()}
        console.print(comparison.create_table(accuracies))
        metrics["engines"] = comparison.to_json(accuracies)
    publish_files(output_directory, {EVALUATION_FILE: make_json_writer(metrics), **confusion.create_plot_writers()})
    print(f"Evaluated {model.path} on {', '.join(names)}. The metrics and plots are in {output_directory}.")
    comparison.require_agreement()


def compute_scores(engine: Engine, images: Pixels, class_count: int) -> NDArray[np.float32]:
    """Return the engine's first output for each image."""
    batches = _split_channels(engine, images)
    _require_class_count(engine, class_count)
    return np.concatenate([engine.run([x[part] for x in batches])[0] for part in _track_batches(engine, len(images))])


def score_file(model_path: Path, images: Pixels) -> NDArray[np.float32]:
    """Return the output of a one-input QONNX file for each image, computed by qonnx's own executor."""
    from qonnx.core.modelwrapper import ModelWrapper  # slow to import, and the commands do not need it
    from qonnx.core.onnx_exec import execute_onnx
    from qonnx.transformation.change_batchsize import ChangeBatchSize
    from qonnx.util.cleanup import cleanup_model

    batch_size = min(BATCH_SIZE, len(images))
    model = cleanup_model(ModelWrapper(str(model_path)).transform(ChangeBatchSize(batch_size)))
    input_name, output_name = model.graph.input[0].name, model.graph.output[0].name
    scores = []
    for start in range(0, len(images), batch_size):
        # The graph's batch size is fixed, so a short last batch is padded with repeats.
        batch = np.resize(images[start : start + batch_size], (batch_size, *images.shape[1:]))
        scores.append(execute_onnx(model, {input_name: batch.astype(np.float32)})[output_name])
    return np.concatenate(scores)[: len(images)]


def confusion_matrix(scores: NDArray[np.float32], labels: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return counts indexed by [true class, predicted class]. Of equal scores, the lowest class wins."""
    class_count = scores.shape[1]
    return count_confusions(scores.reshape(len(labels), class_count).argmax(axis=1), labels, class_count)


def _track_batches(engine: Engine, frame_count: int) -> Iterator[slice]:
    step = max(1, VALUES_PER_RUN // sum(math.prod(port.shape) for port in engine.inputs))
    with create_progress(BarColumn()) as bar:
        for start in bar.track(range(0, frame_count, step), description="Evaluating"):
            yield slice(start, start + step)


def _predict_classes(outputs: np.ndarray, port: Port, class_count: int) -> NDArray[np.int64]:
    rows = outputs.reshape(len(outputs), -1)
    if rows.shape[1] > 1:
        return rows.argmax(axis=1)
    if is_class_index(port):
        if rows.min() < 0 or rows.max() >= class_count:
            raise BitfoldError(f"The model gives class indices outside 0 to {class_count - 1}. Give all its --classes.")
        return rows[:, 0].astype(np.int64)
    if not np.isin(rows, (-1, 0, 1)).all():
        raise BitfoldError(
            f"The output '{port.name}' is one value that is not a binary decision, so its threshold is unknown. "
            "End the model in a 1-bit quantizer, or give it a score for each class."
        )
    return (rows[:, 0] > 0).astype(np.int64)


def _require_class_count(engine: Engine, class_count: int) -> None:
    score_count = math.prod(engine.outputs[0].shape)
    if score_count != class_count and not is_class_index(engine.outputs[0]):
        raise BitfoldError(
            f"The model gives {score_count} scores for an image, and the data has {class_count} classes. "
            "Give data with the classes on which it was trained."
        )


def _split_channels(engine: Engine, images: Pixels) -> list[Pixels]:
    """Distribute the channels of `images` over the engine's inputs, in order."""
    shapes = [tuple(port.shape) for port in engine.inputs]
    if {shape[1:] for shape in shapes} != {images.shape[2:]} or sum(shape[0] for shape in shapes) != images.shape[1]:
        raise BitfoldError(
            f"The model takes {' and '.join(str(list(shape)) for shape in shapes)}, and the test images are "
            f"{list(images.shape[1:])}. Give a model, or a build, of that size."
        )
    return np.split(images, np.cumsum([shape[0] for shape in shapes[:-1]], dtype=int), axis=1)
