"""Runs all of GTSRB's test images through the sign network's simulated RTL, and compares with the golden model."""

from pathlib import Path

import numpy as np
import typer

from bitfold.api import Compilation, load_config
from bitfold.training.gtsrb import load_test_images
from bitfold.training.sign_data import in_ten_classes


def main(gtsrb: Path) -> None:
    compilation = Compilation(load_config(Path(__file__).parents[1] / "build_configs" / "signs_w1a1_zedboard.json"))
    signs = in_ten_classes(load_test_images(gtsrb))
    [simulated], [golden] = compilation.simulate([signs.images]), compilation.golden.run([signs.images])
    matches = (simulated == golden).all(axis=(1, 2, 3))
    print(f"{matches.sum():,} of {len(matches):,} images get exactly the golden model's scores from the simulated RTL")
    print(f"{np.mean(simulated.argmax(1).ravel() == signs.labels):.2%} are classified correctly")
    raise typer.Exit(int(not matches.all()))


if __name__ == "__main__":
    typer.run(main)
