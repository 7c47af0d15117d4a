"""The splits of the traffic-sign data: GTSRB's and BelgiumTS's signs, with GTSDB's tiles as background."""

from itertools import compress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bitfold.runtime.errors import BitfoldError
from bitfold.training import gtsrb
from bitfold.training.fingerprints import Fingerprints, find_copies
from bitfold.training.images import LabelledImages, Splits
from bitfold.training.legacy_splits import select_legacy_holdout
from bitfold.training.sign_data import LABEL_SETS, LabelSet
from bitfold.training.splitting import Mask, Split, select_holdout
from bitfold.training.tasks.signs import belgiumts, gtsdb

TRAINING_TILES, VALIDATION_TILES, TEST_TILES = 100_000, 3_000, 10_000
TILES_PER_SIGN = 0.6  # in each epoch
BACKGROUND_SCENE_PERIOD = 10  # a scene gives validation tiles if its number is a multiple of this
# Consecutive scenes often show the same sign, so the detector holds out every fifth block of five.
DETECTOR_BLOCK_LENGTH, DETECTOR_BLOCK_PERIOD = 5, 5


class _SplitsWithBackground(Splits):
    @property
    def seen_fingerprints(self) -> Fingerprints:
        """The signs alone. Tiles are split by their scene's number, and flat ones recur in unrelated scenes."""
        parts = (self.training, self.validation)
        return np.concatenate([part[part.labels != len(self.classes) - 1].fingerprints for part in parts])

    def draw_epoch(self, rng: np.random.Generator) -> NDArray[np.int64]:
        """Return every sign, and a new sample of the far more numerous background tiles."""
        is_tile = self.training.labels == len(self.classes) - 1
        signs, tiles = np.flatnonzero(~is_tile), rng.permutation(np.flatnonzero(is_tile))
        return rng.permutation(np.concatenate([signs, tiles[: round(TILES_PER_SIGN * len(signs))]]))


def load_sign_data(
    gtsrb_root: Path,
    gtsdb_root: Path | None,
    labels: LabelSet = LABEL_SETS[10],
    belgiumts_root: Path | None = None,
    is_legacy: bool = False,
) -> Splits:
    """Load the splits. They do not depend on the seed, so runs with different seeds can be compared."""
    scenes = gtsdb.find_scenes(gtsdb_root)[0] if gtsdb_root and labels.has_background else []
    signs, tracks = gtsrb.load_training_images(gtsrb_root)
    is_held_out = select_validation_tracks(signs.labels, tracks, is_legacy)
    if not is_held_out.any():
        raise BitfoldError(f"No sign in {gtsrb_root} has two tracks, so none can be held out. Give the whole of GTSRB.")
    training, validation = labels.relabel(signs[~is_held_out]), labels.relabel(signs[is_held_out])
    if belgiumts_root:
        signs, is_held_out = _load_belgian_signs(belgiumts_root, labels, is_legacy)
        training, validation = training + signs[~is_held_out], validation + signs[is_held_out]
    test = load_test_set(gtsrb_root, gtsdb_root, labels)
    if not is_legacy:
        training, validation = _remove_copies(training, validation, test)
    if not scenes:
        return Splits(training, validation, test, labels.classes, is_legacy=is_legacy)
    numbers = np.arange(len(scenes)) if is_legacy else np.array([scene.number for scene in scenes])
    scenes, validation_scenes = _partition_scenes(scenes, numbers % BACKGROUND_SCENE_PERIOD == 0)
    training += _load_background(scenes, TRAINING_TILES, labels)
    validation += _load_background(validation_scenes, VALIDATION_TILES, labels)
    return _SplitsWithBackground(training, validation, test, labels.classes, is_legacy=is_legacy)


def load_test_set(gtsrb_root: Path, gtsdb_root: Path | None, labels: LabelSet) -> LabelledImages:
    signs = labels.relabel(gtsrb.load_test_images(gtsrb_root))
    if gtsdb_root and labels.has_background:
        return signs + _load_background(gtsdb.find_scenes(gtsdb_root)[1], TEST_TILES, labels)
    return signs


def select_validation_tracks(sign_ids: NDArray[np.int64], tracks: NDArray, is_legacy: bool = False) -> Mask:
    """Select whole tracks, since a track's frames are nearly identical. A sign's only track stays in training."""
    if is_legacy:
        return select_legacy_holdout(sign_ids, tracks)
    keys = [f"{sign_id}/{track}" for sign_id, track in zip(sign_ids, tracks, strict=True)]
    return select_holdout(keys, sign_ids, Split.VALIDATION)


def split_detector_scenes(scenes: list[gtsdb.Scene], is_legacy: bool) -> tuple[list[gtsdb.Scene], list[gtsdb.Scene]]:
    """Return the training scenes, and about a fifth for validation. There must be two or more."""
    if is_legacy:
        blocks = np.arange(len(scenes)) // min(DETECTOR_BLOCK_LENGTH, max(1, len(scenes) // DETECTOR_BLOCK_PERIOD))
    else:
        blocks = np.array([scene.number for scene in scenes]) // DETECTOR_BLOCK_LENGTH
    return _partition_scenes(scenes, blocks % DETECTOR_BLOCK_PERIOD == 1)


def _partition_scenes(scenes: list[gtsdb.Scene], is_held_out: Mask) -> tuple[list[gtsdb.Scene], list[gtsdb.Scene]]:
    if is_held_out.all() or not is_held_out.any():  # too few scenes for the rule by number
        numbers = [str(scene.number) for scene in scenes]
        is_held_out = select_holdout(numbers, np.zeros(len(scenes)), Split.VALIDATION)
    return list(compress(scenes, ~is_held_out)), list(compress(scenes, is_held_out))


def _remove_copies(
    training: LabelledImages, validation: LabelledImages, test: LabelledImages
) -> tuple[LabelledImages, LabelledImages]:
    """Keep an image that is in several splits only in the first of test, validation and training."""
    count = len(training) + len(validation)
    validation = validation[~find_copies(validation.fingerprints, test.fingerprints)]
    training = training[~find_copies(training.fingerprints, (validation + test).fingerprints)]
    if not (len(training) and len(validation)):
        raise BitfoldError("The training signs are copies of each other or of the test signs. Unpack GTSRB again.")
    if removed_count := count - len(training) - len(validation):
        print(f"Skipped {removed_count:,} signs that are copies of signs in another split.")
    return training, validation


def _load_background(scenes: list[gtsdb.Scene], count: int, labels: LabelSet) -> LabelledImages:
    tiles = gtsdb.sample_background_tiles(scenes, count)
    return LabelledImages(tiles, np.full(len(tiles), len(labels.classes) - 1))


def _load_belgian_signs(root: Path, labels: LabelSet, is_legacy: bool) -> tuple[LabelledImages, Mask]:
    """Return the signs, and a mask of those that are held out."""
    signs, poles = belgiumts.load_training_images(root)
    names = (belgiumts.CLASS_BY_DIRECTORY[number] for number in signs.labels)
    classes = [labels.classes.index(name if name in labels.classes else "sign") for name in names]
    return LabelledImages(signs.images, np.array(classes)), select_validation_tracks(signs.labels, poles, is_legacy)
