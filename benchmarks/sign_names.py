"""How often `bitfold detect` names a found sign correctly, at several confidence thresholds."""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from bitfold.detection import open_detector
from bitfold.detection.sign_names import MIN_CONFIDENCE, SignNamer
from bitfold.runtime.boxes import compute_iou
from bitfold.runtime.pictures import decode_image
from bitfold.training.gtsrb import SIGN_NAMES
from bitfold.training.sign_data import LABEL_SETS
from bitfold.training.tasks.signs import gtsdb
from bitfold.training.tasks.signs.sign_scenes import get_sign_boxes
from bitfold.training.tasks.signs.splits import split_detector_scenes

MIN_IOU = 0.5


def main(
    gtsdb_directory: Path,
    test: Annotated[bool, typer.Option(help="Use the test scenes, not the validation scenes.")] = False,
    crop: Annotated[bool, typer.Option(help="Search only three times each sign's box, which is far faster.")] = False,
) -> None:
    training_scenes, test_scenes = gtsdb.find_scenes(gtsdb_directory)
    scenes = test_scenes if test else split_detector_scenes(training_scenes, is_legacy=False)[1]
    confidences, is_correct = [], []
    with open_detector() as detector:
        namer, groups = SignNamer(detector.classes, min_confidence=0), LABEL_SETS[10].label_by_sign_id
        for scene in (scene for scene in scenes if scene.boxes):
            image, signs = decode_image(scene.path), get_sign_boxes(scene, LABEL_SETS[43])
            scene_boxes = None if crop else detector(image)
            for edges, sign_id in zip(signs.edges, signs.labels, strict=True):
                region, boxes = image, scene_boxes
                if boxes is None:
                    left, top, right, bottom = (2 * edges - np.roll(edges, 2)).clip(0).astype(int)
                    region, edges = image[top:bottom, left:right], edges - (left, top, left, top)
                    boxes = detector(region)
                is_match = (compute_iou(boxes.edges, edges[None])[:, 0] >= MIN_IOU) & (boxes.labels == groups[sign_id])
                for fields in namer.name_boxes(region, boxes[is_match][:1]):
                    confidences.append(fields["sign_confidence"])
                    is_correct.append(fields["sign_name"] == SIGN_NAMES[sign_id])
    print("| Threshold | Found signs | Named correctly | Named wrongly | Null |")
    for threshold in [MIN_CONFIDENCE] if test else sorted({0, 0.4, 0.5, MIN_CONFIDENCE, 0.6, 0.7}):
        is_named = np.array(confidences) >= threshold
        counts = (is_named & is_correct).sum(), (is_named & ~np.array(is_correct)).sum(), (~is_named).sum()
        print("", threshold, len(is_named), *counts, "", sep=" | ")


if __name__ == "__main__":
    typer.run(main)
