import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from bitfold.runtime.errors import InputError
from bitfold.runtime.pictures import decode_image

RGB = np.random.default_rng(0).integers(256, size=(7, 11, 3), dtype=np.uint8)
GREY = RGB[..., 0]


def widen_samples(samples, white_level):
    return (samples * (white_level / 255)).round().astype(np.uint16)


def encode_png_rgb16(samples):
    height, width, _ = samples.shape
    scanlines = b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples)
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 16, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(scanlines),
        b"IEND",
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def encode_tiff_rgb16(samples, compress=False):
    height, width, _ = samples.shape
    strip = zlib.compress(samples.astype("<u2").tobytes()) if compress else samples.astype("<u2").tobytes()
    tags = {256: width, 257: height, 258: 16, 259: 8 if compress else 1, 262: 2, 273: 122, 277: 3, 278: height}
    entries = [struct.pack("<HHII", tag, 4, 1, value) for tag, value in (tags | {279: len(strip)}).items()]
    return b"II*\0" + struct.pack("<IH", 8, len(entries)) + b"".join(entries) + bytes(4) + strip


def encode_ppm_rgb16(samples):
    return b"P6 %d %d 65535\n" % samples.shape[1::-1] + samples.astype(">u2").tobytes()


@pytest.mark.parametrize(
    ("name", "stored"),
    [
        ("8_bit.png", GREY),
        *((f"16_bit.{suffix}", widen_samples(GREY, 65535)) for suffix in ("png", "tiff", "pgm")),
        *((f"12_in_16_bits.{suffix}", widen_samples(GREY, 4095)) for suffix in ("png", "tiff")),
        *((f"8_in_16_bits.{suffix}", GREY.astype(np.uint16)) for suffix in ("png", "tiff")),
        ("int32.TIF", GREY.astype(np.int32)),
        ("float_to_1.tiff", GREY / np.float32(255)),
        ("float_to_255.tiff", GREY.astype(np.float32)),
    ],
)
def test_grey_samples_of_any_depth_decode_to_their_8_bit_values(tmp_path, name, stored):
    Image.fromarray(stored.astype(np.int32) if name.endswith("pgm") else stored).save(tmp_path / name)
    np.testing.assert_array_equal(decode_image(tmp_path / name), np.dstack([GREY] * 3))


@pytest.mark.parametrize("white_level", [255, 4095, 65535])
@pytest.mark.parametrize(
    "encode", [encode_png_rgb16, encode_tiff_rgb16, lambda samples: encode_tiff_rgb16(samples, True), encode_ppm_rgb16]
)
def test_16_bit_colour_decodes_to_its_8_bit_values(tmp_path, encode, white_level):
    (tmp_path / "image").write_bytes(encode(widen_samples(RGB, white_level)))
    np.testing.assert_array_equal(decode_image(tmp_path / "image"), RGB)


@pytest.mark.parametrize("expected", [GREY // 32, GREY * 0])
def test_dark_image_in_the_full_16_bit_range_stays_dark(tmp_path, expected):
    Image.fromarray(widen_samples(expected, 65535)).save(tmp_path / "night.png")
    np.testing.assert_array_equal(decode_image(tmp_path / "night.png")[..., 0], expected)


@pytest.mark.parametrize(
    "stored",
    [
        widen_samples(GREY, 1023),
        widen_samples(GREY, 9000),
        GREY.astype(np.int32) - 128,
        GREY.astype(np.int32) << 16,
        (GREY > 128).astype(np.int32),
        GREY / np.float32(128) - 1,
        GREY / np.float32(50),
        GREY * np.float32(7),
        np.where(GREY > 128, np.float32("nan"), np.float32(1)),
    ],
)
def test_ambiguous_sample_range_is_refused(tmp_path, stored):
    Image.fromarray(stored).save(tmp_path / "sensor.tiff")
    with pytest.raises(InputError, match=r"sensor\.tiff has \w+ samples from .* Convert it to 8 bits"):
        decode_image(tmp_path / "sensor.tiff")


@pytest.mark.parametrize(
    ("stored", "expected"), [(np.dstack([RGB, GREY]), RGB), (np.dstack([RGB * 0, GREY]), np.dstack([255 - GREY] * 3))]
)
def test_alpha_is_dropped_unless_it_holds_the_whole_image(tmp_path, stored, expected):
    Image.fromarray(stored).save(tmp_path / "alpha.png")
    np.testing.assert_array_equal(decode_image(tmp_path / "alpha.png"), expected)


def test_exif_orientation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # rotate clockwise
    Image.fromarray(np.rot90(RGB)).save(tmp_path / "phone.png", exif=exif)
    np.testing.assert_array_equal(decode_image(tmp_path / "phone.png"), RGB)


def test_oversized_image_is_refused_from_its_header(tmp_path):
    (tmp_path / "huge.ppm").write_bytes(b"P6 9000 9000 255\n")
    with pytest.raises(InputError, match=r"huge\.ppm has more than"):
        decode_image(tmp_path / "huge.ppm")
