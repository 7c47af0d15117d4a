"""Writes the results of `train` and `evaluate`: atomically, and without overwriting a user's file of the same name."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from bitfold.common.output_directory import open_staging_directory, publish_outputs
from bitfold.runtime.errors import BitfoldError

CHECKPOINT_FILE, METRICS_FILE, EVALUATION_FILE = "checkpoint.pt", "metrics.json", "evaluation.json"
PLOT_FILES = ("class_accuracy.png", "confusion.png")

type FileWriter = Callable[[Path], object]


def publish_files(directory: Path, writers: Mapping[str, FileWriter]) -> None:
    """Call each writer with a temporary path, then move all the files into `directory` under their names."""
    with open_staging_directory(directory) as staged:
        for name, write in writers.items():
            try:
                write(staged / name)
            except OSError as error:
                raise BitfoldError(
                    f"Cannot write {directory / name}: {error.strerror or error}. Check the free disk space."
                ) from None
        kept_paths = publish_outputs(staged, directory, keep_previous=True)
    for path in kept_paths:
        print(f"An existing file had the name of an output. It is kept as {path}.")


def make_json_writer(content: Mapping[str, Any]) -> FileWriter:
    return lambda path: path.write_text(json.dumps(content, indent=2) + "\n")
