"""Trains any image classifier, from its data to an exported and tested QONNX file."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from bitfold.networks.boundaries import clear_boundaries
from bitfold.networks.precision import FLOAT
from bitfold.runtime.classifier.outputs import REJECTION_KEY
from bitfold.runtime.detector import CLASSES_KEY
from bitfold.runtime.errors import BitfoldError
from bitfold.training.augment import Augmentation
from bitfold.training.confusion import Confusion, create_accuracy_table
from bitfold.training.device import DEVICE, run_network, to_device
from bitfold.training.evaluate import compute_scores, confusion_matrix
from bitfold.training.fingerprints import find_copies
from bitfold.training.images import Pixels, Splits
from bitfold.training.leakage import select_unseen
from bitfold.training.loop import Epoch, Problem, export_network, fit, split_into_batches, summarize_run
from bitfold.training.recipe import ClassifierRecipe
from bitfold.training.rejection import RejectionMetrics, calibrate_threshold
from bitfold.training.run_directory import TEACHER_DIRECTORY, Run, RunDirectory
from bitfold.training.source_runs import require_teacher_classes

MAX_BATCH_PIXELS = 2**22  # bounds the memory for recomputing the batch norms on large images


def train_classifier[TaskRecipe: ClassifierRecipe](
    define: Callable[[TaskRecipe], nn.Module], data: Splits, augment: Augmentation, recipe: TaskRecipe, run: Run
) -> None:
    """Train, export and test. `define` returns the untrained network of a recipe: this one's, or its teacher's."""
    print_split_sizes(data, run)
    if recipe.teacher_epochs and not recipe.teacher and recipe.precision != FLOAT:
        recipe = recipe.model_copy(update={"teacher": _train_teacher(define, data, augment, recipe, run)})
    teacher = load_teacher(define, data, recipe)
    torch.manual_seed(recipe.seed)
    network = define(recipe)
    history = fit(network, create_classification_problem(network, data, augment, recipe, teacher), recipe, run)
    export_and_test(network, data, recipe, history, run)


def print_split_sizes(data: Splits, run: Run) -> None:
    run.console.print(
        f"Images: {len(data.training):,} training, {len(data.validation):,} validation, {len(data.test):,} test"
    )


def _train_teacher[TaskRecipe: ClassifierRecipe](
    define: Callable[[TaskRecipe], nn.Module], data: Splits, augment: Augmentation, recipe: TaskRecipe, run: Run
) -> Path:
    """Train the same network in float, as a separate run in a subdirectory, and return that directory."""
    float_widths = {"weight_bits": FLOAT.weight_bits, "activation_bits": FLOAT.activation_bits}
    from_scratch = {"start_from": None, "frozen_layers": (), "epochs": recipe.teacher_epochs}
    recipe = recipe.model_copy(update=float_widths | from_scratch)
    directory = RunDirectory(run.directory.path / TEACHER_DIRECTORY)
    run.console.print("Training the float teacher")
    torch.manual_seed(recipe.seed)
    network = define(recipe)
    with directory.acquire_lock():
        problem = create_classification_problem(network, data, augment, recipe)
        fit(network, problem, recipe, replace(run, directory=directory))
    run.console.print("Training its student")
    return directory.path


def load_teacher[TaskRecipe: ClassifierRecipe](
    define: Callable[[TaskRecipe], nn.Module], data: Splits, recipe: TaskRecipe
) -> nn.Module | None:
    if recipe.teacher is None:
        return None
    checkpoint, recipe_type = RunDirectory(recipe.teacher).read_checkpoint(), type(recipe)
    require_teacher_classes(checkpoint, data.classes, recipe, data.checksum)
    settings = {key: value for key, value in checkpoint.settings.items() if key in recipe_type.model_fields}
    try:
        teacher = define(recipe_type(**settings))
        teacher.load_state_dict(checkpoint.best_weights)
    except ValueError, RuntimeError:
        raise BitfoldError(
            f"The teacher {recipe.teacher} was trained for another task or other classes. Train one on this data."
        ) from None
    return teacher.to(DEVICE, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]


def create_classification_problem(
    network: nn.Module, data: Splits, augment: Augmentation, recipe: ClassifierRecipe, teacher: nn.Module | None = None
) -> Problem:
    compute_batch_loss = make_classification_loss(network, data, augment, recipe, teacher)

    def compute_validation_accuracy() -> float:
        if recipe.norm_images:
            indices = data.draw_epoch(np.random.default_rng(0))[: max(2, recipe.norm_images)]
            recalibrate_batch_norms(network, data.training.images[indices], data.channels)
        scores = predict_scores(network, data.validation.images, data.channels)
        return float(np.mean(scores.argmax(axis=1) == data.validation.labels))

    return Problem(
        batches=lambda _, rng: split_into_batches(data.draw_epoch(rng), recipe.batch_size),
        loss=compute_batch_loss,
        validate=compute_validation_accuracy,
        checksum=data.checksum,
        classes=data.classes,
        seen_fingerprints=data.seen_fingerprints,
        has_legacy_splits=data.is_legacy,
    )


def make_classification_loss(
    network: nn.Module, data: Splits, augment: Augmentation, recipe: ClassifierRecipe, teacher: nn.Module | None
) -> Callable[[np.ndarray, np.random.Generator, float], Tensor]:
    def compute_loss(indices: np.ndarray, rng: np.random.Generator, _progress: float) -> Tensor:
        batch = data.training[indices]
        inputs = augment(to_device(batch.images).float(), rng).split(list(data.channels), dim=1)
        scores = run_network(network, *inputs).flatten(1)
        loss = functional.cross_entropy(scores, to_device(batch.labels), label_smoothing=recipe.label_smoothing)
        if teacher is None:
            return loss
        with torch.inference_mode():
            teacher_scores = run_network(teacher, *inputs, allow_bfloat16=True).flatten(1)
        return loss.lerp(compute_distillation_loss(scores, teacher_scores, recipe.temperature), recipe.distillation)

    return compute_loss


def recalibrate_batch_norms(network: nn.Module, images: Pixels, channels: tuple[int, ...]) -> None:
    """Recompute the batch-norm statistics on `images`, since running averages lag behind the weights."""
    layers = (layer for layer in network.modules() if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d))
    momenta = {norm: norm.momentum for norm in layers if norm.weight.requires_grad}
    batch_size = int(np.clip(MAX_BATCH_PIXELS // images[0, 0].size, 2, 256))
    for batch_count, batch in enumerate(split_into_batches(images, batch_size) if momenta else [], start=1):
        for norm in momenta:
            norm.train().momentum = 1 / batch_count  # an unweighted mean of the batches
        run_network(network, *torch.from_numpy(batch).split(list(channels), dim=1), allow_bfloat16=True)
    for norm, momentum in momenta.items():
        norm.eval().momentum = momentum


def compute_distillation_loss(scores: Tensor, teacher_scores: Tensor, temperature: float) -> Tensor:
    """Return Hinton's loss. The factor `temperature**2` keeps the gradient's magnitude independent of it."""
    target = (teacher_scores / temperature).softmax(dim=1)
    return temperature**2 * functional.kl_div((scores / temperature).log_softmax(dim=1), target, reduction="batchmean")


@torch.inference_mode()
def predict_scores(network: nn.Module, images: Pixels, channels: tuple[int, ...] = (3,)) -> np.ndarray:
    """Return scores [N, classes], computed in float32 throughout."""
    network.to(DEVICE).eval()
    batches = torch.from_numpy(images).split(64)
    scores = [run_network(network, *batch.split(list(channels), 1)).flatten(1) for batch in batches]
    return torch.cat(scores).cpu().numpy()


def export_and_test(network: nn.Module, data: Splits, recipe: ClassifierRecipe, history: list[Epoch], run: Run) -> Path:
    """Write NAME.onnx, metrics.json and the plots. A quantized network is tested through its file's golden model."""
    clear_boundaries(network)
    shapes = [(1, channels, *data.test.images.shape[2:]) for channels in data.channels]
    threshold = 0.0
    if recipe.rejection_rate:
        validation_scores = predict_scores(network, data.validation.images, data.channels)
        network.cpu()  # for export
        threshold = calibrate_threshold(validation_scores, recipe.rejection_rate)
    metadata = {CLASSES_KEY: data.classes, **({REJECTION_KEY: threshold} if threshold else {})}
    path = export_network(network, shapes, metadata, recipe, run)

    # A source run, or the splits of version 0.3, may have used some of the test samples.
    fingerprints, seen = data.test.fingerprints, run.directory.read_checkpoint().seen_fingerprints
    if data.is_legacy and find_copies(fingerprints, seen).all():  # the run must still be able to finish
        run.directory.write_metrics(summarize_run(recipe, history, run) | {"classes": data.classes})
        run.console.print(
            f"Wrote {path}. It has no test accuracy: in the splits of bitfold 0.3, every test image is a copy of a "
            "training or validation image. Run `bitfold evaluate` on other images, or train in another --run-dir."
        )
        return path
    is_unseen = select_unseen(fingerprints, seen)
    test = (data.test if is_unseen.all() else data.test[is_unseen]).take_evenly(recipe.limit)
    if recipe.precision.is_quantized:
        with run.load_golden_model(path).open(None) as engine:
            scores = compute_scores(engine, test.images, len(data.classes))
    else:
        scores = predict_scores(network, test.images, data.channels)
    confusion = Confusion(confusion_matrix(scores, test.labels), data.classes)
    metrics = summarize_run(recipe, history, run) | confusion.to_json()
    if rejection := RejectionMetrics.from_scores(scores, test.labels, threshold) if threshold else None:
        metrics |= rejection.to_json()
    run.directory.write_metrics(metrics, confusion.create_plot_writers())
    run.console.print(create_accuracy_table({"test": confusion}), confusion.create_matrix_table(), soft_wrap=False)
    if rejection:
        run.console.print(str(rejection))
    run.console.print(f"Wrote {path}, with the weights of epoch {metrics['chosen_epoch']}.")
    return path
