"""Compares an exported file's golden model with the module, and words each failure in terms of PyTorch layers."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from brevitas.nn.mixin.base import QuantLayerMixin
from torch import nn

from bitfold.builder.module_export.recording import QuantizerCall, Recording, describe_layer
from bitfold.common.checks import MismatchError
from bitfold.frontend import Golden, Source, generate_stimuli, load_source
from bitfold.frontend.module_comparison import compare_module
from bitfold.frontend.reading import Quantizer
from bitfold.runtime.errors import BitfoldError

MAX_BATCH_VALUES = 2**22  # of the largest tensor, over the frames that are compared at once
STIMULUS_COUNT = 4  # frames that are compared besides the user's


def verify_export(
    module: nn.Module, inputs: Sequence[np.ndarray], path: Path, recording: Recording, tensors: Mapping[int, str]
) -> None:
    """Raise `BitfoldError` unless the file at `path` equals `module` on `inputs`.

    `tensors` gives the file's tensor for each index of `recording.calls` on which an output depends.
    """
    try:
        source = load_source(path)
    except BitfoldError as error:
        raise BitfoldError(f"Cannot export {_find_layer(module, str(error))}. {error}") from None
    if len(source.inputs) != len(inputs):
        raise BitfoldError(
            f"The outputs of {recording.layers[0]} depend on only {len(source.inputs)} of its {len(inputs)} inputs. "
            "Remove the others from forward()."
        )
    by_tensor = {quantizer.output: quantizer for quantizer in source.quantizers}
    calls = [
        (call, _apply_format(by_tensor.get(tensors.get(index, "")), call))
        for index, call in enumerate(recording.calls)
        if call.kind == "activation"
    ]
    golden = Golden(source)
    for batches in _split_frames(source, inputs):
        try:
            compare_module(module, source, golden.compute_reference(batches), [quantizer for _, quantizer in calls])
        except MismatchError as error:
            layer_indices = {quantizer.codes.name: call.layer_index for call, quantizer in calls if quantizer}
            raise BitfoldError(_describe_mismatch(error, source, recording.layers, layer_indices)) from None
        except BitfoldError:
            raise
        except Exception as error:  # the user's code
            raise BitfoldError(
                f"{recording.layers[0]} fails on a batch of {len(batches[0])} frames: {error}. "
                "Make forward() accept any batch size."
            ) from error


def _apply_format(quantizer: Quantizer | None, call: QuantizerCall) -> Quantizer | None:
    """A MultiThreshold gives bare codes, to which the module's quantizer also applies its zero point and scale."""
    if quantizer is None or len(call.nodes) == 1:
        return quantizer
    return replace(quantizer, scale=call.results[1].detach().numpy(), zero=call.results[2].detach().numpy())


def _split_frames(source: Source, inputs: Sequence[np.ndarray]) -> Iterator[Sequence[np.ndarray]]:
    """Yield `inputs` in batches, and then seeded stimuli, which exercise the module even if `inputs` are all zeros."""
    batch_size = source.count_frames_within(MAX_BATCH_VALUES)
    for start in range(0, len(inputs[0]), batch_size):
        yield [batch[start : start + batch_size] for batch in inputs]
    yield generate_stimuli(source, min(STIMULUS_COUNT, batch_size, len(inputs[0])), seed=0)


def _find_layer(module: nn.Module, message: str) -> str:
    """Describe the layer of the ONNX node that `message` names, such as '/features/features.3/Conv'."""
    scope = re.search(r"'/([^']*)/[^/']*'", message)
    name, layer = "", module
    for segment in scope[1].split("/") if scope else ():
        # A segment is the end of a qualified name. The exporter appends _1, _2, ... to those of repeated calls.
        prefix, endings = f"{name}." if name else "", (f".{segment}", "." + re.sub(r"_\d+$", "", segment))
        matches = [
            item for ending in endings for item in module.named_modules()
            if item[0].startswith(prefix) and f".{item[0]}".endswith(ending)
        ]  # fmt: skip
        if not matches or isinstance(layer, QuantLayerMixin):
            break
        name, layer = min(matches, key=lambda item: item[0].count("."))
    return f"layer {describe_layer(name, layer)}" if name else describe_layer(name, layer)


def _describe_mismatch(
    error: MismatchError, source: Source, layers: Sequence[str], layer_indices: Mapping[str, int]
) -> str:
    """`layer_indices` gives the index in `layers` of each quantizer, by the name of its codes."""
    # The quantizers ahead of the failing tensor matched, so the cause is a layer that ran after the earliest of them.
    is_quantizer = error.layer in layer_indices
    pending = [source.producers[error.layer].input if is_quantizer else source.names[error.layer]]
    visited: set[str] = set()
    while pending:
        if (name := pending.pop()) not in visited and name not in layer_indices and name in source.producers:
            pending += source.producers[name].inputs
        visited.add(name)
    first = min((layer_indices[name] + 1 for name in visited if name in layer_indices), default=1)
    last = layer_indices[error.layer] if is_quantizer else len(layers) - 1
    location = f"layer {layers[last]}" if is_quantizer else f"its output '{error.layer}'"
    suspects = ", ".join([*dict.fromkeys(layers[first : last + 1]), f"the forward() of {layers[0]} or of a container"])
    return (
        f"The exported model differs from the module, first at {location}: {error.detail}. The cause is in one of: "
        f"{suspects}. Remove what a trace cannot record there, such as randomness, state, a branch on the data, or a "
        "value that is taken out of a tensor."
    )
