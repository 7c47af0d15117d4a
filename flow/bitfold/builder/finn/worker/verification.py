"""Runs hardware layers in FINN's own Python model of each, and compares them with the golden model."""

from collections.abc import Iterator
from copy import deepcopy

import numpy as np
from finn.util.verification import despecialize_model
from onnx import GraphProto, NodeProto
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.custom_op.registry import getCustomOp

from bitfold.builder.finn.adapt import AdaptedGraph
from bitfold.builder.finn.worker.layers import get_layer_name
from bitfold.common.checks import Check, MismatchError, Reference, check_against_reference
from bitfold.frontend.onnx_files import get_initializers

MAX_BLOCK_COMPARISONS = 2**24


def check_layers(step: str, subject: str, model: ModelWrapper, adapted: AdaptedGraph, reference: Reference) -> Check:
    """Raises `MismatchError` at the first layer that differs, or whose values overflow FINN's type for them."""
    outputs: list[np.ndarray] = []

    def iterate_layers() -> Iterator[tuple[str, np.ndarray]]:
        for name, values in _execute_model(step, despecialize_model(model), adapted.host.encode(reference.inputs)[0]):
            if name == model.graph.output[0].name:
                outputs.extend(adapted.host.decode([values]))
            if name in reference.layers:
                offset = adapted.get_offset(name)
                yield name, 2 * values + offset if offset else values

    return check_against_reference(step, subject, reference, iterate_layers(), outputs)


def _execute_model(step: str, model: ModelWrapper, frames: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each tensor for all the frames. Every tensor has one consumer, so it is dropped once read."""
    constants, live = get_initializers(model.graph), {model.graph.input[0].name: frames.astype(np.float32)}
    for node in model.graph.node:
        inputs = {name: live.pop(name) for name in node.input if name not in constants}
        results = {name: np.empty((len(frames), *model.get_tensor_shape(name)[1:]), np.float32) for name in node.output}
        for index in range(len(frames)):
            frame = slice(index, index + 1)
            context = constants | {name: batch[frame] for name, batch in (inputs | results).items()}
            _execute_node(node, context, model.graph)
            for name, batch in results.items():
                batch[frame] = context[name]
        for name, batch in results.items():
            datatype = model.get_tensor_datatype(name)
            if batch.min() < datatype.min() or batch.max() > datatype.max():
                detail = f"its values, {batch.min():.0f} to {batch.max():.0f}, overflow FINN's type {datatype.name}"
                raise MismatchError(step, get_layer_name(model, node), detail)
            yield name, batch
        live |= results


def _execute_node(node: NodeProto, context: dict[str, np.ndarray], graph: GraphProto) -> None:
    """FINN compares every value with every threshold at once, so a large map goes through a few rows at a time."""
    if node.op_type not in ("MVAU", "Thresholding"):
        getCustomOp(node).execute_node(context, graph)
        return
    source, result = context[node.input[0]], context[node.output[0]]
    threshold_count = context[node.input[-1]].shape[1] if node.input[-1].endswith(".thresholds") else 1
    unit, row_count = (
        getCustomOp(deepcopy(node)),
        max(1, MAX_BLOCK_COMPARISONS // (result[0, 0].size * threshold_count)),
    )
    for row in range(0, result.shape[1], row_count):
        block = np.s_[:, row : row + row_count]
        unit.set_nodeattr("numInputVectors", list(result[block].shape[:3]))
        block_context = context | {node.input[0]: source[block], node.output[0]: result[block]}
        unit.execute_node(block_context, graph)
        result[block] = block_context[node.output[0]]
