"""Decodes a YOLO network's output into boxes.

Each cell has five channels for each anchor, then one for each class. The five are the offset of the box's centre from
the cell's, in cells; the logarithms of its width and height over the anchor's; and the logit of its confidence.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..boxes import Boxes, suppress_overlaps
from . import OpenEngine
from .whole_frame import WholeFrame, check_fractions, parse_anchors

STRIDE = 16  # pixels from cell to cell
BOX_CHANNELS = 5
MAX_CANDIDATES = 1000  # for suppression, which takes quadratic time
MAX_LOG_SIZE = 6.0


class Yolo:
    def __init__(
        self,
        open_engine: OpenEngine,
        classes: Sequence[str],
        anchors: Sequence[Sequence[float]] = (),
        threshold: float = 0.3,
        overlap: float = 0.45,
    ) -> None:
        check_fractions(threshold=threshold, overlap=overlap)
        self.classes, self._anchors = classes, parse_anchors(anchors)
        self._threshold, self._overlap = threshold, overlap
        self._frame = WholeFrame(open_engine(None), BOX_CHANNELS * len(anchors) + len(classes))

    def __call__(self, image: np.ndarray) -> Boxes:
        candidates = decode_boxes(self._frame.compute_feature_map(image), self._anchors, self._threshold)
        return suppress_overlaps(
            self._frame.map_to_image(candidates, image).best_first()[:MAX_CANDIDATES], self._overlap
        )


def decode_boxes(cells: np.ndarray, anchors: np.ndarray, threshold: float) -> Boxes:
    """Return the boxes of [channels, rows, columns] whose confidence times class probability reaches `threshold`."""
    box_channels, logits = np.split(cells.astype(float), [BOX_CHANNELS * len(anchors)])
    boxes = box_channels.reshape(len(anchors), BOX_CHANNELS, *cells.shape[1:])
    scores = np.exp(-np.logaddexp(0, -boxes[:, 4])) / np.exp(logits - logits.max(0)).sum(0)
    anchor, row, column = np.nonzero(scores >= threshold)
    selected = boxes[anchor, :, row, column]
    centres = (np.stack([column, row], 1) + 0.5 + selected[:, :2]) * STRIDE
    half_sizes = anchors[anchor] * np.exp(selected[:, 2:4].clip(max=MAX_LOG_SIZE)) / 2
    edges = np.concatenate([centres - half_sizes, centres + half_sizes], 1)
    return Boxes(edges, scores[anchor, row, column], logits[:, row, column].argmax(0))
