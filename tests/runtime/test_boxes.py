import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from bitfold.runtime.boxes import Boxes, compute_iou, merge_boxes, suppress_overlaps


def generate_boxes(seed, count):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 40, (count, 2))
    edges = np.hstack([corners, corners + rng.uniform(1, 30, (count, 2))])
    return Boxes(edges, rng.random(count), rng.integers(3, size=count))


def compute_reference_iou(a, b):
    intersection = max(0, min(a[2], b[2]) - max(a[0], b[0])) * max(0, min(a[3], b[3]) - max(a[1], b[1]))
    return intersection / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - intersection)


@settings(max_examples=30)
@given(st.integers(0, 999), st.integers(0, 30), st.floats(0, 1))
def test_iou_and_suppression_match_scalar_reference(seed, count, overlap):
    boxes = generate_boxes(seed, count)
    ious = [[compute_reference_iou(a, b) for b in boxes.edges.tolist()] for a in boxes.edges.tolist()]
    np.testing.assert_allclose(compute_iou(boxes.edges, boxes.edges[:5]).tolist(), [row[:5] for row in ious])
    kept = []
    for index in sorted(range(count), key=lambda index: -boxes.scores[index]):
        if not any(ious[index][other] > overlap and boxes.labels[index] == boxes.labels[other] for other in kept):
            kept.append(index)
    assert suppress_overlaps(boxes, overlap).edges.tolist() == [boxes.edges[index].tolist() for index in kept]


def test_merge_averages_voters_and_absorbs_contained_box_but_not_adjacent_box():
    voters = [[0, 0, 20, 20, 0.9, 1], [4, 0, 24, 20, 0.6, 2], [0, 4, 20, 24, 0.5, 2]]
    contained, adjacent = [5, 5, 12, 12, 0.8, 3], [0, 18, 20, 38, 0.7, 1]
    merged = merge_boxes(Boxes.of([adjacent, contained, *voters]), 0.5)
    np.testing.assert_allclose(merged.edges, [[1.2, 1, 21.2, 21], adjacent[:4]])
    assert (merged.scores.tolist(), merged.labels.tolist()) == ([0.9, 0.7], [2, 1])
