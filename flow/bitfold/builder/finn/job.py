"""The request to the FINN worker process, its response, and the call between them.

Both sides run the same bitfold source, so they exchange pickles, in a private temporary directory.
"""

import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import bitfold
from bitfold.builder.finn.adapt import AdaptedGraph
from bitfold.builder.finn.environment import find_finn_python
from bitfold.common import process
from bitfold.common.checks import Check, Reference
from bitfold.common.resources import Resources
from bitfold.common.target import Target
from bitfold.dataflow.graph import Graph
from bitfold.hardware.design import Plan
from bitfold.planner.convolutions import FoldingConstraint
from bitfold.runtime.errors import BitfoldError

REQUEST_FILE, RESPONSE_FILE = "request.pickle", "response.pickle"

type NodeAttributes = dict[str, dict[str, Any]]  # by node name, as in FINN's folding file


@dataclass(frozen=True)
class FoldedLayer:
    """One folding of a layer's FINN nodes. The folding optimizer treats it as a stage."""

    layer: str
    attributes: NodeAttributes
    pe: int
    simd: int
    cycles_per_frame: int
    cycles_per_pixel: int  # of its last node
    cost: Resources


@dataclass(frozen=True)
class FinnJob:
    graph: Graph
    adapted: AdaptedGraph
    reference: Reference
    target: Target
    part: str
    strategy: str | None
    target_fps: float | str | None
    folding_path: Path | None
    constraints: Mapping[str, FoldingConstraint]


@dataclass(frozen=True)
class FinnResult:
    """The models are serialized ONNX: FINN's abstract hardware layers, and its folded HLS and RTL layers."""

    strategy: str
    design: Plan[FoldedLayer]
    hardware_model: bytes
    folded_model: bytes
    checks: list[Check]


@dataclass(frozen=True)
class FinnFailure:
    """A `BitfoldError` by its parts. Pickle would call a subclass's constructor with the message as its argument."""

    error_type: type[BitfoldError]
    message: str
    attributes: dict[str, Any]

    def to_error(self) -> BitfoldError:
        error = self.error_type.__new__(self.error_type, self.message)
        vars(error).update(self.attributes)
        return error


def run_job(job: FinnJob) -> FinnResult:
    """Run `job` in FINN's environment, and raise the error that it raised there."""
    with TemporaryDirectory(prefix="bitfold-") as name:
        directory = Path(name)
        # `python -m` finds this link. PYTHONPATH would also expose this environment's newer libraries to FINN.
        (directory / "bitfold").symlink_to(Path(bitfold.__file__).parent)
        (directory / REQUEST_FILE).write_bytes(pickle.dumps(job))
        process.run_program("FINN", [find_finn_python(), "-E", "-s", "-m", f"{__package__}.worker"], directory)
        response: FinnResult | FinnFailure = pickle.loads((directory / RESPONSE_FILE).read_bytes())
    if isinstance(response, FinnFailure):
        raise response.to_error()
    return response
