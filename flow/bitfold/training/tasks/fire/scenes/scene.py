"""Annotated scenes, and the steps that their loaders share."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

import numpy as np

from bitfold.runtime.boxes import Boxes
from bitfold.runtime.errors import BitfoldError
from bitfold.runtime.pictures import IMAGE_SUFFIXES, decode_image
from bitfold.training.fingerprints import Fingerprints, find_copies
from bitfold.training.images import compute_checksum
from bitfold.training.scene_files import fingerprint_scenes, make_scene_key
from bitfold.training.splitting import Split, select_holdout

COUNTED, IGNORED = 1.0, 0.0  # as a true box's score; detecting or missing an ignored object does not affect a metric
ANY_CLASS = -1  # as an ignored box's label


@dataclass(frozen=True, eq=False)
class Scene:
    path: Path
    boxes: Boxes

    @property
    def objects(self) -> Boxes:
        return self.boxes[self.boxes.scores == COUNTED]


@dataclass(frozen=True)
class SceneSet:
    root: Path
    classes: list[str]
    training: list[Scene]
    validation: list[Scene]
    test: list[Scene]
    has_given_test_split: bool
    is_legacy: bool  # split as by version 0.3
    known_fingerprints: Fingerprints | None = None  # `seen_fingerprints`, if the images have been decoded already

    def __post_init__(self) -> None:
        for name, scenes in (("training", self.training), ("validation", self.validation), ("test", self.test)):
            if not any(len(scene.objects) for scene in scenes):
                raise BitfoldError(
                    f"{self.root} has no object in its {len(scenes)} {name} images. Give more annotated images; "
                    "copies of one image count once."
                )

    @property
    def training_objects(self) -> Boxes:
        return Boxes.concatenate([scene.objects for scene in self.training])

    @property
    def checksum(self) -> str:
        objects = self.training_objects
        return compute_checksum(objects.edges, objects.labels, np.array([scene.path.name for scene in self.training]))

    @property
    def seen_fingerprints(self) -> Fingerprints:
        if self.known_fingerprints is not None:
            return self.known_fingerprints
        return fingerprint_scenes(self.training + self.validation)

    def remove_copies(self) -> SceneSet:
        """Keep a scene that has copies in several splits only in the first of test, validation and training."""
        if self.is_legacy:
            return self
        training, validation, test = map(fingerprint_scenes, (self.training, self.validation, self.test))
        keeps_validation = ~find_copies(validation, test)
        keeps_training = ~find_copies(training, np.concatenate([validation, test]))
        if count := np.count_nonzero(~keeps_validation) + np.count_nonzero(~keeps_training):
            print(f"Skipped {count:,} scenes that are copies of scenes in another split.")
        return replace(
            self,
            training=list(compress(self.training, keeps_training)),
            validation=list(compress(self.validation, keeps_validation)),
            known_fingerprints=np.concatenate([training[keeps_training], validation[keeps_validation]]),
        )


def split_scenes(
    root: Path, classes: Sequence[str], training: list[Scene], test: list[Scene], is_legacy: bool
) -> SceneSet:
    """Hold validation scenes out of `training`, and also test scenes if none are given."""
    has_given_test_split = bool(test)
    if not test:
        training, test = _hold_out_scenes(training, Split.TEST, is_legacy)
    training, validation = _hold_out_scenes(training, Split.VALIDATION, is_legacy)
    return SceneSet(root, list(classes), training, validation, test, has_given_test_split, is_legacy)


def read_scene(path: Path) -> np.ndarray:
    """Return RGB values [H, W, 3]."""
    return decode_image(path)


def index_images_by_stem(directory: Path) -> dict[str, Path]:
    return {path.stem: path for path in sorted(directory.glob("*")) if path.suffix.lower() in IMAGE_SUFFIXES}


def read_lines(path: Path) -> list[tuple[int, list[str]]]:
    """Return the number and the words of each non-empty line."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise BitfoldError(f"Cannot read {path}: {error}. Save it as UTF-8 text, or unpack it again.") from None
    return [(number, line.split()) for number, line in enumerate(lines, start=1) if line.strip()]


def read_names(path: Path) -> list[str]:
    """Read a list of image names, one on each line. A repeated name counts once."""
    return list(dict.fromkeys(" ".join(words) for _, words in read_lines(path)))


def parse_edges(texts: Iterable[str | None], location: str) -> list[float]:
    texts = list(texts)
    try:
        left, top, right, bottom = edges = [float(text or "") for text in texts]
        if all(map(math.isfinite, edges)) and left <= right and top <= bottom:
            return edges
    except ValueError:
        pass
    raise BitfoldError(f"{location}: {texts} are not a box's left, top, right and bottom. Correct them.")


def _hold_out_scenes(scenes: list[Scene], split: Split, is_legacy: bool) -> tuple[list[Scene], list[Scene]]:
    if is_legacy:  # every tenth scene, and at most 300 for validation
        step = max(10, math.ceil(len(scenes) / 300)) if split == Split.VALIDATION else 10
        is_held_out = np.arange(len(scenes)) % step == 0
    else:
        has_objects = [len(scene.objects) > 0 for scene in scenes]
        is_held_out = select_holdout(list(map(make_scene_key, scenes)), has_objects, split)
    return list(compress(scenes, ~is_held_out)), list(compress(scenes, is_held_out))
