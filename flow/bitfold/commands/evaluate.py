"""`bitfold evaluate`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from bitfold.builder.engines import EngineKind
from bitfold.commands.options import split_values
from bitfold.commands.predict import MODEL_HELP, Channels, Classes, InputScale, Mean, Std
from bitfold.commands.train import Assignments, Gtsdb, Gtsrb
from bitfold.common.user_files import suggest_name
from bitfold.runtime.errors import BitfoldError

DATA_HELP = "A directory of images for each class, a .npy or .npz file of frames, or the data of the recipe's task."
LABELS_HELP = "A .npy or .npz file of class indices, one-hot rows or names."
ENGINES_HELP = f"The inference engine: {', '.join(EngineKind)}. Several, comma-separated, are compared."


def evaluate(
    target: Annotated[Path, Argument(help=MODEL_HELP)],
    data: Annotated[Path | None, Option(help=DATA_HELP)] = None,
    labels: Annotated[Path | None, Option(help=LABELS_HELP, show_default="those in the .npz of --data")] = None,
    gtsrb: Gtsrb = None,
    gtsdb: Gtsdb = None,
    on: Annotated[list[str] | None, Option(metavar="ENGINES", help=ENGINES_HELP, show_default="golden")] = None,
    limit: Annotated[int | None, Option(help="Take only this many test images, evenly spaced.")] = None,
    output_dir: Annotated[
        Path | None, Option(help="Where the metrics and plots go.", show_default="runs/NAME_on_golden")
    ] = None,
    recipe: Annotated[str | None, Option(help="Chooses the task.", show_default="the model's own")] = None,
    assignments: Assignments = None,
    classes: Classes = None,
    channels: Channels = None,
    input_scale: InputScale = None,
    mean: Mean = None,
    std: Std = None,
) -> None:
    """Evaluate a model on test data: accuracy, accuracy of each class and confusion matrix, as numbers and plots.

    Samples that the model was trained on are skipped. --labels, and the options from --classes on, are for arrays.
    """
    from bitfold.runtime.classifier.array_files import is_array_file
    from bitfold.runtime.classifier.inputs import InputOptions
    from bitfold.runtime.classifier.scaling import Scaling
    from bitfold.runtime.detector import parse_class_list
    from bitfold.training.array_evaluation import ArrayData, evaluate_arrays
    from bitfold.training.bundled_models import resolve_model_path
    from bitfold.training.model_loader import load_classifier, load_model
    from bitfold.training.recipe import ClassifierRecipe
    from bitfold.training.tasks import load_model_recipe, load_recipe

    engines, path = _parse_engines(on), resolve_model_path(target)
    has_arrays = data is not None and is_array_file(data)
    model, *comparisons = ((load_classifier if has_arrays else load_model)(path, engine) for engine in engines)
    model = replace(model, comparisons=comparisons)
    output_directory = output_dir or Path("runs", f"{path.resolve().stem}_on_{'_'.join(engines)}")
    if data and has_arrays:
        _refuse_options("does not apply to arrays", gtsrb=gtsrb, gtsdb=gtsdb, recipe=recipe, set=assignments)
        input_options = InputOptions(channels, Scaling.parse_options(input_scale, mean, std))
        names = parse_class_list(classes) if classes else None
        evaluate_arrays(model, ArrayData(data, labels, input_options, names, limit), output_directory)
        return

    array_options = {"labels": labels, "classes": classes, "channels": channels, "input_scale": input_scale}
    _refuse_options("needs a .npy or .npz file as --data", **array_options, mean=mean, std=std)
    options = {"data": data, "gtsrb": gtsrb, "gtsdb": gtsdb, "limit": limit}
    if recipe:
        task, settings = load_recipe(recipe, options, assignments or ())
    else:
        task, settings = load_model_recipe(model, options, assignments or ())
    if comparisons and not isinstance(settings, ClassifierRecipe):
        raise BitfoldError(f"Engines are compared for classifiers, not for the task '{settings.task}'. Give one --on.")
    task.evaluate(settings, model, output_directory)


def _parse_engines(values: list[str] | None) -> list[EngineKind]:
    names = split_values([value.lower() for value in values or []]) or [EngineKind.GOLDEN]
    if unknown := [name for name in names if name not in EngineKind]:
        raise BitfoldError(f"--on '{unknown[0]}' is not an engine. {suggest_name(unknown[0], EngineKind)}")
    return list(map(EngineKind, names))


def _refuse_options(reason: str, **options: Any) -> None:
    if given := [name for name, value in options.items() if value]:
        raise BitfoldError(f"--{given[0].replace('_', '-')} {reason}. Remove it, or change --data.")
