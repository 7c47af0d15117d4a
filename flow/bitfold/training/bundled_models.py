"""Resolves the names of the bundled models, and identifies old copies of one that had no metadata."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

from bitfold.common.build_steps import SOURCE_FILE
from bitfold.common.bundled_models import MODELS_DIRECTORY
from bitfold.common.user_files import suggest_name
from bitfold.runtime.classifier.inputs import RECIPE_KEY
from bitfold.runtime.detector import CLASSES_KEY
from bitfold.runtime.driver.interface import INTERFACE_FILE
from bitfold.runtime.errors import BitfoldError
from bitfold.training.sign_data import CLASS_NAMES

if TYPE_CHECKING:
    from onnx import ModelProto

BUNDLED_MODELS = {path.stem: path for path in sorted(MODELS_DIRECTORY.glob("*.onnx"))}


def resolve_model_path(name: Path) -> Path:
    """Return `name` if it is a model file, a build or a package, and otherwise the bundled model of that name."""
    # A project directory may well have the name of the model that it was created from.
    is_model = name.is_file() or any((name / file).exists() for file in (SOURCE_FILE, INTERFACE_FILE))
    if not is_model and str(name) in BUNDLED_MODELS:
        return BUNDLED_MODELS[str(name)]
    if name.exists():
        return name
    if name.suffix or name.name != str(name):
        raise BitfoldError(f"There is no model file at {name}. Check the path.")
    raise BitfoldError(f"'{name}' is neither a path nor a bundled model. {suggest_name(name.name, BUNDLED_MODELS)}")


def infer_missing_metadata(model: ModelProto) -> dict[str, str]:
    """Return the classes and recipe of signs_w1a1 if `model` has its output weights, and otherwise nothing.

    Copies and builds of that file from before 0.4 have no metadata.
    """
    import onnx

    def get_output_weights(model: ModelProto) -> list[bytes]:
        return [tensor.raw_data for tensor in model.graph.initializer if tensor.name == "classifier.weight"]

    if get_output_weights(model) != get_output_weights(onnx.load(BUNDLED_MODELS["signs_w1a1"])):
        return {}
    settings = {"task": "signs", "network": "60k", "weight_bits": 1, "activation_bits": 1}
    return {CLASSES_KEY: json.dumps(CLASS_NAMES), RECIPE_KEY: json.dumps(settings)}
