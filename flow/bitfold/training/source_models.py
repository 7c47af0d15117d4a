"""Reads a QONNX file that `bitfold train` exported, as the `start_from` of a run. It does not import PyTorch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from bitfold.networks import FLOAT_BITS
from bitfold.runtime.classifier.inputs import RECIPE_KEY
from bitfold.runtime.detector import CLASSES_KEY, parse_metadata
from bitfold.runtime.errors import BitfoldError
from bitfold.training.bundled_models import BUNDLED_MODELS, infer_missing_metadata
from bitfold.training.fingerprints import FINGERPRINTS_KEY
from bitfold.training.outputs import CHECKPOINT_FILE

BIT_WIDTH_KEYS = ("weight_bits", "activation_bits")
SCORE_SCALE_TENSOR = "/scale/Constant_output_0"  # `ScoreScale` exports its factor as an unnamed constant


def find_source_model(source: Path) -> Path | None:
    """Return the model file that a `start_from` names, or None if it names a run directory."""
    if source.is_file():
        return source
    return None if (source / CHECKPOINT_FILE).exists() else BUNDLED_MODELS.get(str(source))


@dataclass(frozen=True)
class SourceModel:
    """`weights` has the names of the module's state dict. `seen_samples` are encoded fingerprints."""

    settings: dict[str, Any]
    classes: list[str]
    seen_samples: str
    weights: dict[str, np.ndarray]

    @classmethod
    def read(cls, path: Path) -> Self:
        import onnx  # slow to import, and most recipes do not need it
        from google.protobuf.message import DecodeError

        try:
            model = onnx.load(path, format="protobuf", load_external_data=False)
        except DecodeError:
            model = onnx.ModelProto()
        metadata = infer_missing_metadata(model) | {entry.key: entry.value for entry in model.metadata_props}
        settings = parse_metadata(metadata, RECIPE_KEY, dict)
        if any(settings.get(key, FLOAT_BITS) == FLOAT_BITS for key in BIT_WIDTH_KEYS):
            raise BitfoldError(
                f"--start-from {path} is not a quantized model that `bitfold train` exported. Give such a file, the "
                "name of a bundled model, or the directory of a run."
            )
        is_bundled = path.stem in BUNDLED_MODELS and path.read_bytes() == BUNDLED_MODELS[path.stem].read_bytes()
        if FINGERPRINTS_KEY not in metadata and not is_bundled:
            raise BitfoldError(
                f"--start-from {path} has no record of its training samples, so they could end up in the test set. "
                "Give the directory of its run."
            )

        # The exporter keeps the state dict's names, and writes a repeated tensor as an Identity of its first copy.
        weights = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
        for node in model.graph.node:
            if node.op_type == "Identity" and node.input[0] in weights:
                weights[node.output[0]] = weights[node.input[0]]
        if SCORE_SCALE_TENSOR in weights:
            weights["scale.log_scale"] = np.log(weights[SCORE_SCALE_TENSOR])
        classes, seen_samples = (
            parse_metadata(metadata, CLASSES_KEY, list),
            parse_metadata(metadata, FINGERPRINTS_KEY, str),
        )
        return cls(settings, list(map(str, classes)), seen_samples, weights)
