"""Mean average precision, by pycocotools."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from rich.table import Column, Table

from bitfold.runtime.boxes import Boxes
from bitfold.runtime.errors import BitfoldError
from bitfold.training.tasks.fire.scenes.scene import ANY_CLASS, IGNORED


@dataclass(frozen=True)
class AveragePrecision:
    """A class with no true object has no value, and does not count in the means."""

    map_50: float  # at an IoU of 0.5
    map_50_95: float  # the mean over IoUs of 0.5, 0.55, ..., 0.95
    by_class: dict[str, float]  # at 0.5

    def create_table(self) -> Table:
        table = Table("Class", Column("Average precision", justify="right"))
        means = {"mean, at IoU 0.5": self.map_50, "mean, at IoU 0.5 to 0.95": self.map_50_95}
        for name, value in [*self.by_class.items(), *means.items()]:
            table.add_row(name, f"{value:.1%}")
        return table


def compute_average_precision(
    detections: Sequence[Boxes], truth: Sequence[Boxes], classes: Sequence[str]
) -> AveragePrecision:
    """Take the boxes of each image. The 100 highest-scoring detections of each class in an image count."""
    with redirect_stdout(io.StringIO()):  # pycocotools prints each step
        evaluation = COCOeval(
            _convert_to_coco(truth, len(classes), True), _convert_to_coco(detections, len(classes), False), "bbox"
        )
        settings = evaluation.params
        settings.areaRng, settings.maxDets = settings.areaRng[:1], settings.maxDets[-1:]
        evaluation.evaluate()
        evaluation.accumulate()
    precision = evaluation.eval["precision"][..., 0, 0].mean(1)  # [IoU, class]
    present = precision[0] >= 0
    if not present.any():
        raise BitfoldError(f"The {len(truth)} images hold no object to find. Give a higher --limit.")
    by_class = {classes[label]: float(precision[0, label]) for label in np.flatnonzero(present).tolist()}
    return AveragePrecision(float(precision[0, present].mean()), float(precision[:, present].mean()), by_class)


def _convert_to_coco(boxes_by_image: Sequence[Boxes], class_count: int, is_truth: bool) -> COCO:
    annotations = [
        {
            "image_id": image_id,
            "category_id": category,
            "bbox": [left, top, right - left, bottom - top],
            "area": (right - left) * (bottom - top),
            "score": score,
            "iscrowd": is_truth and score == IGNORED,
        }
        for image_id, boxes in enumerate(boxes_by_image)
        for (left, top, right, bottom), score, label in zip(boxes.edges, boxes.scores, boxes.labels, strict=True)
        for category in (range(class_count) if label == ANY_CLASS else [int(label)])
    ]
    coco = COCO()
    coco.dataset = {
        "images": [{"id": image_id} for image_id in range(len(boxes_by_image))],
        "categories": [{"id": label} for label in range(class_count)],
        # From 1, since pycocotools uses the id 0 for no match.
        "annotations": [{"id": number, **fields} for number, fields in enumerate(annotations, start=1)],
    }
    coco.createIndex()
    return coco
