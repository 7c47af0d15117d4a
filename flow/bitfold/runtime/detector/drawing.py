"""Boxes, with their classes and scores, drawn on an image."""

from __future__ import annotations

import colorsys
from collections.abc import Sequence
from io import BytesIO
from pathlib import Path

import numpy as np

from ..boxes import Boxes
from ..errors import InputError

GOLDEN_RATIO = 0.618  # as the hue step, it keeps any number of classes distinct
TAG_HEIGHT = 12
MAX_JPEG_SIDE = 65_500  # libjpeg's limit


def draw_boxes(
    pixels: np.ndarray, boxes: Boxes, classes: Sequence[str], names: Sequence[str | None] = ()
) -> np.ndarray:
    """Return an annotated copy. Outlines lie outside the boxes, so that small objects stay visible.

    `names` has an entry for each box, which replaces its class unless it is None.
    """
    from PIL import Image, ImageDraw, ImageFont

    image = Image.fromarray(pixels)
    canvas, thickness = ImageDraw.Draw(image), max(1, round(max(image.size) / 640))
    font = ImageFont.load_default()  # its size is fixed in the Pillow of PYNQ's images, so tags are scaled instead
    tag_scale = max(1, 0.75 * thickness)
    for index in np.argsort(boxes.scores, kind="stable").tolist():  # the highest score is drawn last, on top
        edges, score, label = boxes.edges[index].round(), boxes.scores[index], boxes.labels[index]
        colour = tuple(round(255 * component) for component in colorsys.hsv_to_rgb(label * GOLDEN_RATIO % 1, 0.65, 1))
        left, top, right, bottom = edges + np.array([-thickness, -thickness, thickness - 1, thickness - 1])
        canvas.rectangle((left, top, right, bottom), outline=colour, width=thickness)
        text = f"{(names and names[index]) or classes[label]} {score:.2f}"
        tag = Image.new("RGB", (font.getmask(text).size[0] + 4, TAG_HEIGHT), colour)
        ImageDraw.Draw(tag).text((2, 0), text, "black", font)
        tag = tag.resize((round(tag.width * tag_scale), round(tag.height * tag_scale)))
        image.paste(tag, (max(0, min(int(left), image.width - tag.width)), max(0, int(top) - tag.height)))
    return np.asarray(image)


def encode_jpeg(pixels: np.ndarray, source: Path) -> bytes:
    from PIL import Image

    if max(pixels.shape[:2]) > MAX_JPEG_SIDE:
        raise InputError(
            f"Cannot draw {source}: it is {pixels.shape[1]}x{pixels.shape[0]} pixels, and a JPEG's sides are at most "
            f"{MAX_JPEG_SIDE:,}. Its boxes are in the results. Split the image, or add --no-draw."
        )
    Image.fromarray(pixels).save(encoded := BytesIO(), "JPEG", quality=90)
    return encoded.getvalue()
