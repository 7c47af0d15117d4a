"""Exports the bundled networks with Brevitas's own exporter. `bitfold.api.export_model` also checks its file."""

import json
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx
import torch
from brevitas import export
from torch import nn

from bitfold.runtime.atomic_files import write_atomically


def export_qonnx(
    module: nn.Module, input_shapes: Sequence[Sequence[int]], path: Path, metadata: Mapping[str, object] | None = None
) -> None:
    """Write `module`, as it computes in eval mode, to one self-contained file. `metadata`'s values become JSON."""
    names = ["image"] if len(input_shapes) == 1 else [f"image_{index}" for index in range(len(input_shapes))]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the tracer warns about each constant and about its own deprecation
        model = export.export_qonnx(
            module,
            args=tuple(torch.zeros(*shape) for shape in input_shapes),
            input_names=names,
            output_names=["scores"],
            opset_version=13,
            dynamo=False,
            keep_initializers_as_inputs=False,
        )
    onnx.helper.strip_doc_string(model)  # these hold stack traces, with the paths of the exporting machine
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in (metadata or {}).items()})
    write_atomically(path, model.SerializeToString())
