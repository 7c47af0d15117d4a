"""The folding search, restricted to what FINN accepts and costed by FINN's own estimates.

PE divides a layer's filters, and SIMD its window. A SIMD that does not divide the input channels needs the window
generator to emit whole windows. FINN's estimates miss the wide converter that follows it, so that is a last resort.
Pools and the other layers get the fewest lanes that keep up.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import product
from math import gcd
from pathlib import Path
from typing import Any
from unittest.mock import patch

from finn.custom_op.fpgadataflow.rtl import convolutioninputgenerator_rtl
from finn.interface.settings import FINNSettings
from finn.util.exception import FINNError
from onnx import NodeProto
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.custom_op.registry import getCustomOp

from bitfold.builder.finn.adapt import make_refusal
from bitfold.builder.finn.job import FoldedLayer, NodeAttributes
from bitfold.builder.finn.worker.layers import get_layer_name
from bitfold.common.resources import CostWeights, ResourceLimits, Resources
from bitfold.dataflow.graph import Graph
from bitfold.hardware.design import Plan
from bitfold.planner.convolutions import FoldingConstraint
from bitfold.planner.folding import UnsupportedFoldingError
from bitfold.planner.folding_file import get_finn_names, require_legal_value
from bitfold.planner.port_formats import Ports
from bitfold.planner.search import Search
from bitfold.planner.stage_list import list_divisors

WINDOW_GENERATOR = "ConvolutionInputGenerator_rtl"
MAX_HLS_FOLDS = 1024  # of a matrix's inputs; FINN refuses more only when it generates code


class FinnSearch:
    """Each layer is chosen alone, as FINN's estimates leave out the converters between layers."""

    def __init__(self, graph: Graph, model: ModelWrapper, part: str) -> None:
        search = Search(graph)
        self.fused_convs, self.scan_cycles = search.fused_convs, search.scan_cycles
        self.port_selector = search.port_selector
        self._model, self._part = model, part
        nodes = defaultdict(list)
        for node in model.graph.node:
            nodes[get_layer_name(model, node)].append(node)
        self._nodes = {node.name: node for node in model.graph.node}
        self._candidates = {name: self._estimate_candidates(name, members) for name, members in nodes.items()}

    def with_ports(self, ports: Ports) -> FinnSearch:
        """FINN's ports follow from its first and last layers."""
        return self

    def plan(
        self,
        target_cycles: int,
        constraints: Mapping[str, FoldingConstraint],
        limits: ResourceLimits,
        quick: bool,
        cost_weights: CostWeights,
    ) -> Plan[FoldedLayer]:
        """FINN sizes its own FIFOs, and its estimates are too rough to trade one resource for another."""
        return Plan(
            tuple(
                self._select_cheapest(name, target_cycles, constraints.get(name, FoldingConstraint()))
                for name in self._candidates
            )
        )

    def require_legal_folding(self, constraints: Mapping[str, FoldingConstraint], path: Path) -> None:
        for name, finn_name in get_finn_names(self.fused_convs).items():
            origin = f"{path}: with the back end 'finn_hls', {finn_name} (layer '{name}')"
            pe, simd = constraints[name].pe, constraints[name].simd
            require_legal_value(origin, "SIMD", simd, sorted({layer.simd for layer in self._candidates[name]}))
            matching = self._filter_candidates(name, FoldingConstraint(simd=simd))
            require_legal_value(origin, "PE", pe, sorted({layer.pe for layer in matching}))

    def set_attributes(self, node_attributes: NodeAttributes) -> None:
        """Set them in the model that the constructor was given."""
        for name, attributes in node_attributes.items():
            unit = getCustomOp(self._nodes[name])
            for attribute, value in attributes.items():
                unit.set_nodeattr(attribute, value)

    def _filter_candidates(self, name: str, constraint: FoldingConstraint) -> list[FoldedLayer]:
        return [
            x for x in self._candidates[name] if constraint.pe in (None, x.pe) and constraint.simd in (None, x.simd)
        ]

    def _select_cheapest(self, name: str, target_cycles: int, constraint: FoldingConstraint) -> FoldedLayer:
        def get_sort_key(candidate: FoldedLayer) -> tuple[float, ...]:
            cycles_per_pixel = (
                max(candidate.cycles_per_pixel, constraint.cycles_per_pixel) if constraint.cycles_per_pixel else 0
            )
            whole_windows = any(attributes.get("parallel_window") for attributes in candidate.attributes.values())
            return (
                max(candidate.cycles_per_frame, target_cycles),
                cycles_per_pixel,
                whole_windows,
                candidate.cost.weighted_cost,
                candidate.pe * candidate.simd,
            )

        if candidates := self._filter_candidates(name, constraint):
            return min(candidates, key=get_sort_key)
        folding = f"PE {constraint.pe} and SIMD {constraint.simd}"
        reason = f"filter_element needs {folding}, which is wider than FINN's streams can be"
        raise UnsupportedFoldingError(str(make_refusal(name, reason, "Set folding to auto")))

    def _estimate_candidates(self, name: str, nodes: list[NodeProto]) -> list[FoldedLayer]:
        candidates, first_error = [], ""
        _, rows, columns, _ = self._model.get_tensor_shape(nodes[-1].output[0])
        estimate = cache(self._estimate_node)
        for pe, simd, node_attributes in self._enumerate_foldings(nodes):
            try:
                estimates = [estimate(node, **attributes) for node, attributes in node_attributes.items()]
            except (AssertionError, ValueError, FINNError) as error:  # which is how FINN's nodes refuse attributes
                first_error = first_error or " ".join(str(error).split()).rstrip(".")
                continue
            cycles, costs = zip(*estimates, strict=True)
            cycles_per_pixel = cycles[-1] // (rows * columns)
            candidates.append(
                FoldedLayer(name, node_attributes, pe, simd, max(cycles), cycles_per_pixel, sum(costs, Resources()))
            )
        if not candidates:
            raise make_refusal(
                name, f"FINN accepts no folding of it ({first_error})", "Change that layer's window or stride"
            )
        return candidates

    def _enumerate_foldings(self, nodes: list[NodeProto]) -> Iterator[tuple[int, int, NodeAttributes]]:
        *upstream_nodes, last = nodes
        streams = (name for node in nodes for name in node.input if self._model.get_initializer(name) is None)
        channels = gcd(*(self._model.get_tensor_shape(name)[-1] for name in streams))
        if not last.op_type.startswith("MVAU"):
            for lanes in list_divisors(channels):
                yield lanes, 1, {node.name: {_get_lanes_attribute(node): lanes} for node in nodes}
            return
        inputs, filters = self._model.get_tensor_shape(last.input[1])
        simds = [simd for simd in list_divisors(inputs) if simd * MAX_HLS_FOLDS >= inputs]
        generator = next((node.name for node in upstream_nodes if node.op_type == WINDOW_GENERATOR), None)
        for simd, whole_windows in product(simds, (0, 1) if generator else (0,)):
            if channels % simd and not whole_windows:
                continue
            upstream_attributes: NodeAttributes = {
                node.name: {"SIMD": channels if whole_windows else simd} for node in upstream_nodes
            }
            if generator:
                upstream_attributes[generator]["parallel_window"] = whole_windows
            for pe, memory in product(list_divisors(filters), ("auto", "distributed")):
                yield pe, simd, upstream_attributes | {last.name: {"PE": pe, "SIMD": simd, "ram_style": memory}}

    def _estimate_node(self, name: str, **attributes: Any) -> tuple[int, Resources]:
        """Raises what FINN would raise when it generates the node's code."""
        self.set_attributes({name: attributes})
        node, part = self._nodes[name], self._part
        unit = getCustomOp(node)
        if node.op_type.endswith("_hls"):
            unit.get_ap_int_max_w()
        elif node.op_type == WINDOW_GENERATOR:
            # This only looks up a template's path. FINN's global node_attributes would write to the user's home.
            with patch.object(convolutioninputgenerator_rtl, "get_settings", FINNSettings):
                getattr(unit, f"prepare_codegen_{unit.select_impl_style()}")()
        cost = Resources(
            int(unit.lut_estimation(part)), int(unit.bram_estimation(part)), int(unit.dsp_estimation(part))
        )
        return int(unit.get_exp_cycles()), cost


def _get_lanes_attribute(node: NodeProto) -> str:
    return "PE" if "PE" in getCustomOp(node).get_nodeattr_types() else "SIMD"
