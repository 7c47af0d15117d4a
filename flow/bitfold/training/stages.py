"""Splits a recipe with `stages` into the runs that it consists of.

The recipe's other keys are shared, and a stage overrides them. The last stage is the run that the user asked for. The
others have a `name`, which is their subdirectory, and by which a later stage starts from them or distils from them.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from bitfold.runtime.errors import BitfoldError
from bitfold.training.recipe import SOURCE_RUN_KEYS, normalize_name

STAGES_DIRECTORY = "stages"
MAX_STAGES = 32
# An option does not override a stage's own value of these keys: `--weight-bits 2` must leave a teacher in float.
STRUCTURAL_KEYS = ("weight_bits", "activation_bits", *SOURCE_RUN_KEYS)


class StageFields(NamedTuple):
    name: str  # empty for the last stage
    origin: str  # for messages
    fields: dict[str, Any]
    options: dict[str, Any]
    source_stages: dict[str, str]  # for each of `SOURCE_RUN_KEYS` that names an earlier stage


def get_stage_directory(run_directory: Path, name: str) -> Path:
    return run_directory / STAGES_DIRECTORY / name if name else run_directory


def _normalize_keys(raw_fields: dict[str, Any], origin: str) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in raw_fields.items():
        if fields.setdefault(normalize_name(key), value) is not value:
            raise BitfoldError(f"{origin}: the key '{key}' is given twice, in different spellings. Keep one.")
    return fields


def split_stages(raw_fields: dict[str, Any], options: dict[str, Any], origin: str) -> Iterator[StageFields]:
    """A recipe without `stages` has one stage."""
    shared = _normalize_keys(raw_fields, origin)
    if (stages := shared.pop("stages", None)) is None:
        stages = [{}]
    if not (isinstance(stages, list) and 0 < len(stages) <= MAX_STAGES and all(isinstance(x, dict) for x in stages)):
        raise BitfoldError(f"{origin}: the key 'stages' must be a list of 1 to {MAX_STAGES} objects of recipe keys.")
    stages = [_normalize_keys(stage, origin) for stage in stages]
    names = [normalize_name(str(stage.pop("name", None) or "")) for stage in stages]
    for index, (name, stage) in enumerate(zip(names, stages, strict=True)):
        location, is_last = f"{origin}, stage {index + 1}" if len(stages) > 1 else origin, index == len(stages) - 1
        if not is_last and (not re.fullmatch(r"\w{1,64}", name) or name in names[:index]):
            raise BitfoldError(f"{location} needs a 'name' of letters, digits and _ that no other stage has.")
        sources = {key: normalize_name(str(stage[key])) for key in SOURCE_RUN_KEYS if stage.get(key)}
        if later := [key for key, source in sources.items() if source in names[index:]]:
            raise BitfoldError(f"{location}: the key '{later[0]}' names a stage that has not run yet. Reorder them.")
        yield StageFields(
            "" if is_last else name,
            location,
            shared | stage,
            {key: value for key, value in options.items() if not (key in STRUCTURAL_KEYS and key in stage)},
            {key: source for key, source in sources.items() if source in names},
        )
