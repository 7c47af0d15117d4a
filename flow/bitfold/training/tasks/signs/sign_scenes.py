"""GTSDB's scenes in the form that detectors use."""

from bitfold.runtime.boxes import Boxes
from bitfold.training.sign_data import LabelSet
from bitfold.training.tasks.signs.gtsdb import Scene


def get_sign_boxes(scene: Scene, labels: LabelSet) -> Boxes:
    """Return the scene's signs as boxes whose right and bottom edges are exclusive."""
    return Boxes.of(
        [(x.left, x.top, x.right + 1, x.bottom + 1, 1, labels.label_by_sign_id[x.sign_id]) for x in scene.boxes]
    )
