"""Loads images from a directory for each class. `directory_layout` describes the layouts."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bitfold.runtime.errors import BitfoldError, InputError
from bitfold.runtime.pictures import decode_image, resized
from bitfold.training.directory_layout import Layout, Listing, SampleFile, find_labels, list_images, resolve_layout
from bitfold.training.fingerprints import FINGERPRINT, NO_FINGERPRINTS, Fingerprints, compute_fingerprint, find_copies
from bitfold.training.images import LabelledImages, Pixels, Splits
from bitfold.training.leakage import read_seen_fingerprints, reconstruct_legacy_splits, select_unseen
from bitfold.training.legacy_splits import load_legacy_directories
from bitfold.training.model import Model
from bitfold.training.solid_images import compute_path_fingerprints, distinguish_solid_images, make_path_key
from bitfold.training.splitting import Split, assign_splits, make_sample_key


def load_class_directories(root: Path, size: Sequence[int], is_legacy: bool = False) -> Splits:
    """Load images resized to `size`, (height, width). A split that has no directory is held out of training."""
    if is_legacy:
        return load_legacy_directories(root, size)
    listing = list_images(root)
    layout = resolve_layout(listing, root, listing.images)
    files, images, fingerprints = _read_files(listing, layout.files, size)
    listing.report_skipped()
    classes = layout.get_training_classes(root, files)
    labels = np.array(find_labels(files, classes))
    is_test = [file.split == Split.TEST for file in files]
    fingerprints = distinguish_solid_images(images, fingerprints, labels, _make_path_keys(files), is_test)
    splits = assign_splits(_make_keys(files), fingerprints, labels, [file.split for file in files], classes)
    return Splits.from_assignment(LabelledImages(images, labels, fingerprints), splits, classes)


def load_test_images(root: Path, model: Model, size: Sequence[int]) -> tuple[LabelledImages, list[str]]:
    """Return the images that `model` has not seen, from the test directory if there is one, and the class names.

    If the model names no classes, they are the sorted directory names, as in torchvision's ImageFolder.
    """
    listing = list_images(root)
    layout = resolve_layout(listing, root, listing.images, model.classes)
    classes = model.classes or _list_class_names(layout)
    has_test_directory = Split.TEST in layout.class_directories
    candidates = [file for file in layout.files if file.split == Split.TEST or not has_test_directory]
    find_labels(candidates, classes)  # refuse an unknown class before the images are decoded

    seen = read_seen_fingerprints(model)
    if seen is None and has_test_directory:
        seen = _fingerprint_files(listing, [file for file in layout.files if file.split != Split.TEST])
    elif seen is None:
        legacy_splits = reconstruct_legacy_splits(
            model,
            root,
            lambda: load_legacy_directories(root, size),
            "Give a directory of images that it has not seen, as --data DIRECTORY with DIRECTORY/CLASS/, or train "
            "it again.",
            is_required=layout.has_splits and Split.TRAINING in layout.class_directories,
        )
        seen = legacy_splits.seen_fingerprints if legacy_splits else NO_FINGERPRINTS

    files, images, fingerprints = _read_files(listing, candidates, size)
    listing.report_skipped()
    if not files:
        raise BitfoldError(f"{root} has no readable images in class directories. Arrange them as {root / 'CLASS'}.")
    path_fingerprints = compute_path_fingerprints(fingerprints, _make_path_keys(files))
    fingerprints = np.where(find_copies(path_fingerprints, seen), path_fingerprints, fingerprints)
    test = LabelledImages(images, np.array(find_labels(files, classes)), fingerprints)
    keys = [f"{file.split}/{key}" for file, key in zip(files, _make_keys(files), strict=True)]
    return test[select_unseen(fingerprints, seen, keys)], classes


def _list_class_names(layout: Layout) -> list[str]:
    return sorted({directory.name for directory in layout.class_directories[min(layout.class_directories)]})


def _make_keys(files: Sequence[SampleFile]) -> list[str]:
    return [make_sample_key(file.relative_path) for file in files]


def _make_path_keys(files: Sequence[SampleFile]) -> list[str]:
    return [make_path_key(file.path, file.class_directory) for file in files]


def _fingerprint_files(listing: Listing, files: Sequence[SampleFile]) -> Fingerprints:
    files, thumbnails, fingerprints = _read_files(listing, files, (8, 8))
    class_names = [file.class_directory.name for file in files]
    return distinguish_solid_images(thumbnails, fingerprints, class_names, _make_path_keys(files))


def _read_files(
    listing: Listing, files: Sequence[SampleFile], size: Sequence[int]
) -> tuple[list[SampleFile], Pixels, Fingerprints]:
    """Return the readable files, their resized images and their fingerprints."""
    readable, images, fingerprints = [], [], []
    for file in files:
        try:
            image = decode_image(file.path)
        except InputError as error:
            listing.skip_unreadable(file.path, error)
            continue
        readable.append(file)
        images.append(resized(image, *size).transpose(2, 0, 1))
        name = make_sample_key(Path(file.class_directory.name, file.path.name))
        fingerprints.append(compute_fingerprint(image, name))
    return readable, np.array(images, np.uint8), np.array(fingerprints, FINGERPRINT)
