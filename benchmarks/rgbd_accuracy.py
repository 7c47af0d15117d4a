"""The dual-stream paper's tables 6 and 5: colour against both streams, and depth with and without the filter."""

import json
import statistics
from pathlib import Path
from typing import Annotated

import typer

from bitfold.commands.train import train

VARIANTS = {
    "rgb": ["streams=rgb"],
    "rgbd": ["streams=rgbd"],
    "depth": ["streams=depth"],
    "depth_unfilled": ["streams=depth", "fill_holes=false"],
}


def main(
    data: Annotated[Path, typer.Argument(help="Frames in the Washington layout.")],
    recipe: str = "rgbd_small",
    split: str = "frames",
    seeds: int = 3,
    runs: Annotated[Path, typer.Option(help="The parent of the run directories. Interrupted runs resume.")] = Path(
        "runs"
    ),
) -> None:
    rows = []
    for name, keys in VARIANTS.items():
        accuracies = []
        for seed in range(seeds):
            run_directory = runs / f"{Path(recipe).stem}_{split}_{name}_{seed}"
            if not (run_directory / "metrics.json").exists():
                train(recipe, data, run_dir=run_directory, seed=seed, assignments=[*keys, f"split={split}"])
            accuracies.append(100 * json.loads((run_directory / "metrics.json").read_text())["test_accuracy"])
        rows.append(f"| {name} | {statistics.mean(accuracies):.1f} | {', '.join(f'{x:.1f}' for x in accuracies)} |")
    print("| Streams | Mean test accuracy, % | By seed |", *rows, sep="\n")


if __name__ == "__main__":
    typer.run(main)
