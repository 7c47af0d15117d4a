"""Builds a detector's RTL for a small frame, and compares its boxes with the golden model's on crops of GTSDB."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import typer

from bitfold.api import Config, build
from bitfold.builder.engines import EngineKind
from bitfold.detection import open_detector
from bitfold.training.tasks.fire.scenes import load_scenes
from bitfold.training.tasks.fire.scenes.evaluation import MIN_SCORE
from bitfold.training.tasks.fire.scenes.scene import read_scene

HEIGHT, WIDTH = 96, 128


def main(model: Path, gtsdb: Path, crops: int = 20) -> None:
    images = []
    for scene in [scene for scene in load_scenes("gtsdb", gtsdb).test if len(scene.objects)][:crops]:
        centre = scene.objects.edges[0].reshape(2, 2).mean(0)
        left, top = (centre - [WIDTH / 2, HEIGHT / 2]).clip(0).astype(int)
        images.append(read_scene(scene.path)[top : top + HEIGHT, left : left + WIDTH])

    with TemporaryDirectory() as directory:
        keys = {"board": "ZCU102", "input_shape": [1, 3, HEIGHT, WIDTH], "target_fps": 500, "stop_step": "stitch"}
        build(Config(model_path=model, output_dir=directory, **keys))
        boxes_by_engine = {}
        for on in (EngineKind.GOLDEN, EngineKind.RTL):
            with open_detector(directory, on, threshold=MIN_SCORE) as detector:
                boxes_by_engine[on] = [np.column_stack([x.edges, x.scores, x.labels]) for x in map(detector, images)]

    equal_count = sum(
        map(np.array_equal, boxes_by_engine[EngineKind.GOLDEN], boxes_by_engine[EngineKind.RTL], strict=True)
    )
    box_count = sum(map(len, boxes_by_engine[EngineKind.GOLDEN]))
    print(f"{equal_count} of {len(images)} crops get the golden model's boxes from the RTL: {box_count} boxes in all")
    raise typer.Exit(int(equal_count < len(images) or not box_count))


if __name__ == "__main__":
    typer.run(main)
