"""Builds dataflow graphs with random weights, and compares their RTL with the NumPy executor."""

import math
from fractions import Fraction

import numpy as np

from bitfold.dataflow.execute import compute_node
from bitfold.dataflow.graph import Conv, Graph, Threshold
from bitfold.dataflow.tensors import BIPOLAR, Tensor, Window
from bitfold.hardware.stitch import generate_verilog
from bitfold.planner.convolutions import FoldingConstraint
from bitfold.planner.execute import execute_folded
from bitfold.planner.search import Search
from bitfold.simulation.verilator import Harness, Simulator


class RandomNetwork:
    """Verilator takes seconds to compile any design, so a test puts many small cases side by side in one network."""

    def __init__(self, frames=6, seed=0):
        self.frames, self.random = frames, np.random.default_rng(seed)
        self.inputs, self.nodes, self.values, self.constraints = [], [], {}, {}

    def draw_values(self, levels, shape):
        return levels.to_values(self.random.integers(levels.top_code + 1, size=shape))

    def add_input(self, shape, levels=BIPOLAR, values=None):
        tensor = Tensor(f"input{len(self.inputs)}", *shape, levels)
        self.inputs.append(tensor)
        drawn = self.draw_values(levels, (self.frames, *shape))
        drawn[0], drawn[-1] = levels.high, levels.low
        self.values[tensor.name] = drawn if values is None else np.broadcast_to(values, drawn.shape)
        return tensor

    def add_node(self, node_type, inputs, *arguments):
        inputs = tuple(inputs) if isinstance(inputs, list) else (inputs,)
        node = node_type(f"{node_type.__name__.lower()}{len(self.nodes)}", inputs, *arguments)
        self.nodes.append(node)
        self.values[node.name] = compute_node(node, *(self.values[tensor.name] for tensor in inputs))
        return node.output

    def add_conv(self, x, filters, window=None, levels=BIPOLAR, groups=1, pe=None, simd=None, weights=None):
        window = window or Window()
        if weights is None:
            weights = self.draw_values(levels, (filters, *window.kernel, x.channels // groups))
        result = self.add_node(Conv, x, weights, window, groups)
        self.constraints[result.name] = FoldingConstraint(pe, simd)
        return result

    def add_activation(self, x, levels=BIPOLAR):
        """The thresholds are values that occur in `x`, so that the stimuli reach every boundary."""
        observed = self.values[x.name].reshape(-1, x.channels).T
        thresholds = np.sort([self.random.choice(row, levels.top_code) for row in observed], axis=1)
        return self.add_node(Threshold, x, thresholds, self.random.random(x.channels) < 0.3, levels)

    @property
    def graph(self):
        consumed = {tensor for node in self.nodes for tensor in node.inputs}
        return Graph(
            tuple(self.inputs), tuple(self.nodes), tuple(x.output for x in self.nodes if x.output not in consumed)
        )

    def plan_design(self, target_cycles):
        """If `target_cycles` is None, the target is one pixel per cycle on the largest map."""
        search = Search(self.graph)
        return search.plan(target_cycles or search.scan_cycles, self.constraints)

    def create_simulator(self, design, **options):
        return Simulator(generate_verilog(design), Harness.from_design(design, self.graph), **options)

    def verify_design(self, target_cycles=None, stall_seeds=(1, 2), **options):
        """Assert that every stream has the expected values, and the frame period is as estimated. Return the design."""
        graph, design = self.graph, self.plan_design(target_cycles)
        inputs = [self.values[tensor.name] for tensor in graph.inputs]
        for name, values in execute_folded(design, graph, inputs).items():
            np.testing.assert_array_equal(values, self.values[name], err_msg=f"folded {name}")
        simulator, levels = (
            self.create_simulator(design, **options),
            {node.name: node.output.levels for node in graph.nodes},
        )
        for seed in (0, *stall_seeds):
            with simulator.run(inputs, stall_seed=seed, probes=True) as run:
                for name, codes in run.read_probes():
                    np.testing.assert_array_equal(levels[name].to_values(codes), self.values[name], err_msg=name)
                for tensor, values in zip(graph.outputs, run.outputs, strict=True):
                    np.testing.assert_array_equal(values, self.values[tensor.name], err_msg=tensor.name)
                if not seed:
                    # An output that shares a fork with the slowest stage gets its beats in bursts, so it jitters.
                    intervals = np.diff(run.frame_ends)
                    assert design.clocks in intervals[:, -1]
                    assert np.minimum(intervals[:, -1], intervals.mean(1)).max() <= design.clocks
        return design


def create_uniform_thresholds(levels, slopes, starts):
    """Return the Threshold arguments that a scale, a batch norm and a quantizer after a sum amount to."""
    # With floats, some ties would round up and others down, and the thresholds would lie on no line.
    thresholds = [
        [math.ceil(Fraction(start) + step / abs(Fraction(slope))) for step in range(levels.top_code)]
        for slope, start in zip(slopes, starts, strict=True)
    ]
    return np.array(thresholds, np.int64), np.array(slopes) < 0, levels
