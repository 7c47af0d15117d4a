"""Image files as uint8 RGB arrays [H, W, 3]. Pillow is imported on use, because the driver needs only NumPy."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from .errors import InputError

# In lower case: compare with `path.suffix.lower()`.
HEIF_SUFFIXES = {".heic", ".heif", ".hif"}
IMAGE_SUFFIXES = {
    *HEIF_SUFFIXES,
    *(".jfif", ".jif", ".jpe", ".jpeg", ".jpg", ".mpo", ".pjp", ".pjpeg"),
    *(".pbm", ".pgm", ".pnm", ".ppm"),
    *(".apng", ".avif", ".bmp", ".dib", ".gif", ".j2k", ".jp2", ".png", ".qoi", ".tga", ".tif", ".tiff", ".webp"),
}
MAX_PIXELS = 80_000_000

# A file with more than 8 bits per sample rarely declares which value is white, so its largest sample has to show it.
# Each row is a white level, and the interval of largest samples that implies it. Any other maximum is ambiguous.
_INTEGER_WHITE_LEVELS = [(255, 16, 255), (4095, 2048, 4095), (65535, 16384, 65535)]
_FLOAT_WHITE_LEVELS = [(1, 1 / 64, 1.25), (255, 16, 320)]
_FLOAT_UNDERSHOOT = 0.25  # of the white level: resampling filters ring on both sides of the range
_TIFF_BITS_PER_SAMPLE, _TIFF_PLANAR_CONFIGURATION = 258, 284
_RGB16_RAW_MODE = re.compile(r"(RGB[AX]?;16)([BLN])")


def decode_image(path: Path) -> np.ndarray:
    """Return the pixels, rotated by the EXIF orientation. Grey is replicated, and deep samples are scaled to 8 bits."""
    from PIL import Image, ImageOps

    with open_image(path) as stored:
        tags, tiles = getattr(stored, "tag_v2", {}), list(stored.tile)  # loading clears `tile`
        sample_bits = max(tags.get(_TIFF_BITS_PER_SAMPLE, [8]))
        if sample_bits > 8 and len(stored.getbands()) > 1 and tags.get(_TIFF_PLANAR_CONFIGURATION) == 2:
            raise InputError(f"The image {path} has 16-bit colour planes, which Pillow misreads. Save it as PNG.")
        image = ImageOps.exif_transpose(stored)
        if image.mode == "F" or image.mode.startswith("I"):  # `convert` would clip these to 0..255
            image = Image.fromarray(_scale_to_8_bits(np.asarray(image), path, 4095 if sample_bits == 12 else None))
        pixels = np.array(image.convert("RGB"))
        if tiles and _is_16_bit_colour(tiles[0]) and pixels.max() < _INTEGER_WHITE_LEVELS[-1][1] >> 8:
            pixels = _scale_to_8_bits(_decode_16_bit_colour(path), path)
        if not pixels.any() and ("A" in image.getbands() or "transparency" in image.info):
            # Black artwork on a transparent background exists only in the alpha channel: composite it on white.
            pixels = 255 - np.asarray(image.convert("RGBA"))[..., [3, 3, 3]]
        return pixels


@contextmanager
def open_image(path: Path) -> Iterator[Any]:
    """Yield the Pillow image with only its header read. A decoding error in the block becomes an `InputError`."""
    from PIL import Image, UnidentifiedImageError

    supports_heif = _register_heif_plugin()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about damaged tags, transparent palettes, and sizes refused below
            with Image.open(path) as stored:
                if stored.width * stored.height > MAX_PIXELS:
                    raise Image.DecompressionBombError
                yield stored
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise InputError(f"The image {path} has more than {MAX_PIXELS:,} pixels. Scale it down.") from None
    except UnidentifiedImageError:
        if Path(path).suffix.lower() in HEIF_SUFFIXES and not supports_heif:
            raise InputError(f"Reading the image {path} needs pillow-heif. Run: pip install pillow-heif") from None
        raise InputError(f"Cannot read {path} as an image. Save it as PNG or JPEG, with 8 bits per sample.") from None
    # Pillow's plugins report a corrupt file with any of these.
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, IndexError) as error:
        reason = str(getattr(error, "strerror", None) or error).strip()
        raise InputError(f"Cannot read the image {path}: {reason}. Check the path, or copy it again.") from None


def resized(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resample bilinearly, with antialiasing when the size decreases."""
    from PIL import Image

    bilinear = Image.BILINEAR  # type: ignore[attr-defined]  # Pillow 9.0 has no `Image.Resampling`
    return np.asarray(Image.fromarray(image).resize((width, height), bilinear, reducing_gap=3))


def resize_without_antialiasing(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resample uint8 [C, H, W] bilinearly, like OpenCV's default, which prepared the sign classifiers' data."""
    values = image
    for axis, size in ((1, height), (2, width)):
        length = image.shape[axis]
        positions = ((np.arange(size) + 0.5) * (length / size) - 0.5).clip(0, length - 1)
        before = positions.astype(np.intp)
        weights = (positions - before).reshape(size, *[1] * (2 - axis))
        after = np.minimum(before + 1, length - 1)
        values = values.take(before, axis) * (1 - weights) + values.take(after, axis) * weights
    return (values + 0.5).astype(np.uint8)


def convert_to_grey(image: np.ndarray) -> np.ndarray:
    """Return the ITU-R 601 luma [H, W], as torchvision's Grayscale does. A grey image keeps its values."""
    from PIL import Image

    return np.asarray(Image.fromarray(image).convert("L"))


@cache
def _register_heif_plugin() -> bool:
    """Return whether the plugin is installed. PYNQ's images lack it, and the other formats must work there."""
    with suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()
        return True
    return False


def _scale_to_8_bits(samples: np.ndarray, path: Path, white_level: int | None = None) -> np.ndarray:
    white_level = white_level or _infer_white_level(samples, path)
    return (samples.astype(np.float32) * np.float32(255 / white_level)).round().clip(0, 255).astype(np.uint8)


def _infer_white_level(samples: np.ndarray, path: Path) -> int:
    low, high, is_float = samples.min().item(), samples.max().item(), samples.dtype.kind == "f"
    for white_level, least, greatest in _FLOAT_WHITE_LEVELS if is_float else _INTEGER_WHITE_LEVELS:
        if least <= high <= greatest and low >= -_FLOAT_UNDERSHOOT * white_level * is_float:
            return white_level
    # 8-bit data that was widened to the full 16-bit range is unambiguous however dark it is, as is a black image.
    if 0 <= low <= high <= 65535 and not ((samples % 257).any() and (samples % 256).any()):
        return 65535
    raise InputError(
        f"The image {path} has {'float' if is_float else 'integer'} samples from {low:g} to {high:g}, and does not "
        "declare which value is white. Convert it to 8 bits per sample, with values from 0 to 255."
    )


def _is_16_bit_colour(tile: tuple[Any, ...]) -> bool:
    decoder, _, _, arguments = tile
    return bool(re.search(r"(RGB[AX]?|LA);16[BLN]", str(arguments))) or (decoder == "ppm" and arguments[-1] == 65535)


def _decode_16_bit_colour(path: Path) -> np.ndarray:
    """Return uint16 samples. Pillow keeps each sample's high byte only, so decode once in each byte order."""
    from PIL import Image, ImageOps

    byte_planes = []
    for byte_orders in ({"B": "B", "L": "L", "N": "L"}, {"B": "L", "L": "B", "N": "B"}):  # native is little-endian
        with Image.open(path) as stored:
            stored.tile = [_set_byte_order(tile, byte_orders, path) for tile in stored.tile]
            byte_planes.append(np.asarray(ImageOps.exif_transpose(stored).convert("RGB"), np.uint16))
    return byte_planes[0] << 8 | byte_planes[1]


def _set_byte_order(tile: Any, byte_orders: dict[str, str], path: Path) -> Any:
    decoder, extents, offset, arguments = tile
    if decoder == "ppm":
        decoder, arguments = "raw", "RGB;16B"
    raw_mode, *others = [arguments] if isinstance(arguments, str) else arguments
    if not (match := _RGB16_RAW_MODE.fullmatch(raw_mode)):
        raise InputError(f"The image {path} uses little of its 16-bit range. Convert it to 8 bits per sample.")
    fields = decoder, extents, offset, (match[1] + byte_orders[match[2]], *others)
    return getattr(tile, "_make", tuple)(fields)  # a plain tuple before Pillow 11
