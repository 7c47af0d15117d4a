"""Keeps the samples that a model was trained or validated on out of its test data.

A model records their fingerprints in its metadata. A model of version 0.3 has no such record, but its splits can be
reconstructed while the data still has the checksum that its run's checkpoint holds.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Protocol
from zipfile import BadZipFile, ZipFile

import numpy as np
from numpy.typing import ArrayLike

from bitfold.runtime.errors import BitfoldError
from bitfold.training.fingerprints import FINGERPRINTS_KEY, Fingerprints, decode_fingerprints, find_copies
from bitfold.training.images import LabelledImages
from bitfold.training.model import Model
from bitfold.training.outputs import CHECKPOINT_FILE, METRICS_FILE
from bitfold.training.splitting import Mask

MAX_CHECKPOINT_INDEX_BYTES = 2**26


class ChecksummedData(Protocol):
    @property
    def checksum(self) -> str: ...


def read_seen_fingerprints(model: Model) -> Fingerprints | None:
    """Return the model's record of its training and validation samples, if it has one."""
    if FINGERPRINTS_KEY not in model.metadata:
        return None
    return decode_fingerprints(model.parse_metadata(FINGERPRINTS_KEY, str), model.path)


def select_unseen(fingerprints: Fingerprints, seen: Fingerprints, keys: ArrayLike | None = None) -> Mask:
    """Return a mask of the samples that are not in `seen`, and that share no key with a sample that is."""
    is_seen = find_copies(fingerprints, seen)
    if keys is not None:
        is_seen = np.isin(keys, np.asarray(keys)[is_seen])
    if is_seen.all():
        raise BitfoldError(
            f"All {len(is_seen):,} candidate test samples were used to train or validate the model. "
            "Give data that it has not seen."
        )
    if is_seen.any():
        print(f"Skipped {is_seen.sum():,} samples that were used to train or validate the model.")
    return ~is_seen


def exclude_seen_images(test: LabelledImages, model: Model) -> LabelledImages:
    """Return the images of a benchmark's test set that the model's record, if it has one, does not list."""
    seen = read_seen_fingerprints(model)
    return test if seen is None else test[select_unseen(test.fingerprints, seen)]


def reconstruct_legacy_splits[Data: ChecksummedData](
    model: Model, root: Path, load_legacy: Callable[[], Data], remedy: str, *, is_required: bool
) -> Data | None:
    """Return the splits of a model that has no record of its samples, if `root` is its unchanged training data.

    Otherwise return None, unless `is_required`, or `root` is known to be its training directory: then raise
    `BitfoldError` with `remedy`.
    """
    run_directory = model.path.absolute().parent
    has_run = bool(model.recipe_settings) and (run_directory / CHECKPOINT_FILE).is_file()
    if has_run:
        with suppress(BitfoldError):  # data that version 0.3 could not load is not its training data
            if _has_data_checksum(run_directory / CHECKPOINT_FILE, (data := load_legacy()).checksum):
                return data
    if is_required or (model.path.is_file() and model.recipe_settings and _is_run_data(run_directory, root)):
        cause = "the files differ from those in" if has_run else "there is no run directory around it with a"
        raise BitfoldError(
            f"Cannot tell which samples in {root} were used to train {model.path}: it has no record of them (it is "
            f"from bitfold 0.3 or another tool), and {cause} {CHECKPOINT_FILE}. {remedy}"
        )
    print(f"{model.path} has no record of its training samples, so {root} is assumed to contain none of them.")
    return None


def _has_data_checksum(checkpoint: Path, checksum: str) -> bool:
    """Search the checkpoint's pickle as bytes, which needs no PyTorch and cannot run code."""
    with suppress(OSError, BadZipFile, StopIteration), ZipFile(checkpoint) as archive:
        with archive.open(next(name for name in archive.namelist() if name.endswith("data.pkl"))) as file:
            return checksum.encode() in file.read(MAX_CHECKPOINT_INDEX_BYTES)
    return False


def _is_run_data(run_directory: Path, root: Path) -> bool:
    """Return whether `root` is the data directory, or its train directory, that the run's metrics name.

    That path is relative to the run's working directory, which is not recorded, so the likely ones are tried.
    """
    with suppress(OSError, ValueError, LookupError, TypeError):
        recorded = Path(json.loads((run_directory / METRICS_FILE).read_bytes())["recipe"]["data"])
        bases = run_directory.parents if recorded.parts else run_directory.parents[1:2]  # `--data .` and runs/NAME
        candidates = [(base / recorded).resolve() for base in bases]
        if recorded.parts:
            candidates.append(recorded.resolve())
        return any(root.resolve() in (path, path / "train") for path in candidates)
    return False
