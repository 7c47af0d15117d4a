"""Whole detections, on engines written in NumPy."""

import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from bitfold.runtime import detect
from bitfold.runtime.boxes import Boxes, merge_boxes, suppress_overlaps
from bitfold.runtime.detector import make_detector
from bitfold.runtime.host import Port
from runtime.portable.fake_pynq import create_fake_pynq, write_package

BOXES = [[0, 0, 10, 10, 0.75, 2], [0, 0, 10, 12, 0.5, 1], [0, 0, 12, 10, 0.5, 1], [40, 40, 50, 50, 0.25, 0]]


def create_detector(description, input_shape, output_shape, compute_output):
    engine = SimpleNamespace(
        inputs=[Port("image", input_shape)],
        outputs=[Port("output", output_shape)],
        run=lambda inputs: (compute_output(inputs[0].astype(np.float32)),),
    )
    return make_detector(lambda _: engine, {"bitfold.detector": json.dumps(description)})


def draw_square(size, top, left, side, channel):
    image = np.zeros((size, size, 3), np.uint8)
    image[top : top + side, left : left + side, channel] = 255
    return image


def test_merging_takes_the_majority_class_and_the_weighted_edges():
    merged = merge_boxes(Boxes.of(BOXES), 0.5)
    assert merged.labels.tolist() == [1, 0]
    np.testing.assert_allclose(merged.edges, [[0, 0, 18.5 / 1.75, 18.5 / 1.75], [40, 40, 50, 50]])


def test_suppression_keeps_the_best_box_of_each_class():
    assert suppress_overlaps(Boxes.of(BOXES), 0.5).labels.tolist() == [2, 1, 0]


def test_sliding_window_finds_a_square():
    def score_windows(frames):
        means = np.lib.stride_tricks.sliding_window_view(frames, (8, 8), (2, 3))[:, :, ::2, ::2].mean((4, 5))
        return np.stack([np.full_like(means[:, 0], 160), means[:, 0], means[:, 2]], axis=1) / 32

    description = {"classes": ["background", "red", "blue"], "window": 8, "stride": 2, "object_size": 8}
    description |= {"min_size": 12, "max_size": 20, "neighbours": 1, "threshold": 0.8}
    detector = create_detector(description, (3, 40, 40), (3, 17, 17), score_windows)
    boxes = detector(draw_square(96, top=20, left=50, side=16, channel=2))
    assert boxes.labels.tolist() == [2]
    np.testing.assert_allclose(boxes.edges[0], [50, 20, 66, 36], atol=4)


def test_yolo_finds_a_square():
    def compute_cells(frames):
        means = frames.reshape(-1, 3, 4, 16, 4, 16).mean((3, 5))
        confidence = means.max(1, keepdims=True) - 128
        return np.concatenate([np.zeros((len(frames), 4, 4, 4), np.float32), confidence, means / 8], axis=1)

    description = {"kind": "yolo", "classes": ["red", "green", "blue"], "anchors": [[16, 16]]}
    detector = create_detector(description, (3, 64, 64), (8, 4, 4), compute_cells)
    boxes = detector(draw_square(128, top=32, left=64, side=32, channel=1))
    assert (boxes.labels.tolist(), boxes.edges.tolist()) == ([1], [[64, 32, 96, 64]])
    assert math.isclose(boxes.scores[0], 1)


def test_board_command_detects_through_the_driver(tmp_path, monkeypatch):
    """The fake accelerator echoes its input, so each pixel's red, green and blue are a window's three scores."""
    description = {"classes": ["background", "green", "blue"], "window": 1, "stride": 1, "object_size": 1}
    description |= {"min_size": 8, "max_size": 8, "scale_step": 1.05, "neighbours": 1}
    write_package(tmp_path, (3, 16, 16), 0, 255, {"bitfold.detector": json.dumps(description)})
    image = draw_square(66, top=16, left=33, side=8, channel=2)
    image[..., 0] = 100
    Image.fromarray(image).save(tmp_path / "scene.png")
    monkeypatch.setattr(detect, "__file__", str(tmp_path / "bitfold_runtime" / "detect.py"))

    detect.main([str(tmp_path / "scene.png"), "--output", str(tmp_path / "out")], create_fake_pynq())
    [result] = json.loads((tmp_path / "out" / "detections.json").read_text())["pictures"]
    [found] = result["objects"]
    assert found["class"] == "blue" and found["box"] == pytest.approx([33, 16, 41, 24], abs=1)
