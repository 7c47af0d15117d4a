"""BelgiumTS's classification set, as far as the sign thesis's table A.1 has its signs."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bitfold.networks import SIGN_WINDOW
from bitfold.runtime.errors import BitfoldError
from bitfold.runtime.pictures import IMAGE_SUFFIXES
from bitfold.training.images import LabelledImages, read_image, resize_image

# The numbers of the set's directories, as in its reducedSetTS.txt, with their codes in the Belgian highway code.
DIRECTORIES_BY_CLASS = {
    "warning": [0, 2, 3, 4, 5, 6, 7, 8, 10, 11, 13, 14, 15, 16, 17],  # A13 A15 A1a-d A23 A25 A31 A33 A51 A7a-c B15
    "prohibitory": [22, 25, 28, 29, 30, 31],  # C1 C23 C3 C31 C35
    "mandatory": [34, 36, 37],  # D1a D3b D5
    "informational": [56, 57],  # F49 F50
    "speed limit": [32],  # C43
    "give way": [19],  # B1
    "stop": [21],  # B5
    "priority road": [60, 61],  # B11 B9
}
CLASS_BY_DIRECTORY = {number: name for name, numbers in DIRECTORIES_BY_CLASS.items() for number in numbers}


def load_training_images(root: Path) -> tuple[LabelledImages, NDArray[np.str_]]:
    """Return the images at 32x32 with their directory numbers, and the pole of each. A pole has several images."""
    directory = root / "Training" if (root / "Training").is_dir() else root
    files = [
        (number, path) for number in sorted(CLASS_BY_DIRECTORY) for path in sorted(directory.glob(f"{number:05}/*_*"))
    ]
    number_by_path = {
        path: number for number, path in files if path.suffix.lower() in IMAGE_SUFFIXES and path.name[0] != "."
    }
    if not set(number_by_path.values()) & set(
        DIRECTORIES_BY_CLASS["informational"]
    ):  # GTSRB has the same layout, up to 00042
        raise BitfoldError(
            f"There are no images in {directory / '00056'}. Give the directory of BelgiumTSC_Training.zip's files."
        )
    images = np.stack([resize_image(read_image(path), SIGN_WINDOW) for path in number_by_path])
    poles = np.array([path.name.split("_")[0] for path in number_by_path])
    return LabelledImages(images, np.array([*number_by_path.values()])), poles
