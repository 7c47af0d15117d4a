"""The first check of a build: the golden model against the user's file, and against the PyTorch module behind it.

The file's nodes run in `FileExecutor`, which shares no code with the reader. They are compared in two ways:

1. The whole graph runs on a few frames of the reference. This checks the wiring and the golden model's integer sums.
   It accepts a code that is within float error of a quantizer's step, so it cannot see a wrong rule for ties.
2. Each node runs on probes of its own (probes.py). These accept no difference in a quantizer, reach every weight,
   and so also confirm the constants from which the first comparison derives its float error.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from bitfold.common.checks import Check, MismatchError, Reference
from bitfold.frontend.comparison import Comparison
from bitfold.frontend.file_executor import FileExecutor, NodeExecutionError
from bitfold.frontend.probes import probe_quantizer, probe_region
from bitfold.frontend.regions import STEP, Region, RegionFinder
from bitfold.frontend.source import Source
from bitfold.frontend.tidy import make_invalid_node_error

if TYPE_CHECKING:
    import torch

MAX_FRAME_COUNT = 4
MAX_BATCH_VALUES = 2**21  # of the largest tensor, over all frames


def check_source(source: Source, reference: Reference) -> Check:
    """Compare the golden model with the nodes of the user's file. Raise `MismatchError` at the first difference."""
    frames = _select_frames(source, reference)
    comparison = Comparison(source, frames)
    try:
        executor = FileExecutor(source.original, source.input_scale, source.unsigned_quantizers)
        finder = RegionFinder(executor, source)
        regions = {tensor: finder.find_region(tensor) for tensor in finder.list_outputs()}
        _compare_graph(executor, source, regions, frames, comparison)
        random, quantizer_outputs = np.random.default_rng(0), {quantizer.output for quantizer in source.quantizers}
        for tensor, region in regions.items():
            if tensor in quantizer_outputs:
                probe_quantizer(region)
            else:
                probe_region(region, random)
    except NodeExecutionError as error:
        raise make_invalid_node_error(error.node, error.shapes, error.reason) from error
    return comparison.summarize("qonnx's executor", reference.has_varying_outputs)


def check_torch(module: torch.nn.Module, source: Source, reference: Reference) -> Check:
    """Compare the golden model with the Brevitas module from which `source` was exported."""
    from bitfold.frontend.module_comparison import compare_module  # imports PyTorch

    frames = _select_frames(source, reference)
    return compare_module(module, source, frames, source.quantizers).summarize("PyTorch", reference.has_varying_outputs)


def _select_frames(source: Source, reference: Reference) -> Reference:
    return reference[: min(MAX_FRAME_COUNT, source.count_frames_within(MAX_BATCH_VALUES))]


def _compare_graph(
    executor: FileExecutor, source: Source, regions: Mapping[str, Region], frames: Reference, comparison: Comparison
) -> None:
    quantizers = {quantizer.output: quantizer for quantizer in source.quantizers if quantizer.output in regions}
    # A quantizer runs as a whole region, from the region's input. Other nodes run singly, if something reads them.
    needed, schedule = set(executor.outputs), []
    for node in reversed(executor.nodes):
        if needed.intersection(node.output):
            reads = regions[node.output[0]].inputs if node.output[0] in quantizers else node.input
            schedule.append((node, set(reads) - needed))  # with the tensors that it is the last to read
            needed.update(reads)

    batches = zip(executor.inputs, source.inputs, frames.inputs, strict=True)
    values = {name: batch.astype(port.dtype) for name, port, batch in batches}
    executor.dtypes |= {name: batch.dtype for name, batch in values.items()}
    for node, released in reversed(schedule):
        if quantizer := quantizers.get(node.output[0]):
            region = regions[quantizer.output]
            # Only a sign that is constant as the file has it may be read as an unsigned quantizer.
            if quantizer.output in source.unsigned_quantizers and values[region.inputs[0]].min() < 0:
                raise MismatchError(STEP, quantizer.codes.name, "the file's BipolarQuant gets negative inputs")
            shape = quantizer.codes.shape
            parameter_shape = executor.get_parameter_shape(region.nodes, shape)
            chunk_axis = next((axis for axis, size in enumerate(shape, 1) if size > 16 * parameter_shape[axis - 1]), 0)
            values[region.output] = comparison.compare_quantizer(
                quantizer, region.run_file, values[region.inputs[0]], region.operands[0], chunk_axis
            )
        else:
            values |= executor.run([node], values)
        for name in released:
            values.pop(name, None)
    comparison.compare_outputs([values[name] for name in executor.outputs if executor.is_data(name)])
