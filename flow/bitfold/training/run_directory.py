"""The directory in which a run keeps its checkpoint and results. A run can be killed at any moment and resumed."""

import io
import json
import os
import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from rich.console import Console

from bitfold.runtime.atomic_files import replace_atomically
from bitfold.runtime.errors import BitfoldError
from bitfold.training.bundled_models import BUNDLED_MODELS
from bitfold.training.fingerprints import NO_FINGERPRINTS, Fingerprints, decode_fingerprints, encode_fingerprints
from bitfold.training.images import compute_checksum
from bitfold.training.leakage import ChecksummedData
from bitfold.training.model import Model
from bitfold.training.outputs import CHECKPOINT_FILE, METRICS_FILE, FileWriter, make_json_writer, publish_files
from bitfold.training.recipe import SOURCE_RUN_KEYS, Recipe
from bitfold.training.source_models import SourceModel, find_source_model

DATA_CHECKSUM_KEY = "data checksum"  # in a checkpoint's settings
TEACHER_DIRECTORY = "teacher"


@dataclass(frozen=True)
class Provenance:
    """What a run has learned from. None means unknown, as in a checkpoint of version 0.3."""

    has_legacy_splits: bool = True
    classes: list[str] | None = None
    # Encoded fingerprints of the training and validation samples, including those of the source runs.
    seen_samples: str = encode_fingerprints(NO_FINGERPRINTS)
    # For each of `SOURCE_RUN_KEYS` that was given: the run's "path", and the "checksum" of its weights if known.
    source_runs: dict[str, dict[str, str]] | None = None


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    settings: dict[str, Any]  # everything that the result depends on
    state: dict[str, Any]
    provenance: Provenance = field(default_factory=Provenance)

    @property
    def best_weights(self) -> dict[str, torch.Tensor]:
        return self.state["best"]

    @property
    def weights_checksum(self) -> str:
        return compute_checksum(*(tensor.numpy() for tensor in self.best_weights.values()))

    @property
    def seen_fingerprints(self) -> Fingerprints:
        return decode_fingerprints(self.provenance.seen_samples, self.path)


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoint_path = path / CHECKPOINT_FILE

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Create the directory, and exclude other runs from it."""
        lock = FileLock(self.path / "run.lock")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except Timeout as error:
            raise BitfoldError(f"Another run is using {self.path}. Wait for it, or give another --run-dir.") from error
        except OSError as error:
            raise BitfoldError(f"Cannot write to {self.path}: {error.strerror}. Give another --run-dir.") from error
        try:
            yield
        finally:
            lock.release()

    def read_checkpoint(self) -> Checkpoint:
        """Read only tensors and plain values, so that the file cannot run code."""
        path = self.checkpoint_path
        if not path.is_file():
            raise BitfoldError(f"There is no {path}. Give the directory of a run of `bitfold train`.")
        try:
            saved = torch.load(path, map_location="cpu", weights_only=True)
            settings, state = dict(saved["settings"]), dict(saved["state"])
            provenance = Provenance(**saved["provenance"]) if "provenance" in saved else self._infer_provenance()
            return Checkpoint(path, settings if "task" in settings else _upgrade_settings(settings), state, provenance)
        except (OSError, EOFError, RuntimeError, LookupError, TypeError, ValueError, pickle.UnpicklingError) as error:
            raise BitfoldError(
                f"{path} is damaged, or is not a bitfold checkpoint. Move it away, or give another --run-dir."
            ) from error

    def find_checkpoint(self, settings: Mapping[str, Any]) -> Checkpoint | None:
        """Return the checkpoint to resume, if any. A setting that did not exist when it was saved is not compared."""
        if not self.checkpoint_path.exists():
            return None
        checkpoint = self.read_checkpoint()
        self.refuse_changes(
            [
                f"{name} was {checkpoint.settings[name]} and is now {value}"
                for name, value in settings.items()
                if checkpoint.settings.get(name, value) != value
            ]
        )
        return checkpoint

    def refuse_changes(self, changes: list[str]) -> None:
        if changes:
            raise BitfoldError(
                f"{self.checkpoint_path} belongs to a run with other settings: {'; '.join(changes)}. "
                "Use those settings to resume it, or give another --run-dir."
            )

    def save_checkpoint(self, settings: dict[str, Any], state: dict[str, Any], provenance: Provenance) -> None:
        # PyTorch reports a failed write as a RuntimeError without its cause, so it serializes to memory.
        buffer = io.BytesIO()
        torch.save({"settings": settings, "state": state, "provenance": asdict(provenance)}, buffer)
        with replace_atomically(self.checkpoint_path) as temporary, temporary.open("wb") as file:
            file.write(buffer.getbuffer())
            file.flush()
            os.fsync(file.fileno())

    def write_metrics(self, metrics: dict[str, Any], plots: Mapping[str, FileWriter] | None = None) -> None:
        publish_files(self.path, {METRICS_FILE: make_json_writer(metrics), **(plots or {})})

    def _infer_provenance(self) -> Provenance:
        """A checkpoint of version 0.3 has no provenance, but the metrics of a finished run have part of it."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            metrics = json.loads((self.path / METRICS_FILE).read_bytes())
            recipe = metrics["recipe"]
            source_runs = {key: {"path": recipe[key]} for key in SOURCE_RUN_KEYS if key in recipe}
            return Provenance(classes=metrics.get("classes"), source_runs=source_runs)
        return Provenance()


@dataclass(frozen=True)
class Run:
    """What a task's `train` function is given."""

    directory: RunDirectory
    console: Console
    load_golden_model: Callable[[Path], Model]  # of a QONNX file

    def load_data[Data: ChecksummedData](self, load: Callable[[bool], Data], recipe: Recipe) -> Data:
        """Call `load`, whose argument says whether to split as version 0.3 did.

        A run of that version keeps its splits. So does a new run that builds on one with the same data, since a new
        split would test it on its source run's training samples.
        """
        with self.console.status("Reading the data"):
            for directory in (self.directory, RunDirectory(self.directory.path / TEACHER_DIRECTORY)):
                if directory.checkpoint_path.exists():
                    return load(directory.read_checkpoint().provenance.has_legacy_splits)
            sources = [read_source_checkpoint(path) for path in recipe.source_runs.values()]
            if checksums := {x.settings.get(DATA_CHECKSUM_KEY) for x in sources if x.provenance.has_legacy_splits}:
                with suppress(BitfoldError):  # data that version 0.3 could not load is not the same data
                    if (data := load(True)).checksum in checksums:
                        return data
            return load(False)


def read_source_checkpoint(source: Path) -> Checkpoint:
    """Return the checkpoint of a run directory, or the equivalent of one for a model file or a bundled model's name."""
    if not (path := find_source_model(source)):
        if not source.exists() and (names := get_close_matches(str(source), BUNDLED_MODELS, n=1)):
            raise BitfoldError(f"There is no run directory {source}. Did you mean the bundled model '{names[0]}'?")
        return RunDirectory(source).read_checkpoint()
    model = SourceModel.read(path)
    weights = {name: torch.tensor(array) for name, array in model.weights.items()}
    provenance = Provenance(False, model.classes or None, model.seen_samples or Provenance.seen_samples)
    return Checkpoint(path, model.settings, {"best": weights}, provenance)


def _upgrade_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Version 0.1 had one task, and stored the bit widths in the network's name."""
    weight_bits, activation_bits = map(int, settings["network"].removeprefix("signs_w").split("a"))
    only_choices = {"task": "signs", "network": "60k", "classes": 10, "normalisation": "batch", "optimizer": "adam"}
    return settings | only_choices | {"weight_bits": weight_bits, "activation_bits": activation_bits}
