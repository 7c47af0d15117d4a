"""Identifies solid-colour images by their paths, where their pixels cannot tell them apart.

A class of equal solid images, as in a smoke test, would otherwise be copies of one sample, which cannot be split.
"""

from collections.abc import Sequence
from hashlib import blake2b
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from bitfold.training.fingerprints import Fingerprints
from bitfold.training.images import Pixels
from bitfold.training.splitting import make_sample_key

MIN_DISTINCT_COUNT = 3  # one for each split


def make_path_key(path: Path, class_directory: Path) -> str:
    """Return a key such as "train/red/1", which starts at the directory that contains the class."""
    parent = class_directory.parent
    return make_sample_key(Path(parent.resolve().name, path.relative_to(parent)))


def compute_path_fingerprints(fingerprints: Fingerprints, path_keys: Sequence[str]) -> Fingerprints:
    """Return fingerprints that match only if both the pixels and the path keys are equal."""
    result = np.zeros_like(fingerprints)
    result["digest"] = [
        blake2b(digest + key.encode(errors="replace"), digest_size=result["digest"].itemsize).digest()
        for digest, key in zip(fingerprints["digest"].tolist(), path_keys, strict=True)
    ]
    return result


def distinguish_solid_images(
    images: Pixels, fingerprints: Fingerprints, labels: ArrayLike, path_keys: Sequence[str], is_test: ArrayLike = False
) -> Fingerprints:
    """Return `fingerprints`, with path fingerprints for each class of solid images with too few colours to split."""
    result, digests, labels = fingerprints.copy(), fingerprints["digest"], np.asarray(labels)
    for label in np.unique(labels):
        is_member = labels == label
        colour_count = len(np.setdiff1d(digests[is_member], digests[is_member & np.asarray(is_test)]))
        if colour_count < MIN_DISTINCT_COUNT and not np.ptp(images[is_member], axis=(2, 3)).any():
            keys = [path_keys[index] for index in np.flatnonzero(is_member).tolist()]
            result[is_member] = compute_path_fingerprints(fingerprints[is_member], keys)
    return result
