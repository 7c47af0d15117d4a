"""A detector of red and blue squares on black, with analytic weights, and images for it."""

import json

import numpy as np
import onnx

from frontend.builder import Builder

CLASSES = ["red", "blue", "background"]
SETTINGS = {"window": 12, "stride": 2, "object_size": 8, "min_size": 8, "threshold": 0.6, "neighbours": 1}
COLOURS = [(255, 0, 0), (0, 0, 255)]
# A class's colour scores +1 in the central 8x8 of a window, and -1 in the border.
WEIGHTS = np.zeros((3, 3, 12, 12))
WEIGHTS[0, 0] = WEIGHTS[1, 2] = np.pad(np.ones((8, 8)), 2, constant_values=-1)
GAIN, BIAS = 2.0**-10, np.array([0, 0, 7.0]).reshape(3, 1, 1)


def save_model(path, **settings):
    net = Builder()
    sums = net.add_conv(net.add_input(np.zeros((1, 3, 12, 12)), "UINT8"), WEIGHTS, strides=[2, 2])
    model = net.build_model(net.add_node("Add", net.add_node("Mul", sums, GAIN), BIAS))
    metadata = {"bitfold.classes": CLASSES, "bitfold.detector": SETTINGS | settings}
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    onnx.save(model, path)
    return path


def draw_image(squares, height=60, width=83):
    """Each square is its left, top, side and label."""
    pixels = np.zeros((height, width, 3), np.uint8)
    for left, top, side, label in squares:
        pixels[top : top + side, left : left + side] = COLOURS[label]
    return pixels
