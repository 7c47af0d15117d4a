"""Pairs a part of the user's file with the operations that the reader made of it, so that both can run on one input."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from onnx import NodeProto

from bitfold.common.checks import MismatchError
from bitfold.frontend import operations as ops
from bitfold.frontend.file_executor import FileExecutor
from bitfold.frontend.golden import Golden
from bitfold.frontend.source import Source
from bitfold.runtime.host import Port

STEP = "export"


@dataclass(frozen=True)
class Region:
    """The file's `nodes`, from its tensors `inputs` to its tensor `output`, and the reader's `operations` for them.

    A region is usually one node. It is several where the reader merges nodes, as in a QCDQ quantizer or a `Pad`
    ahead of a `Conv`. `operands` and `result` are the operations' names for `inputs` and `output`.
    """

    executor: FileExecutor
    source: Source
    nodes: Sequence[NodeProto]
    inputs: Sequence[str]
    output: str
    operations: Sequence[ops.Operation]
    operands: Sequence[str]
    result: str

    @property
    def layer_name(self) -> str:
        """The name that later steps give to the region's layer, or else the name of its last node."""
        layers = (x.name for x in reversed(self.operations) if not isinstance(x, ops.Elementwise | ops.Reshape))
        return next(layers, self.nodes[-1].name or self.output)

    def run_file(self, *batches: np.ndarray, constants: dict[str, np.ndarray] | None = None) -> np.ndarray:
        feeds = dict(zip(self.inputs, batches, strict=True)) | (constants or {})
        return self.executor.run(self.nodes, feeds)[self.output]

    def run_golden(self, batches: Sequence[np.ndarray], result_shape: ops.Shape | None = None) -> np.ndarray:
        """Run the golden model of `operations`. `result_shape` is given if the frames are smaller than the model's."""
        if not self.operations:
            return batches[0]
        operations = [replace(x, shape=result_shape or x.shape) for x in map(_remove_levels, self.operations)]
        inputs = tuple(Port(f"probe{index}", batch.shape[1:]) for index, batch in enumerate(batches))
        names = dict(zip((port.name for port in inputs), self.operands, strict=True)) | {"result": self.result}
        outputs = (Port("result", operations[-1].shape),)
        part = replace(self.source, inputs=inputs, outputs=outputs, operations=tuple(operations), names=names)
        return Golden(part).run(batches)[0]


def _remove_levels(operation: ops.Operation) -> ops.Operation:
    """Probes are not integers, so the golden model must not take an integer input's `Codes` at its word."""
    if not isinstance(operation, ops.Codes):
        return operation
    return ops.Elementwise(
        operation.name, operation.inputs, operation.shape, operation.origin, "mul", np.ones((), np.float32)
    )


class RegionFinder:
    def __init__(self, executor: FileExecutor, source: Source) -> None:
        self._executor, self._source = executor, source
        self._node_indices = {name: index for index, node in enumerate(executor.nodes) for name in node.output}
        self._operation_indices = {operation.name: index for index, operation in enumerate(source.operations)}
        # The file's tensors that each result stands for, in topological order. No-op nodes give a result several.
        self._tensors = defaultdict(list)
        for tensor in (*executor.inputs, *self._node_indices):
            if executor.is_data(tensor) and source.names.get(tensor) in source.shapes:
                self._tensors[source.names[tensor]].append(tensor)

    def list_outputs(self) -> list[str]:
        """Return the file's tensors that end a region, in topological order."""
        names = self._source.names
        return [tensor for tensor in self._node_indices if tensor in self._tensors.get(names.get(tensor, ""), ())]

    def find_region(self, output: str) -> Region:
        """Walk back from `output` in both graphs, as far as the nearest tensors that both have."""
        executor, source = self._executor, self._source
        result, last_node = source.names[output], executor.producers[output]

        def list_data_inputs(tensor: str) -> Sequence[str]:
            return [name for name in executor.producers[tensor].input if executor.is_data(name)]

        if result in map(source.names.get, list_data_inputs(output)):
            inner_results, operands = set[str](), {result}
        else:
            inner_results, operands = _walk_back(
                result, lambda name: source.producers[name].inputs, lambda name: name in self._tensors
            )
        inner_tensors, inputs = _walk_back(
            output, list_data_inputs, lambda name: source.names.get(name) in operands or name in executor.inputs
        )
        # If one input is a no-op's copy of an integer input, the operand is the declaration of that input's range.
        declared = {x.input: name for name in operands if isinstance(x := source.producers.get(name), ops.Codes)}
        names = {tensor: source.names[tensor] for tensor in sorted(inputs)}
        names |= {x: declared[name] for x, name in names.items() if x in executor.inputs and name in declared}
        if set(names.values()) != operands:
            raise MismatchError(STEP, last_node.name or output, f"it does not read the file's tensors {sorted(inputs)}")
        return Region(
            executor,
            source,
            [executor.nodes[index] for index in sorted({self._node_indices[name] for name in inner_tensors})],
            sorted(inputs),
            output,
            [source.producers[name] for name in sorted(inner_results, key=self._operation_indices.__getitem__)],
            list(names.values()),
            result,
        )


def _walk_back(
    start: str, list_inputs: Callable[[str], Iterable[str]], is_boundary: Callable[[str], bool]
) -> tuple[set[str], set[str]]:
    """Return the tensors from `start` back to the boundary, which is excluded, and the tensors on the boundary."""
    inner, boundary, pending = {start}, set(), list(list_inputs(start))
    while pending:
        if is_boundary(name := pending.pop()):
            boundary.add(name)
        elif name not in inner:
            inner.add(name)
            pending += list_inputs(name)
    return inner, boundary
