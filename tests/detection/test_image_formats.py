"""Formats whose decoders a board's Pillow lacks. tests/runtime/test_pictures.py has the others."""

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from bitfold.runtime.errors import InputError
from bitfold.runtime.pictures import IMAGE_SUFFIXES, decode_image

GRADIENT = np.dstack([*np.mgrid[0:192:4, 0:256:4], np.full((48, 64), 99)]).astype(np.uint8)


@pytest.mark.parametrize("name", ["a.jfif", "a.JPE", "a.HEIC", "a.heif", "a.avif", "a.Jp2", "a.tga", "a.qoi"])
def test_format_is_listed_and_decoded_and_refused_when_truncated(tmp_path, name):
    path = tmp_path / name
    if "hei" in name.lower():
        pillow_heif.from_pillow(Image.fromarray(GRADIENT)).save(path, quality=90)
    else:
        Image.fromarray(GRADIENT).save(path)
    assert path.suffix.lower() in IMAGE_SUFFIXES
    assert np.abs(decode_image(path).astype(int) - GRADIENT).mean() < 3

    path.write_bytes(path.read_bytes()[: path.stat().st_size * 9 // 10])
    with pytest.raises(InputError, match=name):
        decode_image(path)
