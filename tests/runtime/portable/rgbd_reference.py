"""Direct implementations of RGB-D preprocessing, as references."""

from statistics import median_low

import numpy as np
from PIL import Image

from bitfold.runtime import rgbd


def fill_holes_naively(depth):
    depth = np.where(np.isfinite(depth) & (depth > 0), depth, 0)
    while depth.any() and not depth.all():
        before = depth.copy()
        for y, x in np.argwhere(before == 0):
            window = before[max(y - 2, 0) : y + 3, max(x - 2, 0) : x + 3]
            if window.any():
                depth[y, x] = median_low(window[window > 0].tolist())
    return depth


def encode_jet_naively(depth):
    """Linear interpolation through dark blue, blue, cyan, yellow, red and dark red."""
    level = np.rint((depth - depth.min()) / np.ptp(depth) * 255) / 255
    stops = [0, 1 / 8, 3 / 8, 5 / 8, 7 / 8, 1]
    colours = np.array([[0, 0, 0.5], [0, 0, 1], [0, 1, 1], [1, 1, 0], [1, 0, 0], [0.5, 0, 0]])
    return np.stack([255 * np.interp(level, stops, channel) for channel in colours.T])


def resize_with_pillow(plane, size):
    return np.asarray(Image.fromarray(plane.astype(np.float32)).resize((size, size), Image.BILINEAR))


def assert_matches_reference(colour, depth, size):
    filled = fill_holes_naively(depth)
    assert np.array_equal(rgbd.fill_holes(depth), filled)
    encoded_colour, encoded_depth = rgbd.preprocess(colour, depth, size)
    expected = np.stack([resize_with_pillow(plane, size) for plane in colour.transpose(2, 0, 1)])
    assert np.abs(encoded_colour - expected).max() <= 0.501
    # A depth at a boundary may round to the next level, whose colour differs by 4.
    errors = np.abs(encoded_depth - encode_jet_naively(resize_with_pillow(filled, size)))
    assert errors.max() <= 4.501 and (errors > 0.501).mean() < 0.01
