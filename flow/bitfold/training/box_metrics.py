"""Precision and recall of detections."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from bitfold.runtime.boxes import Boxes, compute_iou

MATCH_IOU = 0.5


@dataclass(frozen=True)
class DetectionMetrics:
    """Counts, under the names that detections.json stores.

    `matched` objects have a box of their class and position. `named` is the thesis's count: objects whose class was
    detected anywhere in the image.
    """

    pictures: int
    objects: int
    detections: int
    matched: int
    named: int

    @property
    def precision(self) -> float | None:
        return self.matched / self.detections if self.detections else None

    @property
    def recall(self) -> float | None:
        return self.matched / self.objects if self.objects else None

    @property
    def position_blind_recall(self) -> float | None:
        return self.named / self.objects if self.objects else None

    @property
    def f1(self) -> float:
        return 2 * self.matched / max(1, self.objects + self.detections)

    def as_json(self) -> dict[str, float | None]:
        return vars(self) | {name: getattr(self, name) for name in ("precision", "recall", "position_blind_recall")}

    def __str__(self) -> str:
        def format_ratio(count: int, total: int, description: str) -> str:
            return f"{f'{count / total:.1%}' if total else '-':>6}  {count:,} of {total:,} {description}"

        precision = format_ratio(self.matched, self.detections, "boxes have the class and position of an object")
        recall = format_ratio(self.matched, self.objects, f"objects are found, at IoU {MATCH_IOU} or more")
        position_blind = format_ratio(self.named, self.objects, "objects have a box of their class in the image")
        return f"precision       {precision}\nrecall          {recall}\nposition-blind  {position_blind}"


def match_detections(found: Boxes, truth: Boxes) -> np.ndarray:
    """Return a mask of true positives. By descending score, each box takes the unmatched object it overlaps most."""
    overlaps = compute_iou(found.edges, truth.edges) * (found.labels[:, None] == truth.labels)
    hits = np.zeros(len(found), bool)
    for index in np.argsort(-found.scores, kind="stable"):
        if overlaps[index].max(initial=0) >= MATCH_IOU:
            hits[index] = True
            overlaps[:, overlaps[index].argmax()] = 0
    return hits


def measure_detections(pairs: Iterable[tuple[Boxes, Boxes]]) -> DetectionMetrics:
    """Count over `pairs`, which holds the detections and the ground truth of each image."""
    counts = np.zeros(5, int)
    for found, truth in pairs:
        counts += [
            1,
            len(truth),
            len(found),
            match_detections(found, truth).sum(),
            np.isin(truth.labels, found.labels).sum(),
        ]
    return DetectionMetrics(*counts.tolist())
