"""`python3 -m bitfold_runtime predict FILE...`, in a deployment package on the board."""

from __future__ import annotations

from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .classifier.help_texts import HELP
from .classifier.inputs import InputOptions
from .classifier.layouts import LAYOUTS
from .classifier.run import OutputOptions, PredictionRun
from .classifier.scaling import Scaling
from .detector import parse_class_list, read_package_metadata
from .driver import Driver
from .errors import InputError
from .input_range import probe_input_ranges


def predict_files(package: Path, arguments: Sequence[str], pynq: Any = None) -> None:
    parser = ArgumentParser(prog="python3 -m bitfold_runtime predict", description="Classify with this accelerator.")
    parser.add_argument("files", nargs="+", type=Path, help=HELP["files"])
    parser.add_argument("--top", type=int, default=OutputOptions.top_count, help=HELP["top"])
    parser.add_argument("--json", action="store_true", help=HELP["json"])
    parser.add_argument("--classes", type=parse_class_list, help=HELP["classes"])
    parser.add_argument("--threshold", type=float, help=HELP["threshold"])
    parser.add_argument("--channels", type=str.lower, choices=LAYOUTS, help=HELP["channels"])
    for name in ("input_scale", "mean", "std"):
        parser.add_argument(f"--{name.replace('_', '-')}", help=HELP[name])
    options = parser.parse_intermixed_args(arguments)

    input_options = InputOptions(
        options.channels, Scaling.parse_options(options.input_scale, options.mean, options.std)
    )
    output_options = OutputOptions(options.top, options.json, options.classes, options.threshold)
    metadata, driver = read_package_metadata(package), Driver(package, pynq)
    try:
        PredictionRun(driver, metadata, probe_input_ranges(driver.host), input_options, output_options).execute(
            options.files
        )
    except ModuleNotFoundError as error:
        raise InputError(f"{error}. Reading images needs Pillow: pip install pillow") from None
