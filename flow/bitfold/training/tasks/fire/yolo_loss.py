"""The loss of the map that `runtime.detector.yolo` decodes.

An object is assigned to the four cells nearest its centre, with each anchor of a similar shape. As in YOLO, their
confidence is trained towards the IoU of their box, and every other confidence towards 0. A focal weight on the
confidences replaces YOLO's fixed weight on empty cells, of which a wide image has thousands.
"""

from collections.abc import Sequence
from itertools import product

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bitfold.runtime.boxes import Boxes, compute_iou
from bitfold.runtime.detector.yolo import BOX_CHANNELS, MAX_LOG_SIZE, STRIDE

SIMILAR_SHAPE_IOU = 0.4
BOX_WEIGHT, CONFIDENCE_WEIGHT = 1.0, 2.0


def compute_yolo_loss(cells: Tensor, objects: Sequence[Boxes], anchors: np.ndarray) -> Tensor:
    """`cells` is the network's output for a batch, and `objects` has each image's."""
    count, _, rows, columns = cells.shape
    box_channels = BOX_CHANNELS * len(anchors)
    boxes = cells[:, :box_channels].reshape(count, len(anchors), BOX_CHANNELS, rows, columns)
    indices, targets, labels = (
        torch.from_numpy(x).to(cells.device) for x in assign_targets(objects, anchors, rows, columns)
    )
    image, anchor, row, column = indices.T
    predicted = boxes[image, anchor, :4, row, column]

    logits = boxes[:, :, 4]
    confidences = torch.zeros_like(logits)
    anchor_sizes = torch.from_numpy(anchors / STRIDE).to(cells)[anchor]
    confidences[image, anchor, row, column] = _compute_paired_iou(predicted.detach(), targets, anchor_sizes)
    focal_weights = (logits.sigmoid() - confidences).abs()
    confidence_loss = (
        focal_weights * functional.binary_cross_entropy_with_logits(logits, confidences, reduction="none")
    ).sum()
    box_loss = functional.smooth_l1_loss(predicted, targets, reduction="sum", beta=0.05)
    class_loss = functional.cross_entropy(cells[image, box_channels:, row, column], labels, reduction="sum")
    return (CONFIDENCE_WEIGHT * confidence_loss + BOX_WEIGHT * box_loss + class_loss) / max(len(indices), count)


def assign_targets(objects: Sequence[Boxes], anchors: np.ndarray, rows: int, columns: int) -> tuple[np.ndarray, ...]:
    """Return, for each assigned predictor, its (image, anchor, row, column), its four box targets and its class.

    A cell has one class, so it serves only the object whose centre is nearest.
    """
    boxes = Boxes.concatenate(objects)
    images = np.repeat(np.arange(len(objects)), [len(part) for part in objects])
    centres, sizes = (boxes.edges[:, :2] + boxes.edges[:, 2:]) / (2 * STRIDE), boxes.edges[:, 2:] - boxes.edges[:, :2]
    shape_ious = compute_iou(np.pad(sizes, [(0, 0), (2, 0)]), np.pad(anchors, [(0, 0), (2, 0)]))
    is_suitable = shape_ious >= shape_ious.max(1, keepdims=True).clip(max=SIMILAR_SHAPE_IOU)

    candidates = []
    for index, centre in enumerate(centres):
        for column, row in product(*np.floor(centre - 0.5).astype(int)[:, None] + [0, 1]):
            if 0 <= row < rows and 0 <= column < columns:
                candidates.append((np.hypot(*centre - [column + 0.5, row + 0.5]), index, row, column))
    owners = {(images[index], row, column): index for _, index, row, column in sorted(candidates, reverse=True)}
    assignments = [
        (*cell, index, anchor) for cell, index in owners.items() for anchor in np.flatnonzero(is_suitable[index])
    ]
    image, row, column, owner, anchor = np.array(assignments, np.int64).reshape(-1, 5).T
    targets = np.hstack([centres[owner] - np.stack([column, row], 1) - 0.5, np.log(sizes[owner] / anchors[anchor])])
    return np.stack([image, anchor, row, column], 1), targets.astype(np.float32), boxes.labels[owner]


def _compute_paired_iou(a: Tensor, b: Tensor, anchor_sizes: Tensor) -> Tensor:
    """Return the IoU of box pairs in the map's encoding. `anchor_sizes` is their anchors' size in cells."""
    size_a, size_b = (anchor_sizes * box[:, 2:].clamp(max=MAX_LOG_SIZE).exp() for box in (a, b))
    overlap = (size_a + size_b) / 2 - (a[:, :2] - b[:, :2]).abs()
    intersection = overlap.clamp(min=0).minimum(size_a).minimum(size_b).prod(1)
    return intersection / (size_a.prod(1) + size_b.prod(1) - intersection)
