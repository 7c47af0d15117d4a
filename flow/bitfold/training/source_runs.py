"""The earlier runs that a run learns from: its `teacher`, and the run that it takes weights from (`start_from`)."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bitfold.runtime.errors import BitfoldError
from bitfold.training.fingerprints import Fingerprints, encode_fingerprints
from bitfold.training.recipe import SOURCE_RUN_KEYS, Recipe, format_option_name
from bitfold.training.run_directory import (
    DATA_CHECKSUM_KEY,
    Checkpoint,
    Provenance,
    RunDirectory,
    read_source_checkpoint,
)


def create_provenance(
    recipe: Recipe, resumed: Checkpoint | None, classes: Sequence[str], seen: Fingerprints, has_legacy_splits: bool
) -> Provenance:
    """Return the provenance to save. A run counts the samples of its source runs as seen, too."""
    source_runs = resumed.provenance.source_runs if resumed else None
    ancestors = [resumed] if resumed else []
    if source_runs is None:
        source_runs = {}
        for key, path in recipe.source_runs.items():
            source_runs[key] = {"path": str(path)}
            if not resumed or RunDirectory(path).checkpoint_path.exists():  # it may be gone when version 0.3's resumes
                ancestors.append(checkpoint := read_source_checkpoint(path))
                source_runs[key]["checksum"] = checkpoint.weights_checksum
    seen = np.concatenate([seen, *(checkpoint.seen_fingerprints for checkpoint in ancestors)])
    return Provenance(has_legacy_splits, list(classes) or None, encode_fingerprints(seen), source_runs)


def list_source_run_changes(recipe: Recipe, resumed: Checkpoint) -> list[str]:
    """Describe each source run that differs from the one that the checkpoint records. A source run may have moved."""
    recorded_runs = resumed.provenance.source_runs
    if recorded_runs is None:
        return []
    changes = []
    for key in SOURCE_RUN_KEYS:
        recorded, path = recorded_runs.get(key), recipe.source_runs.get(key)
        if path is None:
            is_changed = recorded is not None and key == "teacher"  # initial weights are not needed again
        else:
            is_changed = recorded is None or not _is_same_run(key, recorded, path)
        if is_changed:
            previous = recorded["path"] if recorded else "not given"
            current = f"{path}, with other weights" if path and recorded else path or "not given"
            changes.append(f"{format_option_name(key)} was {previous} and is now {current}")
    return changes


def has_same_classes(checkpoint: Checkpoint, classes: Sequence[str]) -> bool | None:
    """Return whether the run has `classes` in that order, whatever their letter case, or None if that is unknown."""
    recorded = checkpoint.provenance.classes
    return None if recorded is None else [name.lower() for name in recorded] == [name.lower() for name in classes]


def require_teacher_classes(teacher: Checkpoint, classes: Sequence[str], recipe: Recipe, data_checksum: str) -> None:
    directory = teacher.path.parent
    if has_same_classes(teacher, classes) is False:
        raise BitfoldError(
            f"The teacher {directory} has the classes {', '.join(teacher.provenance.classes or ())}, but the data has "
            f"{', '.join(classes)}. Give a teacher with the same classes in the same order, or train one on this data."
        )
    has_same_data = teacher.settings.get(DATA_CHECKSUM_KEY) == data_checksum
    has_same_label_set = "classes" in recipe.settings and teacher.settings.get("classes") == recipe.settings["classes"]
    if teacher.provenance.classes is None and not (has_same_data or has_same_label_set):
        raise BitfoldError(
            f"The teacher {directory} was trained on other data, and does not record its classes. Run its "
            "`bitfold train` command again, which records them, or train a teacher on this data."
        )


def _is_same_run(key: str, recorded: dict[str, str], path: Path) -> bool:
    recorded_directory = RunDirectory(Path(recorded["path"]))
    if key == "start_from" and path == recorded_directory.path:
        return True  # it is not read again, so it may have been deleted or trained further
    if "checksum" in recorded:
        expected = recorded["checksum"]
    elif recorded_directory.checkpoint_path.exists():  # version 0.3 recorded only the path
        expected = recorded_directory.read_checkpoint().weights_checksum
    else:
        return True
    return read_source_checkpoint(path).weights_checksum == expected
