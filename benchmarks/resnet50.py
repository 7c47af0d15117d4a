"""Folds a ResNet-50 graph with seeded weights for an Alveo U250, whose block RAM cannot hold 4-bit weights."""

from time import process_time

import numpy as np
import typer
from tables import format_table

from bitfold.common.devices import Device
from bitfold.common.target import Target
from bitfold.dataflow.graph import Add, Conv, Graph, MaxPool, Node, SumPool, Threshold
from bitfold.dataflow.tensors import IntegerRange, Tensor, Window
from bitfold.planner.folding import FoldingOptimizer
from bitfold.planner.search import Search
from bitfold.runtime.errors import BitfoldError

STAGES = ((64, 3), (128, 4), (256, 6), (512, 3))  # (bottleneck channels, blocks)


def create_graph(bits: int) -> Graph:
    random, nodes = np.random.default_rng(0), list[Node]()
    levels, max_weight = IntegerRange(0, 2**bits - 1), 2 ** (bits - 1) - 1

    def add_node(node_type: type[Node], inputs: tuple[Tensor, ...], *arguments: object) -> Tensor:
        nodes.append(node_type(f"{node_type.__name__.lower()}{len(nodes)}", inputs, *arguments))
        return nodes[-1].output

    def add_activation(x: Tensor) -> Tensor:
        steps = np.arange(1, levels.top_code + 1) * random.integers(1, max(2, x.levels.high >> bits), (x.channels, 1))
        return add_node(Threshold, (x,), steps, np.zeros(x.channels, bool), levels)

    def add_conv(x: Tensor, filters: int, kernel: int = 1, stride: int = 1) -> Tensor:
        weights = random.integers(-max_weight, max_weight + 1, (filters, kernel, kernel, x.channels), np.int8)
        return add_node(Conv, (x,), weights, Window((kernel,) * 2, (stride,) * 2, padding=(kernel // 2,) * 4), 1)

    image = Tensor("image", 224, 224, 3, IntegerRange(0, 255))
    x = add_node(MaxPool, (add_activation(add_conv(image, 64, 7, 2)),), Window((3, 3), (2, 2), padding=(1,) * 4))
    for channels, block_count in STAGES:
        for block in range(block_count):
            stride = 2 if block == 0 and channels > 64 else 1
            shortcut = x if block else add_activation(add_conv(x, 4 * channels, 1, stride))
            for arguments in (channels,), (channels, 3, stride), (4 * channels,):
                x = add_activation(add_conv(x, *arguments))
            x = add_activation(add_node(Add, (x, shortcut), np.ones((2, x.channels), np.int64)))
    scores = add_conv(add_activation(add_node(SumPool, (x,), Window((7, 7)), (1,), (1,))), 1000)
    return Graph((image,), tuple(nodes), (scores,))


def main(bits: int = 4, part: str = "xcu250-figd2104-2L-e") -> None:
    optimizer, rows = FoldingOptimizer(Search(create_graph(bits)), Target(Device.from_part(part), 1e8), {}), []
    for target_fps in 100.0, "max":
        start = process_time()
        try:
            _, design = optimizer.fold("auto", target_fps)
        except BitfoldError as error:
            print(error)
            continue
        counts = design.clocks, design.cost.luts, design.cost.bram18, design.cost.dsps, process_time() - start
        rows.append([str(target_fps), *(f"{count:,.0f}" for count in counts)])
    print(format_table(["target_fps", "Cycles", "LUT", "BRAM18", "DSP", "CPU s"], rows))


if __name__ == "__main__":
    typer.run(main)
