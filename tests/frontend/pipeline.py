"""Runs a model through every step of the front end, with every check."""

from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
import pytest

import bitfold.frontend as api
from bitfold.common.checks import Check, Reference, check_against_reference
from bitfold.dataflow.execute import execute_graph
from bitfold.dataflow.graph import Graph, Node
from bitfold.runtime.host import Host
from frontend.builder import Builder

ROOT = Path(__file__).parents[2]


def get_shared_model_path(name: str) -> Path:
    path = ROOT.parent / "shared" / "models" / name
    if not path.is_file():
        pytest.skip(f"the QONNX model zoo's {name} is not in ../shared/models")
    return path


def load_model(model: onnx.ModelProto | Path, **options: Any) -> api.Source:
    if isinstance(model, Path):
        return api.load_source(model, **options)
    with TemporaryDirectory() as directory:
        onnx.save(model, path := Path(directory, "model.onnx"))
        return api.load_source(path, **options)


@dataclass(frozen=True)
class Compiled:
    """`outputs` are the results of the lowered graph and the host for the reference's inputs."""

    source: api.Source
    reference: Reference
    streamlined: api.Streamlined
    graph: Graph
    host: Host
    outputs: tuple[np.ndarray, ...]
    checks: list[Check]

    @property
    def output(self) -> np.ndarray:
        (output,) = self.outputs
        return output

    @property
    def kinds(self) -> list[str]:
        return [type(node).__name__ for node in self.graph.nodes]

    @property
    def passed(self) -> bool:
        """Whether the outputs varied, so that the comparisons are significant."""
        return all(result.status == "passed" for result in self.checks[1:])

    def get_node(self, name: str) -> Node:
        return next(node for node in self.graph.nodes if node.name == name)


def compile_model(model: onnx.ModelProto | Path, inputs: list[np.ndarray] | None = None, **options: Any) -> Compiled:
    source = load_model(model, **options)
    reference = api.Golden(source).compute_reference(inputs or api.generate_stimuli(source, 12, seed=0))
    streamlined = api.streamline(source)
    graph, host = api.lower(streamlined)
    values = execute_graph(graph, host.encode(reference.inputs))
    for tensor in (*graph.inputs, *(node.output for node in graph.nodes)):
        assert tensor.name.isidentifier()
        assert all(value in tensor.levels for value in np.unique(values[tensor.name]).tolist()), tensor
    outputs = host.decode([values[tensor.name] for tensor in graph.outputs])
    checks = [
        api.check_source(source, reference),
        api.check_streamlined(streamlined, reference),
        check_against_reference("lower", "the dataflow graph", reference, values.items(), outputs),
    ]
    return Compiled(source, reference, streamlined, graph, host, outputs, checks)


def compile_samples(net: Builder, *outputs: str, **options: Any) -> Compiled:
    """Compile a hand-built model, and run the samples that it was built with."""
    model = net.build_model(*outputs)
    return compile_model(model, [net.samples[info.name] for info in model.graph.input], **options)


def compile_and_compare_with_qonnx(net: Builder, *outputs: str) -> Compiled:
    """Also compare with qonnx's executor end to end, which requires a model whose float sums are exact."""
    compiled = compile_samples(net, *outputs)
    for name, actual in zip(outputs, compiled.outputs, strict=True):
        np.testing.assert_allclose(actual, net.samples[name], rtol=1e-6)
        assert actual.dtype == net.samples[name].dtype
    return compiled


def draw_integers(*shape: int, low: int = -8, high: int = 7, seed: int = 0) -> np.ndarray:
    return np.random.default_rng([seed, *shape]).integers(low, high + 1, shape).astype(np.float32)


def draw_signs(*shape: int, seed: int = 0) -> np.ndarray:
    return draw_integers(*shape, low=0, high=1, seed=seed) * 2 - 1
