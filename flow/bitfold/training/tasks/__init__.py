"""The tasks of `bitfold train` and `bitfold evaluate`. A task's module is imported only when it is named.

The module holds `Recipe`, a subclass of `recipe.Recipe`, and the two functions of `Task`. A module that is added to
this directory is found by its name. The bundled recipes are the JSON files in ../recipes.
"""

import json
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

from bitfold.common.user_files import read_json_object, suggest_name
from bitfold.runtime.errors import BitfoldError
from bitfold.training.bundled_models import BUNDLED_MODELS
from bitfold.training.model import Model
from bitfold.training.outputs import CHECKPOINT_FILE
from bitfold.training.recipe import Recipe, normalize_name
from bitfold.training.stages import StageFields, get_stage_directory, split_stages

if TYPE_CHECKING:
    from bitfold.training.run_directory import Run

_PUBLICATION_TASKS = {
    "cifar10": "fire.classifier_task",
    "objects": "fire.detector_task",
    "rgbd": "rgbd.task",
    "sign_detector": "signs.detector_task",
    "signs": "signs.classifier_task",
}
_PUBLICATIONS = {module.partition(".")[0] for module in _PUBLICATION_TASKS.values()}
TASK_MODULES = {x.name: x.name for x in iter_modules(__path__) if x.name not in _PUBLICATIONS} | _PUBLICATION_TASKS
BUNDLED_RECIPES = {path.stem: path for path in sorted(Path(__file__).parents[1].glob("recipes/*.json"))}


class Task(Protocol):
    Recipe: type[Recipe]

    def train(self, recipe: Any, run: Run, /) -> None:
        """Start or resume the run, and leave the exported model and its metrics in the run directory."""

    def evaluate(self, recipe: Any, model: Model, output_directory: Path, /) -> None:
        """Evaluate a model on the test data. Print the metrics, and write them to `output_directory`."""


class Stage(NamedTuple):
    """One run of a recipe. `name` and `source_stages` are those of `StageFields`."""

    name: str
    recipe: Recipe
    source_stages: dict[str, str]
    task: Task

    def resolve_recipe(self, run_directory: Path) -> Recipe:
        """Return the recipe with the directory of each earlier stage that it names."""
        paths = {key: get_stage_directory(run_directory, name) for key, name in self.source_stages.items()}
        return self.recipe.model_copy(update=paths)


def load_stages(source: str, options: dict[str, Any], assignments: Iterable[str] = ()) -> list[Stage]:
    """Load a recipe file, a bundled recipe or a task's defaults. `options` and KEY=VALUE `assignments` override it."""
    is_file = source.lower().endswith((".json", ".yaml", ".yml"))
    if path := Path(source) if is_file else BUNDLED_RECIPES.get(normalize_name(source)):
        return _create_stages(read_json_object(path), source, options, assignments, path.parent)
    if normalize_name(source) in TASK_MODULES:
        return _create_stages({"task": source}, source, options, assignments)
    remedy = suggest_name(source, sorted({*BUNDLED_RECIPES, *TASK_MODULES}))
    raise BitfoldError(f"'{source}' is neither a bundled recipe nor a .json file. {remedy}")


def load_recipe(source: str, options: dict[str, Any], assignments: Iterable[str] = ()) -> tuple[Task, Recipe]:
    """Return the last stage of `load_stages`."""
    stage = load_stages(source, options, assignments)[-1]
    return stage.task, stage.recipe


def load_model_recipe(model: Model, options: dict[str, Any], assignments: Iterable[str]) -> tuple[Task, Recipe]:
    """Load the recipe in a model's metadata. A model without one is a classifier of signs, or of `data`'s classes."""
    fields = model.recipe_settings or {"task": "signs"}
    if options.get("data") and fields.get("task") == "signs":
        fields = {"task": "images"}
    stage = _create_stages(fields, str(model.path), options, assignments)[-1]
    return stage.task, stage.recipe


def _create_stages(
    raw_fields: dict[str, Any],
    origin: str,
    options: dict[str, Any],
    assignments: Iterable[str],
    base_directory: Path = Path(),
) -> list[Stage]:
    """Paths in `raw_fields` are relative to `base_directory`."""
    options = {key: value for key, value in options.items() if value is not None}
    options |= dict(map(_parse_assignment, assignments))
    return [_create_stage(stage, base_directory) for stage in split_stages(raw_fields, options, origin)]


def _create_stage(stage: StageFields, base_directory: Path) -> Stage:
    _, origin, fields, options, source_stages = stage
    fields["task"] = name = normalize_name(str(options.pop("task", fields.get("task") or "")))
    if name not in TASK_MODULES:
        problem = f"the task '{name}' is unknown" if name else "the key 'task' is missing"
        raise BitfoldError(f"{origin}: {problem}. {suggest_name(name, sorted(TASK_MODULES))}")
    task = cast(Task, import_module(f"{__name__}.{TASK_MODULES[name]}"))
    for key in task.Recipe.list_path_keys():
        if key in source_stages:  # until `resolve_recipe`, so that validation does not take the name for a model
            fields[key] = get_stage_directory(Path(), source_stages[key])
        elif isinstance(fields.get(key), str):
            name = fields[key].strip()
            path = base_directory / Path(name).expanduser()
            is_bundled = key == "start_from" and name in BUNDLED_MODELS and not (path / CHECKPOINT_FILE).exists()
            fields[key] = Path(name) if is_bundled else path
    return Stage(stage.name, task.Recipe.from_fields(fields, options, origin), source_stages, task)


def _parse_assignment(assignment: str) -> tuple[str, Any]:
    key, separator, value = assignment.partition("=")
    if not separator:
        raise BitfoldError(f"--set is '{assignment}'. Give KEY=VALUE, such as --set epochs=10.")
    try:
        parsed = json.loads(value)
    except ValueError, RecursionError:
        parsed = value
    # A number stays a string, since the key may be a path or a name; pydantic converts it for a numeric key.
    return normalize_name(key), value if type(parsed) in (int, float) else parsed
