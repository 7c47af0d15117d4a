"""Matches the file names of an annotation table to the input images.

A table often outlives its images' paths: they are moved, copied from Windows, or converted to JPEG. So only the stem
must be equal, regardless of letter case. The directories and then the suffix select among images with the same stem,
and a name or an image that still has two matches is refused.
"""

import filecmp
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from math import inf
from pathlib import Path, PureWindowsPath
from typing import Self
from unicodedata import normalize

from bitfold.runtime.errors import BitfoldError
from bitfold.runtime.pictures import IMAGE_SUFFIXES


@dataclass(frozen=True)
class _Directory:
    components: tuple[str, ...]  # case-folded, innermost first
    resolved_path: Path

    def count_common_components(self, other: Self) -> float:
        """Count from the innermost component. The same directory on disk outranks every count."""
        if self.resolved_path == other.resolved_path:
            return inf
        return len(list(takewhile(bool, map(str.__eq__, self.components, other.components, strict=False))))


@dataclass(frozen=True)
class _ParsedPath:
    directory: _Directory
    name: str
    stem: str  # case-folded, as is the suffix
    suffix: str


def match_names_to_files(names: Sequence[str], files: Sequence[Path], table: Path) -> dict[str, Path | None]:
    """Return the image for each name, or None if it is not among `files`. Relative names start at `table`."""
    rows = {name: _parse_path(Path(PureWindowsPath(name).as_posix()), table.parent) for name in names}
    images = {file: _parse_path(file.absolute(), Path()) for file in files}
    row_directories, image_directories = ({path.directory for path in x.values()} for x in (rows, images))

    @cache
    def is_compatible(row: _Directory, image: _Directory) -> bool:
        """A row for night/ may match an image in day/ only if neither directory has a better counterpart."""
        common_count = row.count_common_components(image)
        return common_count >= len(row.components) or (
            all(row.count_common_components(other) <= common_count for other in image_directories)
            and all(other.count_common_components(image) <= common_count for other in row_directories)
        )

    files_by_stem = defaultdict(list)
    for file, image in images.items():
        files_by_stem[image.stem].append(file)

    # Each name selects its best image...
    names_by_file = defaultdict(list)
    for name, row in rows.items():
        candidates = [file for file in files_by_stem[row.stem] if is_compatible(row.directory, images[file].directory)]
        ranks = {file: _rank_match(row, images[file]) for file in candidates}
        best_files = [file for file in candidates if ranks[file] == max(ranks.values())]
        if len(best_files) > 1:
            raise BitfoldError(
                f"{table}: the name '{name}' matches both {best_files[0]} and {best_files[1]}. "
                "Write each image's path in the table, with its directory and suffix."
            )
        for file in best_files:
            names_by_file[file].append(name)

    # ...and each image keeps the names that are spellings of its own path.
    matches: dict[str, Path | None] = dict.fromkeys(names)
    for file, candidate_names in names_by_file.items():
        own_names = _select_own_names({name: rows[name] for name in candidate_names}, file, images[file], table)
        matches |= dict.fromkeys(own_names, file)
    return matches


def _select_own_names(rows: dict[str, _ParsedPath], file: Path, image: _ParsedPath, table: Path) -> list[str]:
    best_name = max(rows, key=lambda name: _rank_match(rows[name], image))
    best, own_names = rows[best_name], []
    for name, row in rows.items():
        is_same_directory = row.directory.resolved_path == best.directory.resolved_path
        names_existing_file = (row.directory.resolved_path / row.name).is_file()
        common_count = row.directory.count_common_components(image.directory)
        if is_same_directory and row.suffix in (best.suffix, ""):
            # The row may contradict the image's directory while naming a file that exists: a copy, or another image.
            if names_existing_file and common_count < len(row.directory.components):
                _check_same_image(row.directory.resolved_path / row.name, file, name, table)
            own_names.append(name)
        elif is_same_directory and best.suffix == image.suffix:
            continue  # a.jpg, when the table also lists a.png and that is the image
        elif is_same_directory or not names_existing_file:
            raise BitfoldError(
                f"{table}: both '{best_name}' and '{name}' match the image {file}. "
                "Write each image's path in the table, in one spelling, with its directory and suffix."
            )
    return own_names


def _check_same_image(named_file: Path, file: Path, name: str, table: Path) -> None:
    if not (file.is_file() and filecmp.cmp(named_file, file, shallow=False)):
        raise BitfoldError(
            f"{table}: '{name}' has the stem of the image {file}, but names another file that exists. "
            "Give the images that the table names, or write the given images' paths in the table."
        )


def _rank_match(row: _ParsedPath, image: _ParsedPath) -> tuple[float, bool, bool, bool]:
    common_count = row.directory.count_common_components(image.directory)
    return common_count, row.suffix == image.suffix, row.name == image.name, bool(row.suffix)


def _parse_path(path: Path, base_directory: Path) -> _ParsedPath:
    folded = Path(normalize("NFC", str(path)).casefold())  # macOS stores accents decomposed
    suffix = folded.suffix if folded.suffix in IMAGE_SUFFIXES else ""
    components = tuple(part for part in reversed(folded.parent.parts) if part not in ("/", ".."))
    directory = _Directory(components, (base_directory / path.parent).resolve())
    return _ParsedPath(directory, path.name, folded.name.removesuffix(suffix), suffix)
