"""Data sets of images with annotated boxes."""

from pathlib import Path

from bitfold.training.tasks.fire.scenes.gtsdb import load_gtsdb
from bitfold.training.tasks.fire.scenes.kitti import load_kitti
from bitfold.training.tasks.fire.scenes.scene import SceneSet
from bitfold.training.tasks.fire.scenes.voc import load_voc

_LOADERS = {"gtsdb": load_gtsdb, "kitti": load_kitti, "voc": load_voc}


def load_scenes(layout: str, root: Path, is_legacy: bool = False) -> SceneSet:
    return _LOADERS[layout](root, is_legacy)
