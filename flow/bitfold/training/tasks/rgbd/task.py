"""The task `rgbd`: classifies RGB-D frames with a network of the dual-stream family."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from pydantic import Field, PositiveInt

from bitfold.runtime.errors import BitfoldError
from bitfold.runtime.rgbd_files import STREAMS
from bitfold.training.evaluate import evaluate_classifier
from bitfold.training.fingerprints import NO_FINGERPRINTS, Fingerprints
from bitfold.training.images import LabelledImages, Splits, select_evenly
from bitfold.training.leakage import read_seen_fingerprints, reconstruct_legacy_splits, select_unseen
from bitfold.training.model import Model
from bitfold.training.recipe import CASE_INSENSITIVE, ClassifierRecipe
from bitfold.training.splitting import Split
from bitfold.training.tasks.rgbd.splits import split_frames, split_legacy_frames
from bitfold.training.tasks.rgbd.washington import (
    Frame,
    find_frames,
    find_legacy_frames,
    fingerprint_frames,
    load_frames,
)

if TYPE_CHECKING:  # evaluation does not import PyTorch
    from torch import Tensor, nn

    from bitfold.training.run_directory import Run


class Recipe(ClassifierRecipe):
    """The defaults are those of BDS-VGG16 Tiny."""

    streams: Annotated[Literal["rgbd", "rgb", "depth"], CASE_INSENSITIVE] = "rgbd"
    size: int = Field(128, ge=16, le=1024)
    channels: int = Field(192, ge=1, le=2048)
    hidden: tuple[Annotated[PositiveInt, Field(le=8192)], ...] = Field((), max_length=8)
    fill_holes: bool = True
    split: Annotated[Literal["random", "instance", "frames", "none"], CASE_INSENSITIVE] = "random"
    split_seed: int = Field(0, ge=0)
    rejection_rate: float = Field(0.05, ge=0, le=0.5, exclude=True)

    @property
    def name(self) -> str:
        return f"{self.streams}_{self.size}x{self.channels}_{self.bits}"


def train(recipe: Recipe, run: Run) -> None:
    from bitfold.networks.dual_stream import DualStream
    from bitfold.training.classification import train_classifier

    if recipe.split == "none":
        raise BitfoldError("The split 'none' is only for evaluation. Use random, instance or frames.")
    data = run.load_data(partial(load_splits, recipe, run.directory.path), recipe)

    def build_network(recipe: Recipe) -> nn.Module:
        streams = STREAMS[recipe.streams]
        return DualStream(recipe.precision, recipe.channels, len(data.classes), recipe.size, recipe.hidden, streams)

    train_classifier(build_network, data, augment_streams, recipe, run)


def evaluate(recipe: Recipe, model: Model, output_directory: Path) -> None:
    frames = find_frames(recipe.get_directory(), model.classes)
    classes = model.classes or _list_classes(frames)
    fingerprints, seen = fingerprint_frames(frames), read_seen_fingerprints(model)
    is_candidate = np.array([frame.given_split == Split.TEST for frame in frames])
    has_test_directory = is_candidate.any()
    if recipe.split == "none":
        is_candidate[:] = True

    if seen is None and has_test_directory:
        seen = fingerprints[[frame.given_split != Split.TEST for frame in frames]]
    elif seen is None:
        legacy_splits = _reconstruct_splits(recipe, model, output_directory)
        seen = legacy_splits.seen_fingerprints if legacy_splits else NO_FINGERPRINTS
        is_candidate[:] = True  # of a model's unchanged data, only its test frames are unseen
    if not is_candidate.any():
        is_candidate = split_frames(frames, fingerprints, recipe.split, recipe.split_seed) == Split.TEST

    indices = np.flatnonzero(is_candidate)
    keys = [f"{frames[index].given_split}/{frames[index].key}" for index in indices.tolist()]
    indices = indices[select_unseen(fingerprints[indices], seen, keys)]
    indices = indices[select_evenly(len(indices), recipe.limit)]
    test = _load_samples(frames, fingerprints, indices, classes, recipe, output_directory)
    with model.open(None) as engine:
        evaluate_classifier(model, engine, test, classes, output_directory)


def load_splits(recipe: Recipe, scratch_directory: Path, is_legacy: bool = False) -> Splits:
    frames = (find_legacy_frames if is_legacy else find_frames)(recipe.get_directory())
    classes, fingerprints = _list_classes(frames), fingerprint_frames(frames)
    if is_legacy:
        splits = split_legacy_frames(frames, recipe.split, recipe.split_seed)
    else:
        splits = split_frames(frames, fingerprints, recipe.split, recipe.split_seed)
    training, validation, test = (
        _load_samples(frames, fingerprints, np.flatnonzero(splits == split), classes, recipe, scratch_directory)
        for split in (Split.TRAINING, Split.VALIDATION, Split.TEST)
    )
    return Splits(training, validation, test, classes, (3,) * len(STREAMS[recipe.streams]), is_legacy)


def augment_streams(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Apply the same augmentation to each stream. A change of exposure keeps a colour map's hue, and so its depth."""
    import torch

    from bitfold.training.augment import vary_viewpoint

    seed = rng.integers(2**32)
    return torch.cat([vary_viewpoint(stream, np.random.default_rng(seed)) for stream in images.split(3, dim=1)], dim=1)


def _reconstruct_splits(recipe: Recipe, model: Model, scratch_directory: Path) -> Splits | None:
    trained = model.recipe_settings
    overrides: dict[str, Any] = {key: trained[key] for key in ("split", "split_seed", "fill_holes") if key in trained}
    return reconstruct_legacy_splits(
        model,
        recipe.get_directory(),
        partial(load_splits, recipe.model_copy(update=overrides), scratch_directory, is_legacy=True),
        "Give a directory of frames that it has not seen, with --set split=none, or train it again.",
        is_required=recipe.split != "none",
    )


def _list_classes(frames: Sequence[Frame]) -> list[str]:
    return sorted({frame.category for frame in frames})


def _load_samples(
    frames: Sequence[Frame],
    fingerprints: Fingerprints,
    indices: np.ndarray,
    classes: list[str],
    recipe: Recipe,
    scratch_directory: Path,
) -> LabelledImages:
    selected = [frames[index] for index in indices.tolist()]
    images = load_frames(selected, recipe.size, STREAMS[recipe.streams], recipe.fill_holes, scratch_directory)
    return LabelledImages(
        images, np.array([classes.index(frame.category) for frame in selected]), fingerprints[indices]
    )
