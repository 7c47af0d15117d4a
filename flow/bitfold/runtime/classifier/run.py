"""Classifies files, and prints a line for each image or frame."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from ..engine import Engine
from ..errors import BitfoldError, InputError
from ..input_range import InputRange
from ..pictures import IMAGE_SUFFIXES
from ..printing import print_line
from ..rgbd_files import AUXILIARY_ENDINGS
from .array_files import ARRAY_SUFFIXES, ArrayFile, is_array_file
from .inputs import InputConverter, InputOptions
from .outputs import is_class_index, read_rejection_threshold, resolve_classes
from .scores import compute_probabilities, decode_predictions

VALUES_PER_RUN = 2**20  # files are batched, since each run of a simulator starts a process


@dataclass(frozen=True)
class OutputOptions:
    """`classes` and `threshold` override the model's."""

    top_count: int = 3
    as_json: bool = False
    classes: Sequence[str] | None = None
    threshold: float | None = None

    def __post_init__(self) -> None:
        if self.top_count < 1:
            raise InputError(f"--top must be 1 or more, not {self.top_count}.")
        if not 0 <= (self.threshold or 0) <= 1:
            raise InputError(f"--threshold must be from 0 to 1, not {self.threshold:g}.")


@dataclass(frozen=True)
class _Chunk:
    """The model's inputs for consecutive frames of a file. `first_frame` is None for an image."""

    file: Path
    first_frame: int | None
    inputs: Sequence[np.ndarray]


class PredictionRun:
    """A file that cannot be used is reported at the end, and the run continues with the next one."""

    def __init__(
        self,
        engine: Engine,
        metadata: Mapping[str, str],
        ranges: Sequence[InputRange | None],
        input_options: InputOptions,
        output_options: OutputOptions,
    ) -> None:
        self._engine, self._options = engine, output_options
        self._converter = InputConverter(engine.inputs, metadata, ranges, input_options)
        self._classes = resolve_classes(engine.outputs[0], metadata, output_options.classes)
        threshold = output_options.threshold
        self._threshold = read_rejection_threshold(metadata) if threshold is None else threshold
        if self._threshold and prod(engine.outputs[0].shape) == 1:
            raise InputError("A rejection threshold needs a score for each class, but the model has one output value.")
        self._frames_per_run = max(1, VALUES_PER_RUN // sum(prod(port.shape) for port in engine.inputs))
        self._problems: list[str] = []
        self._skipped: list[Path] = []

    def execute(self, paths: Sequence[Path]) -> None:
        """Classify images, array files and directories of them. Raise `BitfoldError` if there were problems."""
        if all(map(self._is_auxiliary, paths)):
            raise InputError(f"{paths[0]} is named like a depth map or a mask. Give the colour image beside it.")
        pending: list[_Chunk] = []
        frame_count = 0
        for chunk in self._load_chunks(file for path in paths for file in self._list_files(path)):
            pending.append(chunk)
            frame_count += len(chunk.inputs[0])
            if frame_count >= self._frames_per_run:
                self._classify_chunks(pending)
                pending, frame_count = [], 0
        if pending:
            self._classify_chunks(pending)
        if self._skipped:
            print(f"Skipped {len(self._skipped):,} other file(s), such as {self._skipped[0]}", file=sys.stderr)
        if self._problems:  # a problem with the model or an option is the same for every image
            raise BitfoldError("\nerror: ".join(dict.fromkeys(self._problems)))

    def _list_files(self, path: Path) -> list[Path]:
        if not os.path.isdir(path):  # noqa: PTH112 - before Python 3.12, `Path.is_dir` raises for a long name
            if self._is_auxiliary(path):  # from a shell pattern such as *.png
                self._skipped.append(path)
                return []
            return [path]
        files: list[Path] = []
        visited = {path.resolve()}
        for root, directories, names in os.walk(path, onerror=self._record_listing_error, followlinks=True):
            entries, directories[:] = sorted(directories), []
            for name in entries:
                if not name.startswith(".") and (target := Path(root, name).resolve()) not in visited:
                    visited.add(target)
                    directories.append(name)
            for file in (Path(root, name) for name in sorted(names)):
                is_supported = file.suffix.lower() in IMAGE_SUFFIXES | ARRAY_SUFFIXES and not file.name.startswith(".")
                (files if is_supported and not self._is_auxiliary(file) else self._skipped).append(file)
        if not files:
            self._problems.append(f"There is no image or array file in {path}. Check the path.")
        return files

    def _is_auxiliary(self, path: Path) -> bool:
        is_image = path.suffix.lower() in IMAGE_SUFFIXES
        return self._converter.is_rgbd and is_image and path.stem.lower().endswith(AUXILIARY_ENDINGS)

    def _record_listing_error(self, error: OSError) -> None:
        self._problems.append(f"Cannot list {error.filename}: {error.strerror}. Check its permissions.")

    def _load_chunks(self, files: Iterable[Path]) -> Iterator[_Chunk]:
        for file in files:
            try:
                if is_array_file(file):
                    yield from self._load_array_chunks(file)
                else:
                    yield _Chunk(file, None, self._converter.load_image(file))
            except InputError as error:
                self._problems.append(str(error))
            except MemoryError:
                self._problems.append(f"Out of memory for {file}. Scale it down, or split it.")

    def _load_array_chunks(self, file: Path) -> Iterator[_Chunk]:
        batches = self._converter.arrange_arrays(ArrayFile(file))
        for start in range(0, len(batches[0]), self._frames_per_run):
            try:
                inputs = self._converter.convert_frames([x[start : start + self._frames_per_run] for x in batches])
            except InputError as error:
                raise InputError(f"{file}: {error}") from None
            yield _Chunk(file, start, inputs)

    def _classify_chunks(self, chunks: Sequence[_Chunk]) -> None:
        inputs = [np.concatenate(parts) for parts in zip(*(chunk.inputs for chunk in chunks), strict=True)]
        results = iter(self._describe_outputs(self._engine.run(inputs)[0]))
        for chunk in chunks:
            for offset in range(len(chunk.inputs[0])):
                frame = {} if chunk.first_frame is None else {"frame": chunk.first_frame + offset}
                result = {"file": str(chunk.file), **frame, **next(results)}
                print_line(json.dumps(result) if self._options.as_json else _format_result(result))

    def _describe_outputs(self, outputs: np.ndarray) -> list[dict[str, Any]]:
        rows = outputs.reshape(len(outputs), -1)
        if is_class_index(self._engine.outputs[0]):
            return [{"class": index, "label": self._get_label(index)} for index in rows[:, 0].tolist()]
        if rows.shape[1] == 1:  # a logit, a probability or a regression result: the file does not say which
            return [{"value": value} for value in rows[:, 0].tolist()]
        results = []
        predictions = decode_predictions(rows, self._classes, self._threshold)
        for scores, probabilities, prediction in zip(rows, compute_probabilities(rows), predictions, strict=True):
            indices = np.argsort(-scores.astype(np.float64), kind="stable")[: self._options.top_count].tolist()
            top = [
                {
                    "class": i,
                    "label": self._get_label(i),
                    "probability": probabilities[i].item(),
                    "score": scores[i].item(),
                }
                for i in indices
            ]
            results.append({"class": prediction.index, "label": prediction.label, "top": top})
        return results

    def _get_label(self, index: int) -> str:
        return self._classes[index] if 0 <= index < len(self._classes) else str(index)


def _format_result(result: Mapping[str, Any]) -> str:
    location = result["file"] + (f"[{result['frame']}]" if "frame" in result else "")
    if "value" in result:
        return f"{location}: output {result['value']:g}"
    ranking = ", ".join(f"{entry['label']} ({entry['probability']:.1%})" for entry in result.get("top", []))
    if result["class"] is None:
        return f"{location}: {result['label']}; closest: {ranking}"
    return f"{location}: {ranking or result['label']}"
