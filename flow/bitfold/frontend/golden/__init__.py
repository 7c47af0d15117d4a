"""The golden model: the source in standard ONNX operators, with its sums on integers, run by ONNX Runtime.

It shares no code with the streamlining that it checks. docs/exactness.md defines it.
"""

import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from bitfold.common.checks import Reference
from bitfold.dataflow.arrays import select_integer_type
from bitfold.frontend.decisions import find_deciding_layers
from bitfold.frontend.golden.builder import IntegerForm
from bitfold.frontend.golden.rules import translate_source
from bitfold.frontend.onnx_files import save_model
from bitfold.frontend.operations import to_nhwc
from bitfold.frontend.source import Source
from bitfold.runtime.host import Port, validate_inputs

CACHED_VALUES = 2**17  # frames run in batches whose largest tensor stays in a core's cache
PARALLEL_VALUES = 2**25  # the same, for all cores together, to bound the memory


class Golden:
    def __init__(self, source: Source) -> None:
        self._source = source
        self.inputs, self.outputs = source.inputs, source.outputs
        self._builder = translate_source(source)
        self._results = [source.names[port.name] for port in source.outputs]

    def save(self, path: Path | str) -> None:
        """Write the model, which takes float32 batches of any length and needs nothing but ONNX Runtime."""
        model = self._builder.build_model(self._results)
        onnx.helper.set_model_props(model, self._source.metadata)
        save_model(model, path)

    def run(self, inputs: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
        """Return the model's outputs for a batch of each of its inputs."""
        return tuple(self._run_session(self._output_session, validate_inputs(self.inputs, inputs), {}))

    def compute_tensors(self, names: Iterable[str], inputs: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        """Return the float values of the operations' tensors `names`."""
        source, results = self._source, {f"{name}/value": name for name in names}
        ports = tuple(Port(port_name, source.shapes[name]) for port_name, name in results.items())
        golden = Golden(replace(source, outputs=ports, names={**source.names, **results}))
        return dict(zip(results.values(), golden.run(inputs), strict=True))

    def compute_reference(self, inputs: Sequence[np.ndarray]) -> Reference:
        """Return the outputs and every intermediate integer tensor."""
        batches, forms = validate_inputs(self.inputs, inputs), self._builder.layers
        session = _create_session(self._builder.build_model(self._results, [form.codes for form in forms.values()]))
        arrays = self._run_session(session, batches, forms)
        count = len(self._results)
        layers = {name: to_nhwc(array) for name, array in zip(forms, arrays[count:], strict=True)}
        outputs = {port.name: array for port, array in zip(self._source.outputs, arrays[:count], strict=True)}
        return Reference(tuple(batches), layers, outputs, tuple(find_deciding_layers(self._source).values()))

    @cached_property
    def _output_session(self) -> onnxruntime.InferenceSession:
        return _create_session(self._builder.build_model(self._results))

    def _run_session(
        self, session: onnxruntime.InferenceSession, batches: list[np.ndarray], layers: dict[str, IntegerForm]
    ) -> list[np.ndarray]:
        frames, step = len(batches[0]), self._source.count_frames_within(CACHED_VALUES)
        results = [np.empty((frames, *port.shape), port.dtype) for port in self._source.outputs]
        results += [
            np.empty((frames, *self._source.shapes[name]), select_integer_type(x.bound)) for name, x in layers.items()
        ]
        output_names = [output.name for output in session.get_outputs()[: len(self._results)]]
        output_names += [form.codes for form in layers.values()]

        def run_batch(start: int) -> None:
            feed = {x.name: batch[start : start + step] for x, batch in zip(session.get_inputs(), batches, strict=True)}
            for result, values in zip(results, session.run(output_names, feed), strict=True):
                result[start : start + step] = values

        with ThreadPoolExecutor(min(os.cpu_count() or 1, self._source.count_frames_within(PARALLEL_VALUES))) as pool:
            list(pool.map(run_batch, range(0, frames, step)))
        return results


def _create_session(model: onnx.ModelProto) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    # Either would retain about twice the memory that a large frame needs.
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
