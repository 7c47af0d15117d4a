"""Labelled images as uint8 arrays in NCHW order."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bitfold.runtime.pictures import decode_image, resize_without_antialiasing
from bitfold.training.fingerprints import FINGERPRINT, Fingerprints, compute_fingerprint
from bitfold.training.splitting import Split

Pixels = NDArray[np.uint8]


@dataclass(frozen=True)
class LabelledImages:
    """RGB values [N, 3, H, W], and a class index for each image."""

    images: Pixels
    labels: NDArray[np.int64]
    file_fingerprints: Fingerprints | None = None  # of the decoded files, before resizing

    @property
    def fingerprints(self) -> Fingerprints:
        if self.file_fingerprints is not None:
            return self.file_fingerprints
        return np.array([compute_fingerprint(image.transpose(1, 2, 0)) for image in self.images], FINGERPRINT)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, selection: NDArray) -> LabelledImages:
        fingerprints = None if self.file_fingerprints is None else self.file_fingerprints[selection]
        return LabelledImages(self.images[selection], self.labels[selection], fingerprints)

    def __add__(self, other: LabelledImages) -> LabelledImages:
        has_files = self.file_fingerprints is not None or other.file_fingerprints is not None
        return LabelledImages(
            np.concatenate([self.images, other.images]),
            np.concatenate([self.labels, other.labels]),
            np.concatenate([self.fingerprints, other.fingerprints]) if has_files else None,
        )

    def take_evenly(self, limit: int | None) -> LabelledImages:
        """Return at most `limit` images, evenly spaced."""
        return self[select_evenly(len(self), limit)] if limit and limit < len(self) else self


@dataclass(frozen=True)
class Splits:
    """A classifier's data. For a network with several inputs, their `channels` are stacked in each image."""

    training: LabelledImages
    validation: LabelledImages
    test: LabelledImages
    classes: list[str]
    channels: tuple[int, ...] = (3,)
    is_legacy: bool = False  # split as by version 0.3

    @classmethod
    def from_assignment(cls, samples: LabelledImages, splits: NDArray[np.int64], classes: Sequence[str]) -> Splits:
        training, validation, test = (samples[splits == x] for x in (Split.TRAINING, Split.VALIDATION, Split.TEST))
        return cls(training, validation, test, list(classes))

    @property
    def checksum(self) -> str:
        training, validation = self.training, self.validation
        return compute_checksum(training.images, training.labels, validation.images, validation.labels)

    @property
    def seen_fingerprints(self) -> Fingerprints:
        """The samples that influence the weights or the choice of epoch."""
        return np.concatenate([self.training.fingerprints, self.validation.fingerprints])

    def draw_epoch(self, rng: np.random.Generator) -> NDArray[np.int64]:
        """Return shuffled indices into the training set."""
        return rng.permutation(len(self.training))


def select_evenly(count: int, limit: int | None) -> NDArray[np.int64]:
    """Return at most `limit` evenly spaced indices below `count`."""
    return np.linspace(0, count - 1, limit).astype(np.int64) if limit and limit < count else np.arange(count)


def compute_checksum(*arrays: np.ndarray) -> str:
    value = 0
    for array in arrays:
        value = zlib.crc32(np.ascontiguousarray(array).data, value)
    return f"{value:08x}"


def read_image(path: Path) -> Pixels:
    """Return RGB values [3, H, W]."""
    return decode_image(path).transpose(2, 0, 1)


def resize_image(image: Pixels, side: int) -> Pixels:
    """Resize as the sign tasks do."""
    return image if image.shape[1:] == (side, side) else resize_without_antialiasing(image, side, side)
