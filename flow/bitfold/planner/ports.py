"""The stages at the accelerator's ports, which convert between a port's elements and the design's codes."""

import numpy as np

from bitfold.dataflow.tensors import IntegerRange, Tensor
from bitfold.hardware.stage import DataflowStage
from bitfold.hardware.stream import Layout
from bitfold.hardware.units.buffer import Buffer
from bitfold.hardware.units.linear import Affine
from bitfold.planner.stage_list import StageList, StageListBuilder
from bitfold.runtime.driver.packing import Port


def build_input_stages(tensor: Tensor, port: Port) -> StageList:
    layout = Layout.from_whole_pixels(tensor, port.pixels) if port.pixels > 1 else Layout(tensor, port.lanes)
    if (port.origin, port.bits) == (tensor.levels.low, layout.bits):
        return (DataflowStage(tensor.name, (), port=layout),)
    elements = layout.derive(f"{tensor.name}_port", levels=IntegerRange(0, 2**port.bits - 1))
    decoder = _create_affine(elements, tensor.name, tensor.levels, 1, port.origin - tensor.levels.low)
    return (DataflowStage(tensor.name, (), (decoder,), elements),)


def build_output_stages(source: Layout, name: str, port: Port) -> StageList:
    """Return stages that end in the port's FIFO.

    It holds elements of the fewest bits that this training needs, and the port extends them to its own width.
    """
    levels, builder = source.tensor.levels, StageListBuilder(source.name, source, name)

    def convert_lanes(builder: StageListBuilder) -> StageListBuilder:
        return builder.regroup(port.pixels).convert(port.pixels * port.lanes)

    def encode_elements(builder: StageListBuilder) -> StageListBuilder:
        if not port.signed and (port.origin, port.step) == (levels.low, levels.step):
            return builder
        elements = IntegerRange(0, 2 ** port.count_bits(levels.low, levels.high) - 1)
        factor, offset = levels.step // port.step, (levels.low - port.origin) // port.step
        return builder.add_units(_create_affine(builder.end, f"{name}_values", elements, factor, offset))

    # The encoder has an adder for each lane, so it goes on the narrower side of the converter.
    if source.lanes > port.pixels * port.lanes:
        builder = encode_elements(convert_lanes(builder))
    else:
        builder = convert_lanes(encode_elements(builder))
    return builder.add_stage(Buffer.create_fifo(builder.end, f"{name}_fifo")).stages


def _create_affine(source: Layout, name: str, levels: IntegerRange, factor: int, offset: int) -> Affine:
    channels = np.ones(source.tensor.channels, np.int64)
    return Affine((source,), source.derive(name, levels=levels), channels[None] * factor, channels * offset)
