"""An engine for a file of standard ONNX operators, on ONNX Runtime, which is imported only when one is opened."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import import_module
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from .errors import DriverError
from .host import Port, validate_inputs
from .python_version import require_python_version

GOLDEN_GRAPH = "golden"  # the name of a golden model's graph, which an optimizer's fusions would make inexact
BLOCK_VALUES = 2**15  # of input for each run, so that a long batch takes no more memory than a short one
LOG_SEVERITY_FATAL = 4
INPUT_TYPES = {"tensor(float)": "float32", "tensor(double)": "float64", "tensor(float16)": "float16"}
INTEGER_TYPES = {f"tensor({name})": name for name in ("uint8", "int8", "uint16", "int16")}


class OnnxEngine:
    """Frames are on axis 0, whose length the file may fix or leave dynamic. `input_shape`, batch included, gives the
    other dynamic axes of every input. `metadata` is the file's own.
    """

    def __init__(self, path: Path | str, input_shape: Sequence[int] | None = None, threads: int = 1) -> None:
        require_python_version("bitfold's ONNX engine")
        self._path = Path(path)
        self._session = _open_session(self._path, threads, is_optimized=False)
        if self._session.get_modelmeta().graph_name != GOLDEN_GRAPH:
            self._session = _open_session(self._path, threads, is_optimized=True)
        self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map
        declared = self._session.get_inputs()
        if not declared or not all(value.shape for value in declared):
            raise DriverError(f"{path} must have inputs with frames on axis 0. Export it again with a batch axis.")
        self.inputs = [self._create_input_port(value, input_shape) for value in declared]
        self._fixed_batch_size = next((value.shape[0] for value in declared if _is_fixed(value.shape[0])), None)
        self._block_frames = self._fixed_batch_size or max(
            1, BLOCK_VALUES // sum(prod(port.shape) for port in self.inputs)
        )

        # A file need not declare its outputs' shapes.
        frames = self._fixed_batch_size or 1
        results = self._run_session([np.zeros((frames, *port.shape)) for port in self.inputs])
        self.outputs = []
        for index, value in enumerate(self._session.get_outputs()):
            if not isinstance(results[index], np.ndarray) or results[index].shape[:1] != (frames,):
                raise DriverError(f"{path}: the output '{value.name}' has no frames on axis 0. Export it with them.")
            self.outputs.append(Port(value.name, results[index].shape[1:], results[index].dtype.name))

    def run(self, inputs: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
        batches = validate_inputs(self.inputs, inputs)
        frames = len(batches[0])
        results = [np.empty((frames, *port.shape), port.dtype) for port in self.outputs]
        for start in range(0, frames, self._block_frames):
            parts = [batch[start : start + self._block_frames] for batch in batches]
            frame_count = len(parts[0])
            if self._fixed_batch_size and frame_count < self._fixed_batch_size:
                parts = [np.resize(part, (self._fixed_batch_size, *part.shape[1:])) for part in parts]
            for index, values in enumerate(self._run_session(parts)):
                results[index][start : start + frame_count] = values[:frame_count]
        return tuple(results)

    def _run_session(self, parts: Sequence[np.ndarray]) -> list[np.ndarray]:
        feed = {port.name: parts[index].astype(port.dtype, copy=False) for index, port in enumerate(self.inputs)}
        try:
            return self._session.run(None, feed)
        except Exception as error:  # ONNX Runtime's errors have no base class of their own
            shapes = ", ".join(str(list(part.shape)) for part in parts)
            raise DriverError(f"{self._path} does not run on {shapes}: {error}. Check the input's shape.") from None

    def _create_input_port(self, value: Any, input_shape: Sequence[int] | None) -> Port:
        declared, subject = list(value.shape[1:]), f"{self._path}: the input '{value.name}'"
        shape = list(input_shape[1:]) if input_shape else declared
        if not all(map(_is_fixed, shape)):
            raise DriverError(f"{subject} has dynamic axes, {value.shape}. Give an input shape.")
        if len(shape) != len(declared) or any(_is_fixed(size) and size != shape[i] for i, size in enumerate(declared)):
            raise DriverError(f"{subject} takes frames of {declared}, not {shape}. Export the model for that size.")
        if dtype := INTEGER_TYPES.get(value.type):
            return Port(value.name, tuple(shape), dtype, (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max), 1))
        if value.type not in INPUT_TYPES:
            raise DriverError(f"{subject} is a {value.type}. Export it with floats, or integers of at most 16 bits.")
        return Port(value.name, tuple(shape), INPUT_TYPES[value.type])


def _is_fixed(size: object) -> bool:
    return isinstance(size, int) and size > 0


def _open_session(path: Path, threads: int, is_optimized: bool) -> Any:
    try:
        onnxruntime = import_module("onnxruntime")
    except ImportError as error:
        raise DriverError(f"Cannot import ONNX Runtime ({error}). Run `pip install onnxruntime`.") from None
    if not path.is_file():
        raise DriverError(f"There is no model file at {path}. Check the path.")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = LOG_SEVERITY_FATAL  # otherwise it prints each error that it raises
    if not is_optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    except Exception as error:
        if "Quant(" in str(error):
            raise DriverError(
                f"{path} is QONNX, whose quantizers ONNX Runtime lacks. Give a build's models/golden.onnx instead."
            ) from None
        raise DriverError(f"ONNX Runtime cannot load {path}: {error} Export it again, as standard ONNX.") from None
