"""Builds the benchmark designs with an empty cache, prints their figures, and fails if one misses its target.

When it builds them all, it also times the compiler beside its peers, and checks the cost model on other networks.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Annotated, Any

import numpy as np
import typer
from designs import DESIGNS
from tables import format_area_table, format_build_time_table, format_error_table, format_timing_table, plot_results

from bitfold.api import load_config
from bitfold.builder.report_contents import describe_estimates, describe_hardware
from bitfold.exploration.estimates import EstimatingCompilation
from bitfold.synthesis.yosys import synthesize_rtl
from bitfold.training.images import read_image
from bitfold.training.tasks.signs.gtsdb import find_scenes

ROOT = Path(__file__).parents[1]
RESULTS = Path("build", "benchmarks")
VGA = [1, 3, 480, 640]


def time_build(config: Path, output_dir: Path, cache: Path) -> dict[str, float]:
    """Wall time, and the CPU time and the largest single process's memory of everything that the build runs."""
    command, start = [sys.executable, ROOT / "flow" / "build.py", config, "--output-dir", output_dir], perf_counter()
    with subprocess.Popen(command, env=os.environ | {"XDG_CACHE_HOME": str(cache)}) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{config} did not build")
    seconds = {"wall_seconds": perf_counter() - start, "cpu_seconds": usage.ru_utime + usage.ru_stime}
    return seconds | {"gigabytes": usage.ru_maxrss / 2**20}


def measure_design(name: str, gtsdb: Path | None) -> dict[str, Any]:
    config, output_dir = ROOT / "build_configs" / f"{name}.json", RESULTS / name
    fields = json.loads(config.read_text())
    with TemporaryDirectory() as directory:
        if gtsdb and fields.get("input_shape") == VGA:
            np.save(Path(directory, "scene.npy"), crop_scene_around_sign(gtsdb))
            fields |= {"model_path": str(config.parent / fields["model_path"])} if "model_path" in fields else {}
            config = Path(directory, config.name)
            config.write_text(json.dumps(fields | {"verify_input_npy": "scene.npy"}))
        times = time_build(config, output_dir, Path(directory))
        report = json.loads((output_dir / "report.json").read_text())
        rebuild_times = time_build(config, output_dir, Path(directory)) if name == next(iter(DESIGNS)) else {}
    return report | times | {"second_build_seconds": rebuild_times.get("wall_seconds")}


def synthesize_design(name: str) -> dict[str, Any]:
    """Return the report's estimated and synthesized sections, without simulating the Verilog."""
    compilation = EstimatingCompilation(config := load_config(ROOT / "build_configs" / f"{name}.json"))
    compilation.synthesis = synthesize_rtl(compilation.unverified_rtl, config.device.family)
    estimated = describe_estimates(compilation.design, config)
    return {"estimated": estimated} | describe_hardware(compilation, ["synthesize"])


def crop_scene_around_sign(gtsdb: Path) -> np.ndarray:
    """A 640x480 crop around the first sign of the test scenes, in NCHW."""
    scene = next(scene for scene in find_scenes(gtsdb)[1] if scene.boxes)
    image, sign = read_image(scene.path), scene.boxes[0]
    top, left = np.clip([sign.top - 240, sign.left - 320], 0, np.subtract(image.shape[1:], VGA[2:]))
    return image[None, :, top : top + VGA[2], left : left + VGA[3]]


def main(
    names: Annotated[list[str] | None, typer.Argument(help="Designs to build.", show_default="all")] = None,
    gtsdb: Annotated[Path | None, typer.Option(help="Verify the 640x480 designs on a scene of this data set.")] = None,
    build: Annotated[bool, typer.Option(help="Without it, only report on earlier runs.")] = True,
    simulate: Annotated[bool, typer.Option(help="Without it, only synthesize the generated Verilog.")] = True,
) -> None:
    RESULTS.mkdir(parents=True, exist_ok=True)
    for name in (names or DESIGNS) if build else ():
        result = measure_design(DESIGNS[name].name, gtsdb) if simulate else synthesize_design(name)
        (RESULTS / f"{name}.json").write_text(json.dumps(result, indent=1))
    paths = {name: RESULTS / f"{name}.json" for name in DESIGNS}
    results = {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}
    for format_results in format_area_table, format_timing_table, format_error_table, format_build_time_table:
        print(format_results(results), end="\n\n")
    plot_results(results, RESULTS / "frames_per_lut.svg")
    if build and not names:
        for script in ("compiler_speed.py", "estimates.py"):
            subprocess.run([sys.executable, Path(__file__).with_name(script)], check=True)
    if misses := [miss for name, result in results.items() for miss in DESIGNS[name].list_missed_targets(result)]:
        sys.exit("\n".join(["Missed targets:", *misses]))


if __name__ == "__main__":
    typer.run(main)
