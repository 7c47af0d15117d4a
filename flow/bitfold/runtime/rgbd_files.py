"""RGB-D frames as files: NAME_crop.png has NAME_depthcrop.png beside it, and NAME.png has NAME_depth.png."""

from __future__ import annotations

from functools import lru_cache
from pathlib import Path

import numpy as np

from . import rgbd
from .errors import InputError
from .pictures import IMAGE_SUFFIXES, decode_image, open_image

STREAMS = {"rgbd": ("colour", "depth"), "rgb": ("colour",), "depth": ("depth",)}  # by the recipe's key `streams`
AUXILIARY_ENDINGS = ("_depth", "_depthcrop", "_mask", "_maskcrop")  # of the stems of files other than colour images


def encode_stream(stream: str, path: Path, size: int, fill_holes: bool) -> np.ndarray:
    """Return the network's input [3, size, size] for the file of the stream "colour" or "depth"."""
    if stream == "colour":
        return rgbd.encode_colour(decode_image(path), size)
    depth = read_depth(path)
    return rgbd.encode_depth(rgbd.fill_holes(depth) if fill_holes else depth, size)


def read_depth(path: Path) -> np.ndarray:
    with open_image(path) as image:
        if len(image.getbands()) == 1 and image.mode not in ("1", "P"):
            return np.asarray(image)
    raise InputError(f"{path} is a colour or binary image, not a depth map. Save depth as one 16-bit channel.")


def find_depth(colour: Path) -> Path:
    """Return the depth map beside a colour image, in any letter case and image format."""
    stem = f"{colour.stem[:-5]}_depthcrop" if colour.stem.lower().endswith("_crop") else f"{colour.stem}_depth"
    if colour.is_file() and (depth := _index_images(colour.parent, colour.parent.stat().st_mtime_ns).get(stem.lower())):
        return depth
    raise InputError(f"The model takes RGB-D frames, so it needs {colour} and the depth map {stem}.png beside it.")


@lru_cache(maxsize=1)
def _index_images(directory: Path, modification_time: int) -> dict[str, Path]:
    """Map lower-case stems to paths. `modification_time` invalidates the cache."""
    return {path.stem.lower(): path for path in sorted(directory.iterdir()) if path.suffix.lower() in IMAGE_SUFFIXES}
