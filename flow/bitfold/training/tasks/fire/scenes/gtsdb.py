"""GTSDB's scenes, with the signs in the sign network's groups, so that all detectors are comparable."""

from pathlib import Path

from bitfold.training.sign_data import SIGN_GROUPS
from bitfold.training.tasks.fire.scenes.scene import Scene, SceneSet, split_scenes
from bitfold.training.tasks.signs import gtsdb
from bitfold.training.tasks.signs.sign_scenes import get_sign_boxes


def load_gtsdb(root: Path, is_legacy: bool) -> SceneSet:
    training, test = (
        [Scene(x.path, get_sign_boxes(x, SIGN_GROUPS)) for x in scenes] for scenes in gtsdb.find_scenes(root)
    )
    return split_scenes(root, SIGN_GROUPS.classes, training, test, is_legacy)
