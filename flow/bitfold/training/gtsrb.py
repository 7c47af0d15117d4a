"""The German Traffic Sign Recognition Benchmark, in its official layout or Kaggle's, at any image size."""

import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bitfold.networks import SIGN_WINDOW
from bitfold.runtime.errors import BitfoldError
from bitfold.training.images import LabelledImages, read_image, resize_image
from bitfold.training.tables import Row, read_table

SIGN_NAMES = [
    *(f"speed limit {speed}" for speed in (20, 30, 50, 60, 70, 80)),
    *("end of speed limit 80", "speed limit 100", "speed limit 120", "no overtaking", "no overtaking by lorries"),
    *("priority at next junction", "priority road", "give way", "stop", "no vehicles", "no lorries", "no entry"),
    *("danger", "bend left", "bend right", "double bend", "uneven road", "slippery road", "road narrows"),
    *("road works", "traffic lights", "pedestrians", "children", "cyclists", "snow or ice", "wild animals"),
    *("end of all restrictions", "turn right", "turn left", "ahead only", "ahead or right", "ahead or left"),
    *("keep right", "keep left", "roundabout", "end of no overtaking", "end of no overtaking by lorries"),
]
SIGN_IDS = range(len(SIGN_NAMES))
_OUTLINE_COLUMNS = ("Width", "Height", "Roi.X1", "Roi.Y1", "Roi.X2", "Roi.Y2")
_Listing = list[tuple[Row, Path]]  # each row of a table, with the image that it names


def load_training_images(root: Path) -> tuple[LabelledImages, NDArray[np.int64]]:
    """Return the images at 32x32 with their sign ids, and the track of each. Track numbers restart for each sign id."""
    listing = _read_training_listing(root)
    return _load_images(listing), np.array([_parse_track(row, path) for row, path in listing])


def load_training_outlines(root: Path) -> NDArray[np.float64]:
    """Return the left, top, right and bottom of the sign in each training image, as fractions of its sides."""
    outlines = []
    for row, _ in _read_training_listing(root, _OUTLINE_COLUMNS):
        width, height, *edges = (row.parse_integer(column, range(2**16)) for column in _OUTLINE_COLUMNS)
        outlines.append(np.add(edges, (0, 0, 1, 1)) / (width, height, width, height))  # the last pixel is inside
    return np.array(outlines)


def load_test_images(root: Path) -> LabelledImages:
    """Return the images as uint8 [N, 3, 32, 32] with their sign ids, 0 to 42, in the order of their table."""
    if (root / "Test.csv").is_file():
        return _load_images(_read_listing(root / "Test.csv", "Path", root))
    directory = _find_images_directory(root, "Final_Test", "GTSRB_Final_Test_Images.zip")
    # The labels come in an archive of their own, which people unpack at any level of the tree.
    candidates = [parent / "GT-final_test.csv" for parent in (root, *directory.parents[:2], directory)]
    table = next((path for path in candidates if path.is_file()), None)
    if table is None:
        raise BitfoldError(f"{candidates[0]} is missing. Unpack GTSRB_Final_Test_GT.zip into {root}.")
    return _load_images(_read_listing(table, "Filename", directory))


def _read_training_listing(root: Path, columns: tuple[str, ...] = ()) -> _Listing:
    if (root / "Train.csv").is_file():
        return _read_listing(root / "Train.csv", "Path", root, columns)
    directory = _find_images_directory(root, "Final_Training", "GTSRB_Final_Training_Images.zip")
    tables = [signs / f"GT-{signs.name}.csv" for signs in sorted(directory.glob("[0-9]*/"))]
    if not tables:
        raise BitfoldError(f"{directory} has no directory for each sign, like 00000. Unpack the data set again.")
    return [entry for table in tables for entry in _read_listing(table, "Filename", table.parent, columns)]


def _find_images_directory(root: Path, part: str, archive: str) -> Path:
    candidates = [root / "GTSRB" / part / "Images", root / part / "Images"]
    for directory in candidates:
        if directory.is_dir():
            return directory
    raise BitfoldError(f"{candidates[0]} is missing. Give the directory into which {archive} was unpacked.")


def _read_listing(table: Path, column: str, directory: Path, extra_columns: tuple[str, ...] = ()) -> _Listing:
    rows: dict[Path, Row] = {}
    for row in read_table(table, dict.fromkeys((column, "ClassId", *extra_columns), ()), needs_header=True):
        first = rows.setdefault(directory / row.get_text(column), row)
        if first is not row:
            raise row.make_error(f"{row.get_text(column)} is already listed on line {first.line}")
    return [(row, path) for path, row in rows.items()]


def _parse_track(row: Row, path: Path) -> int:
    match = re.fullmatch(r"(?:\d+_)?(\d+)_\d+", path.stem)  # Kaggle's names start with the sign id
    if match is None:
        raise row.make_error(f"'{path.name}' is not named TRACK_FRAME, like 00002_00017.ppm")
    return int(match[1])


def _load_images(listing: _Listing) -> LabelledImages:
    sign_ids = np.array([row.parse_integer("ClassId", SIGN_IDS) for row, _ in listing])
    for row, path in listing:
        if not path.is_file():
            raise row.make_error(f"there is no image {path}")
    return LabelledImages(np.stack([resize_image(read_image(path), SIGN_WINDOW) for _, path in listing]), sign_ids)
