"""Fingerprints of the image files that detectors are trained and tested on."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from bitfold.runtime.pictures import decode_image
from bitfold.training.fingerprints import FINGERPRINT, Fingerprints, compute_fingerprint
from bitfold.training.leakage import select_unseen
from bitfold.training.splitting import make_sample_key


class SceneFile(Protocol):
    @property
    def path(self) -> Path: ...


def make_scene_key(scene: SceneFile) -> str:
    return make_sample_key(Path(scene.path.name))


def fingerprint_scenes(scenes: Sequence[SceneFile]) -> Fingerprints:
    fingerprints = [compute_fingerprint(decode_image(scene.path), make_scene_key(scene)) for scene in scenes]
    return np.array(fingerprints, FINGERPRINT)


def select_test_scenes[Scene: SceneFile](
    scenes: Sequence[Scene], seen: Fingerprints | None, limit: int | None
) -> list[Scene]:
    """Return at most `limit` evenly spaced scenes of those that are not in `seen`."""
    if seen is not None:
        is_unseen = select_unseen(fingerprint_scenes(scenes), seen)
        scenes = [scenes[index] for index in np.flatnonzero(is_unseen).tolist()]
    return list(scenes[:: math.ceil(len(scenes) / limit) if limit else 1])
