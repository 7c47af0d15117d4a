"""Compares the cost model with synthesis, on seeded networks that it was not fitted to. Fails if it misses a target."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import numpy as np
import torch
import typer
from designs import BRAM_ERROR, LUT_ERROR
from tables import format_table

from bitfold.api import Compilation, Config
from bitfold.common.target import Target
from bitfold.hardware.stitch import generate_verilog
from bitfold.networks.calibrate import calibrate_network
from bitfold.networks.export import export_qonnx
from bitfold.networks.layers import conv_block
from bitfold.networks.precision import Precision, pixel_quantizer
from bitfold.planner.folding import FoldingOptimizer
from bitfold.synthesis import yosys

PRECISIONS = [(1, 1), (2, 2), (1, 4), (4, 4), (8, 8), (1, 1), (4, 8), (1, 2)]
FIRST_UNSEEN_SEED = 16  # the model has been fitted to lower seeds
EXTRA_LUT_RANGE = 1_000, 4_000  # the LUTs that a design may take beyond its smallest folding


def export_random_network(precision: Precision, random: np.random.Generator, path: Path) -> None:
    torch.manual_seed(0)
    side, max_channels = int(random.integers(24, 100)), 96 // (precision.weight_bits + precision.activation_bits) + 8
    channels, blocks = [3, *random.integers(6, max_channels, random.integers(3, 6)).tolist()], []
    for index, (inputs, filters) in enumerate(pairwise(channels)):
        kernel, pool = int(random.choice([1, 3, 3, 5])), torch.nn.MaxPool2d(int(random.integers(2, 4)), 2)
        options = {"padding": kernel // 2 * int(random.integers(2)), "pool": pool if index % 2 == 0 else None}
        blocks.append(conv_block(inputs, filters, kernel, precision, reads_pixels=not index, **options))
    network = torch.nn.Sequential(pixel_quantizer(), *blocks, precision.convolution(channels[-1], 10, 1))
    calibrate_network(network, [(1, 3, side + 32, side + 32)])
    export_qonnx(network, [(1, 3, side + 32, side + 32)], path)


def measure_rows(seeds: range, misses: list[int]) -> Iterator[list[str]]:
    for seed in seeds:
        random, precision = np.random.default_rng(seed), Precision(*PRECISIONS[seed % len(PRECISIONS)])
        with TemporaryDirectory() as directory:
            export_random_network(precision, random, Path(directory, "model.onnx"))
            compilation = Compilation(
                Config(model_path=Path(directory, "model.onnx"), board="ZedBoard", target_fps=1e-3)
            )
            luts = int(compilation.design.cost.luts + random.integers(*EXTRA_LUT_RANGE))
        device = replace(compilation.config.device, luts=luts, dsps=40)
        _, design = FoldingOptimizer(compilation.search, Target(device, 1e8), {}).fold("auto", "max")
        synthesis = yosys.synthesize_rtl(generate_verilog(design), device.family)
        estimated, area = design.cost, synthesis.cost
        error = estimated.luts / area.luts - 1
        if abs(error) > LUT_ERROR or abs(estimated.bram18 - area.bram18) > BRAM_ERROR * area.bram18:
            misses.append(seed)
        blocks = f"{estimated.bram18}, {area.bram18}", f"{estimated.dsps}, {area.dsps}"
        yield [str(seed), str(precision), f"{area.luts:,}", f"{error:+.1%}", *blocks, f"{synthesis.logic_delay_ns:.2f}"]


def main(
    first: int = FIRST_UNSEEN_SEED,
    count: Annotated[int, typer.Option(help="The number of networks.")] = len(PRECISIONS),
) -> None:
    misses: list[int] = []
    header = ["Seed", "Precision", "LUT", "Error", "BRAM18: estimated, synthesized", "DSP", "Delay, ns"]
    print(format_table(header, measure_rows(range(first, first + count), misses)))
    if misses:
        sys.exit(f"The estimates miss their targets for the seeds {misses}.")


if __name__ == "__main__":
    typer.run(main)
