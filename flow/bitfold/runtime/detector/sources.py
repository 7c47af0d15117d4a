"""Expands the paths of a command line into the images and videos to process."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from ..errors import InputError
from ..pictures import IMAGE_SUFFIXES
from .video import VIDEO_SUFFIXES

DRAWING_INFIX = ".boxes"


@dataclass(frozen=True)
class Sources:
    """`skipped` lists the other entries of the given directories, by the reason for skipping them."""

    files: list[Path]
    skipped: dict[str, list[Path]]

    def describe_skipped(self) -> Iterator[str]:
        for reason, paths in self.skipped.items():
            yield f"Skipped {len(paths):,} ({reason}): {paths[0]}{', ...' if paths[1:] else ''}"


def find_sources(paths: Sequence[Path], annotation_table: Path | None = None) -> Sources:
    """Take each named file, and the images and videos directly in each named directory."""
    files: list[Path] = []
    skip_reasons: dict[Path, str] = {}
    for path in paths:
        if not path.exists():
            raise InputError(f"There is no image, video or directory at {path}. Check the path.")
        reasons = {entry: _get_skip_reason(entry) for entry in sorted(path.iterdir())} if path.is_dir() else {path: ""}
        if all(reasons.values()):
            raise InputError(f"There is no image or video directly in {path}. Give the directory that contains them.")
        files += [entry for entry, reason in reasons.items() if not reason]
        skip_reasons.update((entry, reason) for entry, reason in reasons.items() if reason)

    # One entry per file, however its path is spelled. An entry that is also named explicitly is not skipped.
    unique_files = {_normalize_path(file): file for file in files}
    used = {*unique_files, *map(_normalize_path, filter(None, [*paths, annotation_table]))}
    skipped = defaultdict(list)
    for entry, reason in skip_reasons.items():
        if _normalize_path(entry) not in used:
            skipped[reason].append(entry)
    return Sources(list(unique_files.values()), dict(skipped))


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def assign_drawing_names(files: Iterable[Path]) -> dict[Path, str]:
    """Give each file a drawing name that no other drawing and no input has, even on a case-insensitive file system."""
    files = list(files)
    used_names = {name.lower() for file in files for name in (file.name, Path(os.path.realpath(file)).name)}
    names = {}
    for file in files:
        stems = (file.stem + (f"-{number}" if number > 1 else "") for number in count(1))
        candidates = (stem + DRAWING_INFIX + (".mp4" if is_video(file) else ".jpg") for stem in stems)
        names[file] = next(name for name in candidates if name.lower() not in used_names)
        used_names.add(names[file].lower())
    return names


def _normalize_path(path: Path) -> Path:
    """Resolve the directory only: two links to one file are two inputs, with names of their own."""
    return path.parent.resolve() / path.name


def _get_skip_reason(path: Path) -> str:
    """Return "" for an entry to process. That includes a dangling link, which is then reported as unreadable."""
    if path.name.startswith("."):
        return "hidden"
    if path.is_dir():
        return "subdirectory"
    if path.suffix.lower() not in IMAGE_SUFFIXES | VIDEO_SUFFIXES or (path.exists() and not path.is_file()):
        return "not an image or video"
    return "earlier drawing" if path.stem.endswith(DRAWING_INFIX) else ""
