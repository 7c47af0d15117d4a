"""YOLO's loss against its decoding, and the fitting of images to a frame."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bitfold.runtime.boxes import Boxes, compute_iou
from bitfold.runtime.detector.yolo import Yolo, decode_boxes
from bitfold.runtime.errors import InputError
from bitfold.runtime.host import Port
from bitfold.training.tasks.fire.yolo_loss import assign_targets, compute_yolo_loss

ANCHORS = np.array([[20.0, 20.0], [60.0, 40.0]])


def make_engine_opener(cells, frames=None):
    def run(inputs):
        (frames if frames is not None else []).append(inputs[0][0])
        return (cells[None],)

    shape = (3, 16 * cells.shape[1], 16 * cells.shape[2])
    return lambda _: SimpleNamespace(inputs=[Port("image", shape)], outputs=[Port("map", cells.shape)], run=run)


def make_empty_map():
    cells = np.zeros((12, 4, 6), np.float32)
    cells[[4, 9]] = -20
    return cells


def test_decoding_a_worked_example():
    cells = make_empty_map()
    cells[5:, 1, 3] = [0.25, -0.5, np.log(2), 0, 0, 0, np.log(3)]
    boxes = decode_boxes(cells, ANCHORS, 0.1)

    np.testing.assert_allclose(boxes.edges, [[0, -4, 120, 36]], atol=1e-4)
    assert (boxes.scores.tolist(), boxes.labels.tolist()) == ([pytest.approx(0.5 * 0.75)], [1])


@settings(max_examples=50)
@given(st.floats(0, 96), st.floats(0, 64), st.floats(4, 200), st.floats(4, 200))
def test_every_target_decodes_to_its_object(x, y, width, height):
    edges = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    indices, targets, _ = assign_targets([Boxes.of([[*edges, 1, 0]])], ANCHORS, 4, 6)
    cells = make_empty_map()
    for (_, anchor, row, column), target in zip(indices, targets, strict=True):
        cells[5 * anchor : 5 * anchor + 5, row, column] = [*target, 20]

    assert len(indices)
    np.testing.assert_allclose(decode_boxes(cells, ANCHORS, 0.4).edges, [edges] * len(indices), atol=1e-3)


def test_the_map_of_minimum_loss_gives_the_objects_and_nothing_else():
    objects = [Boxes.of([[3, 5, 25, 24, 1, 1], [26, 6, 90, 50, 1, 0]]), Boxes.of([])]
    cells = torch.zeros(2, 12, 4, 6, requires_grad=True)
    optimizer = torch.optim.Adam([cells])
    for rate in np.linspace(0.2, 0, 80):
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        compute_yolo_loss(cells, objects, ANCHORS).backward()
        optimizer.step()
    found, none = (
        Yolo(make_engine_opener(x), "ab", ANCHORS)(np.zeros((64, 96, 3), np.uint8)) for x in cells.detach().numpy()
    )

    assert sorted(found.labels) == [0, 1]
    assert (compute_iou(found[np.argsort(-found.labels)].edges, objects[0].edges).diagonal() > 0.9).all()
    assert not len(none)
    assert compute_yolo_loss(cells[1:], objects[1:], ANCHORS).isfinite()


@pytest.mark.parametrize(("size", "fitted", "zoom"), [((30, 40), (30, 40), 1), ((90, 288), (30, 96), 3)])
def test_an_image_is_padded_or_shrunk_and_the_boxes_are_in_its_own_pixels(size, fitted, zoom):
    cells, frames = make_empty_map(), []
    cells[4, 1, 1] = cells[4, 3, 0] = 20  # the second lies below the image
    boxes = Yolo(make_engine_opener(cells, frames), "ab", ANCHORS)(np.full((*size, 3), 255, np.uint8))

    np.testing.assert_allclose(boxes.edges, zoom * np.array([[14, 14, 34, 30]]))
    assert (frames[0][:, : fitted[0], : fitted[1]] == 255).all()
    assert (frames[0] == 255).sum() == 3 * np.prod(fitted)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"classes": "abc"}, "13 channels"), ({"anchors": [[1], [2, 3]]}, "anchors"), ({"threshold": 50}, "from 0 to 1")],
)
def test_settings_that_do_not_suit_the_model_are_refused(changes, message):
    with pytest.raises(InputError, match=message):
        Yolo(make_engine_opener(make_empty_map()), **{"classes": "ab", "anchors": ANCHORS} | changes)
