"""`bitfold predict`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from bitfold.builder.engines import EngineKind
from bitfold.runtime.classifier.help_texts import HELP

MODEL_HELP = "The name of a bundled model, a QONNX file, or the output directory of a build."


class ChannelAxis(StrEnum):
    FIRST = "first"
    LAST = "last"


Classes = Annotated[str | None, Option(metavar="NAMES", help=HELP["classes"])]
Channels = Annotated[ChannelAxis | None, Option(help=HELP["channels"], case_sensitive=False)]
InputScale = Annotated[str | None, Option(metavar="SCALE", help=HELP["input_scale"])]
Mean = Annotated[str | None, Option(metavar="VALUES", help=HELP["mean"])]
Std = Annotated[str | None, Option(metavar="VALUES", help=HELP["std"])]


def predict(
    model: Annotated[Path, Argument(help=MODEL_HELP)],
    files: Annotated[list[Path], Argument(help=HELP["files"], readable=False)],
    on: Annotated[EngineKind, Option(help="The inference engine.", case_sensitive=False)] = EngineKind.GOLDEN,
    top: Annotated[int, Option(help=HELP["top"])] = 3,
    as_json: Annotated[bool, Option("--json", help=HELP["json"])] = False,
    classes: Classes = None,
    threshold: Annotated[float | None, Option(help=HELP["threshold"])] = None,
    channels: Channels = None,
    input_scale: InputScale = None,
    mean: Mean = None,
    std: Std = None,
) -> None:
    """Print the top classes of images or arrays, resized and scaled as in the model's training."""
    from bitfold.runtime.classifier.inputs import InputOptions
    from bitfold.runtime.classifier.run import OutputOptions, PredictionRun
    from bitfold.runtime.classifier.scaling import Scaling
    from bitfold.runtime.detector import parse_class_list
    from bitfold.training.model_loader import find_input_ranges, load_classifier

    input_options = InputOptions(channels, Scaling.parse_options(input_scale, mean, std))
    output_options = OutputOptions(top, as_json, parse_class_list(classes) if classes else None, threshold)
    classifier = load_classifier(model, on)
    with classifier.open(None) as engine:
        ranges = find_input_ranges(classifier.path, engine)
        PredictionRun(engine, classifier.metadata, ranges, input_options, output_options).execute(files)
