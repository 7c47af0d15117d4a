"""Opens a model file, a build or a deployment package as a detector."""

import json
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

from bitfold.builder.engines import EngineKind
from bitfold.common.bundled_models import MODELS_DIRECTORY
from bitfold.runtime.detector import CLASSES_KEY, Detector
from bitfold.training.model_loader import load_model
from bitfold.training.sign_data import CLASS_NAMES

DEFAULT_DETECTOR = MODELS_DIRECTORY / "sign_detector.onnx"


def open_detector(
    target: Path | str = DEFAULT_DETECTOR, on: EngineKind = EngineKind.GOLDEN, **settings: Any
) -> AbstractContextManager[Detector]:
    """`target` and `on` are as for `open_engine`, and `settings` override those in the model's metadata.

    The classes default to the sign network's ten.
    """
    model = load_model(Path(target), on)
    return replace(model, metadata={CLASSES_KEY: json.dumps(CLASS_NAMES)} | model.metadata).open_detector(**settings)
