"""RGB-D frames in the layout of the Washington RGB-D Object Dataset.

CLASS/INSTANCE/NAME_crop.png has NAME_depthcrop.png beside it, and an uncropped NAME.png has NAME_depth.png. A NAME ends
in the frame's number, and what precedes that names the recording.
"""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from glob import iglob
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

import numpy as np

from bitfold.common.progress import create_progress
from bitfold.runtime.errors import BitfoldError
from bitfold.runtime.pictures import decode_image
from bitfold.runtime.rgbd_files import encode_stream, read_depth
from bitfold.training.directory_layout import find_labels, list_images, parse_split_name, resolve_layout
from bitfold.training.fingerprints import FINGERPRINT, Fingerprints, compute_fingerprint
from bitfold.training.images import Pixels
from bitfold.training.legacy_splits import LEGACY_SUFFIXES
from bitfold.training.splitting import Split, make_sample_key

_NAME = re.compile(r"(?P<name>(?P<recording>.*?)(?P<number>\d*))(?P<kind>_crop|_depthcrop|_depth|_maskcrop|_mask|)")
_COLOUR_KIND_BY_DEPTH_KIND = {"_depthcrop": "_crop", "_depth": ""}
_LAYOUT_HELP = "Arrange the frames as CLASS/INSTANCE/NAME_crop.png and NAME_depthcrop.png."


@dataclass(frozen=True, order=True)
class Frame:
    category: str
    instance: str
    recording: str
    number: int
    colour: Path
    depth: Path
    given_split: Split = Split.TRAINING

    @property
    def key(self) -> str:
        """The same for the cropped and the uncropped form of a frame."""
        return make_sample_key(Path(self.category, self.instance, self.colour.name))


class _Pair(NamedTuple):
    colour: Path
    recording: str
    number: int


def find_frames(root: Path, model_classes: Collection[str] = ()) -> list[Frame]:
    """Return the sorted frames. Without `model_classes` they are for training, and every class must have some."""
    listing = list_images(root)
    pairs = _pair_files(root, listing.images)
    paired = {path for depth, pair in pairs.items() for path in (depth, pair.colour)}
    for path in (path for path in listing.images if path not in paired):
        is_mask = path.stem.lower().endswith(("_mask", "_maskcrop"))
        listing.skipped["mask(s)" if is_mask else "duplicate or unpaired colour or depth file(s)"].append(path)

    top = root  # an archive may have been unpacked into `root` with its own top directory
    while len(children := listing.subdirectories[top]) == 1:
        if parse_split_name(children[0].name) is not None or children[0].name in model_classes:
            break
        top = children[0]
    layout = resolve_layout(listing, top, list(pairs), model_classes)
    listing.report_skipped()
    if not layout.files:
        raise BitfoldError(f"{top} has no frames in the directories of 2 or more classes. {_LAYOUT_HELP}")
    classes = list(model_classes) or layout.get_training_classes(top, layout.files)
    frames = []
    for file, label in zip(layout.files, find_labels(layout.files, classes), strict=True):
        colour, recording, number = pairs[file.path]
        instance = "/".join(file.relative_path.parts[1:-1])
        frames.append(Frame(classes[label], instance, recording, number, colour, file.path, file.split))
    return sorted(frames)


def find_legacy_frames(root: Path) -> list[Frame]:
    """Return the frames as version 0.3 found them: the first level at which the paths differ holds the classes."""
    paths = (root / name for name in iglob("**/*.*", root_dir=root, recursive=True))  # noqa: PTH207 - follows links
    pairs = _pair_files(root, (path for path in paths if path.suffix.lower() in LEGACY_SUFFIXES))
    top, frames = Path(os.path.commonpath([depth.parent for depth in pairs])), []
    for depth, (colour, recording, number) in pairs.items():
        if depth.parent == top:
            raise BitfoldError(f"{depth} is not in the directory of one of 2 or more classes. {_LAYOUT_HELP}")
        category, *instance = depth.parent.relative_to(top).parts
        frames.append(Frame(category, "/".join(instance), recording, number, colour, depth))
    return sorted(frames)


def fingerprint_frames(frames: Sequence[Frame]) -> Fingerprints:
    def fingerprint_frame(frame: Frame) -> np.void:
        name = make_sample_key(Path(frame.category, frame.colour.name))
        return compute_fingerprint(decode_image(frame.colour), name, read_depth(frame.depth))

    return np.array(list(_map_in_threads(fingerprint_frame, frames, "Identifying the frames")), FINGERPRINT)


def load_frames(
    frames: Sequence[Frame], size: int, streams: Sequence[str], fill_holes: bool, scratch_directory: Path
) -> Pixels:
    """Return each frame's preprocessed streams, stacked. They are memory-mapped, since the full set takes 20 GB."""

    def encode_frame(frame: Frame) -> bytes:
        return b"".join(encode_stream(stream, getattr(frame, stream), size, fill_holes).tobytes() for stream in streams)

    try:
        scratch_directory.mkdir(parents=True, exist_ok=True)
        with TemporaryFile(dir=scratch_directory) as file:
            file.writelines(_map_in_threads(encode_frame, frames, "Reading the frames"))
            file.flush()
            return np.asarray(np.memmap(file, np.uint8, "r+", shape=(len(frames), 3 * len(streams), size, size)))
    except OSError as error:
        raise BitfoldError(
            f"Cannot write the preprocessed frames to {scratch_directory}: {error.strerror}. They need "
            f"{len(frames) * 3 * len(streams) * size**2:,} bytes. Check the path and the free disk space."
        ) from None


def _pair_files(root: Path, paths: Iterable[Path]) -> dict[Path, _Pair]:
    """Map each depth file to its colour file. Of files that differ only in type, the last is used."""
    files = {}
    for path in paths:
        if match := _NAME.fullmatch(path.stem.lower()):
            files[path.parent, match["name"], match["kind"]] = path, match
    pairs = {
        depth: _Pair(colour[0], match["recording"], int(match["number"] or 0))
        for (directory, name, kind), (depth, match) in files.items()
        if kind in _COLOUR_KIND_BY_DEPTH_KIND
        and (colour := files.get((directory, name, _COLOUR_KIND_BY_DEPTH_KIND[kind])))
    }
    if not pairs:
        raise BitfoldError(f"{root} holds no colour image with its depth map. {_LAYOUT_HELP}")
    return pairs


def _map_in_threads[Result](
    function: Callable[[Frame], Result], frames: Sequence[Frame], description: str
) -> Iterator[Result]:
    with ThreadPoolExecutor(os.process_cpu_count()) as pool, create_progress() as progress:
        try:
            yield from progress.track(pool.map(function, frames, buffersize=256), len(frames), description=description)
        finally:
            pool.shutdown(cancel_futures=True)
