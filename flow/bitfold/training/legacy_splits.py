"""How version 0.3 read and split class directories. Its runs resume, and its models are evaluated, with these splits.

They permute file indices, so they are valid only while the files are unchanged. The data checksum in the run's
checkpoint shows whether they are. New runs use `splitting`.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bitfold.runtime.errors import BitfoldError, InputError
from bitfold.runtime.pictures import decode_image, resized
from bitfold.training.fingerprints import FINGERPRINT, compute_fingerprint
from bitfold.training.images import LabelledImages, Splits
from bitfold.training.solid_images import distinguish_solid_images, make_path_key
from bitfold.training.splitting import make_sample_key

LEGACY_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"}
_SPLIT_NAMES = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}


def load_legacy_directories(root: Path, size: Sequence[int]) -> Splits:
    nested = {path.name.lower(): path for path in _list_subdirectories(root) if _list_subdirectories(path)}
    directories = {split: nested[name] for split, names in _SPLIT_NAMES.items() for name in names if name in nested}
    classes = [path.name for path in _list_subdirectories(directories.get("train") or directories.get("test", root))]
    training, splits = _read_split(directories.get("train", root), classes, size), {}
    for split in ("test", "val"):
        if split in directories:
            splits[split] = _read_split(directories[split], classes, size)
        else:
            is_held_out = select_legacy_holdout(training.labels, np.arange(len(training)))
            training, splits[split] = training[~is_held_out], training[is_held_out]
    return Splits(training, splits["val"], splits["test"], classes, is_legacy=True)


def select_legacy_holdout(labels: NDArray[np.int64], groups: NDArray) -> NDArray[np.bool_]:
    """Return a mask of a tenth of each label's groups, and at least one unless it is the only one."""
    is_held_out = np.zeros(len(labels), bool)
    for label in np.unique(labels):
        members = np.random.default_rng(label).permutation(np.unique(groups[labels == label]))
        count = min(max(1, round(0.1 * len(members))), len(members) - 1)
        is_held_out |= (labels == label) & np.isin(groups, members[:count])
    return is_held_out


def _list_subdirectories(directory: Path) -> list[Path]:
    return sorted(path for path in directory.iterdir() if path.is_dir() and not _is_hidden(path.name))


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _read_split(directory: Path, classes: list[str], size: Sequence[int]) -> LabelledImages:
    label_by_name = {name.lower(): label for label, name in enumerate(classes)}
    label_by_name |= {name: label for label, name in enumerate(classes)}
    images, labels, fingerprints, path_keys = [], [], [], []
    for parent in _list_subdirectories(directory):
        label = label_by_name.get(parent.name, label_by_name.get(parent.name.lower()))
        if label is None:
            raise BitfoldError(f"{parent} is not one of the run's classes. Restore the data, or start a new run.")
        for path in sorted(parent.rglob("*")):
            if path.suffix.lower() in LEGACY_SUFFIXES and not any(map(_is_hidden, path.relative_to(parent).parts)):
                with suppress(InputError):  # version 0.3 skipped an unreadable image, too
                    image = decode_image(path)
                    images.append(resized(image, *size).transpose(2, 0, 1))
                    labels.append(label)
                    fingerprints.append(compute_fingerprint(image, make_sample_key(Path(parent.name, path.name))))
                    path_keys.append(make_path_key(path, parent))
    if not images:
        raise BitfoldError(f"{directory} has no readable images in class directories. Check the path.")
    pixels = np.stack(images)
    distinguished = distinguish_solid_images(pixels, np.array(fingerprints, FINGERPRINT), labels, path_keys)
    return LabelledImages(pixels, np.array(labels), distinguished)
