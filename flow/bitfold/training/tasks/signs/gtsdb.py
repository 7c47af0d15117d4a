"""The scenes of the German Traffic Sign Detection Benchmark, and the tiles of them that show no sign."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bitfold.networks import SIGN_WINDOW as WINDOW
from bitfold.runtime.errors import BitfoldError
from bitfold.runtime.pictures import IMAGE_SUFFIXES
from bitfold.training.gtsrb import SIGN_IDS
from bitfold.training.images import Pixels, read_image
from bitfold.training.tables import BOX_COLUMNS, read_table

FIRST_TEST_SCENE = 600  # the benchmark's own split


class Box(NamedTuple):
    """A sign, with inclusive edges."""

    left: int
    top: int
    right: int
    bottom: int
    sign_id: int


@dataclass(frozen=True)
class Scene:
    path: Path
    boxes: list[Box] = field(default_factory=list)

    @property
    def number(self) -> int:
        return int(self.path.stem)


def find_scenes(root: Path) -> tuple[list[Scene], list[Scene]]:
    """Return the training and the test scenes: the numbered images beside each gt.txt in `root` or one level down."""
    tables = [*root.glob("gt.txt"), *sorted(root.glob("*/gt.txt"))]
    if not tables:
        raise BitfoldError(
            f"There is no gt.txt in {root}. Give the directory into which FullIJCNN2013.zip was unpacked."
        )
    by_number = {scene.number: scene for table in tables for scene in _read_scenes(table)}
    scenes = [by_number[number] for number in sorted(by_number)]
    training = [scene for scene in scenes if scene.number < FIRST_TEST_SCENE]
    test = scenes[len(training) :]
    if len(training) < 2 or not test:
        raise BitfoldError(
            f"{root} has {len(training)} training scenes (numbered below {FIRST_TEST_SCENE}) and {len(test)} test "
            "scenes, where at least 2 and 1 are needed. Unpack FullIJCNN2013.zip there."
        )
    for kind, split in (("training", training), ("test", test)):
        if not any(scene.boxes for scene in split):  # their signs would all be taken for background
            raise BitfoldError(
                f"No gt.txt in {root} lists a sign in the {kind} scenes. Unpack FullIJCNN2013.zip there."
            )
    return training, test


def sample_background_tiles(scenes: list[Scene], count: int) -> Pixels:
    """Return about `count` 32x32 tiles that touch no sign: equally many from each scene, the same on every call."""
    count_per_scene = -(-count // len(scenes))
    return np.concatenate([_sample_tiles(scene, count_per_scene) for scene in scenes])


def _read_scenes(table: Path) -> list[Scene]:
    images = [path for path in table.parent.iterdir() if path.suffix.lower() in IMAGE_SUFFIXES]
    # By stem, since copies that were converted to JPEG often keep the original table.
    scenes = {path.stem: Scene(path) for path in sorted(images) if path.stem.isdecimal()}
    for row in read_table(table, BOX_COLUMNS):
        box, scene = (
            Box(*row.parse_edges(), row.parse_integer("class", SIGN_IDS)),
            scenes.get(Path(row.get_text("file")).stem),
        )
        if min(box) < 0:
            raise row.make_error("the box begins outside the scene")
        if scene is None:
            raise row.make_error(f"there is no scene {row.get_text('file')} beside the table")
        if box not in scene.boxes:  # a repeated row is one sign
            scene.boxes.append(box)
    return list(scenes.values())


def _sample_tiles(scene: Scene, count: int) -> Pixels:
    image = read_image(scene.path)
    rows, columns = image.shape[1] // WINDOW, image.shape[2] // WINDOW
    grid = image[:, : rows * WINDOW, : columns * WINDOW].reshape(3, rows, WINDOW, columns, WINDOW)
    is_background = np.ones((rows, columns), dtype=bool)
    for box in scene.boxes:
        is_background[box.top // WINDOW : box.bottom // WINDOW + 1, box.left // WINDOW : box.right // WINDOW + 1] = (
            False
        )
    tiles = grid.transpose(1, 3, 0, 2, 4)[is_background]
    return tiles[np.random.default_rng(scene.number).permutation(len(tiles))[:count]]
