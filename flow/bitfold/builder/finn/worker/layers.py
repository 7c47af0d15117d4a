"""FINN's transformations, from the adapted graph to its hardware layers. Tensors keep their names throughout."""

import logging

import numpy as np
from finn.transformation.fpgadataflow.convert_to_hw.binary_matrix_vector_activation import (
    InferBinaryMatrixVectorActivation,
)
from finn.transformation.fpgadataflow.convert_to_hw.concat import InferConcatLayer
from finn.transformation.fpgadataflow.convert_to_hw.conv_inp_gen import InferConvInpGen
from finn.transformation.fpgadataflow.convert_to_hw.duplicate_streams import InferDuplicateStreamsLayer
from finn.transformation.fpgadataflow.convert_to_hw.elementwise_binary_operation import InferElementwiseBinaryOperation
from finn.transformation.fpgadataflow.convert_to_hw.pool import InferPool
from finn.transformation.fpgadataflow.convert_to_hw.quantized_matrix_vector_activation import (
    InferQuantizedMatrixVectorActivation,
)
from finn.transformation.fpgadataflow.convert_to_hw.reshape import InferReshape
from finn.transformation.fpgadataflow.convert_to_hw.thresholding import InferThresholdingLayer
from finn.transformation.fpgadataflow.convert_to_hw.upsample import InferUpsample
from finn.transformation.fpgadataflow.convert_to_hw.vector_vector_activation import InferVectorVectorActivation
from finn.transformation.fpgadataflow.minimize_accumulator_width import MinimizeAccumulatorWidth
from finn.transformation.streamline.round_thresholds import RoundAndClipThresholds
from finn.util.logging import log
from onnx import NodeProto, helper
from qonnx.core.data_layout import NHWC
from qonnx.core.datatype import DataType
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.custom_op.registry import getCustomOp
from qonnx.transformation.base import Transformation
from qonnx.transformation.infer_datatypes import InferDataTypes

from bitfold.builder.finn.adapt import AdaptedGraph, make_refusal, select_value_type
from bitfold.frontend.onnx_files import QONNX_DOMAIN
from bitfold.frontend.streamlining.finn_export import export_finn_onnx

HARDWARE_DOMAIN = "finn.custom_op.fpgadataflow"
log.setLevel(logging.ERROR)  # FINN warns of every type that it narrows


def infer_hardware_layers(adapted: AdaptedGraph) -> ModelWrapper:
    """Return FINN's layers, not yet HLS or RTL, with their final types."""
    model = ModelWrapper(export_finn_onnx(adapted.graph))
    model.model.opset_import.append(helper.make_opsetid(HARDWARE_DOMAIN, 1))
    _set_types(model, adapted)
    for node in model.graph.node:
        _canonicalize_node(model, node, adapted)
    model = _apply_transformations(
        model,
        InferPool(),  # first, as FINN cannot infer the shape of a pool with uneven padding
        InferBinaryMatrixVectorActivation(),
        InferQuantizedMatrixVectorActivation(),
        InferVectorVectorActivation(),
        InferThresholdingLayer(),
        InferConvInpGen(),
        InferUpsample(),
        InferConcatLayer(),
        InferElementwiseBinaryOperation(),
        InferReshape(),
        InferDuplicateStreamsLayer(),
    )
    for node in model.graph.node:
        if node.domain != HARDWARE_DOMAIN:
            raise make_refusal(
                get_layer_name(model, node), f"FINN has no hardware for its {node.op_type}", "Remove that layer"
            )
    model = _apply_transformations(model, MinimizeAccumulatorWidth())
    for node in model.get_nodes_by_op_type("MVAU"):
        _widen_xnor_accumulator(node)
    return _apply_transformations(model, InferDataTypes(), RoundAndClipThresholds()).cleanup()


def get_layer_name(model: ModelWrapper, node: NodeProto) -> str:
    """Return bitfold's name for the layer that one of FINN's nodes is part of."""
    if node.op_type.startswith("DuplicateStreams"):
        return f"{node.input[0]}_fork"
    if node.op_type.startswith(("MVAU", "VVAU")):
        return node.input[1].split(".")[0]
    if node.op_type.startswith(("FMPadding", "ConvolutionInputGenerator")):
        return get_layer_name(model, model.find_consumer(node.output[0]))
    return node.output[0].split(".")[0]


def _apply_transformations(model: ModelWrapper, *transformations: Transformation) -> ModelWrapper:
    for transformation in transformations:
        model = model.transform(transformation, make_deepcopy=False, cleanup=False)
    return model


def _set_types(model: ModelWrapper, adapted: AdaptedGraph) -> None:
    """Only bits and +1/-1 weights keep a one-bit type.

    These types are final: FINN's MinimizeWeightBitWidth would type weights of -1 and 0 as +1/-1.
    """
    bits = adapted.bits | {f"{name}.weights" for name in adapted.xnor}
    for node in model.graph.node:
        if node.op_type in ("Im2Col", "Pad") and node.input[0] in bits:
            bits.add(node.output[0])
    for name in [entry.tensor_name for entry in model.graph.quantization_annotation]:
        datatype = model.get_tensor_datatype(name)
        if name in bits:
            model.set_tensor_datatype(name, DataType["BINARY"])
        elif not (name.endswith(".weights") and datatype == DataType["BIPOLAR"]):
            model.set_tensor_datatype(name, DataType[select_value_type(int(datatype.min()), int(datatype.max()))])


def _canonicalize_node(model: ModelWrapper, node: NodeProto, adapted: AdaptedGraph) -> None:
    """Write a node in the one form that FINN's transformations match."""
    source, result = node.input[0], node.output[0]
    for name in (source, result):
        model.set_tensor_layout(name, NHWC)
    match node.op_type:
        case "MatMul" if node.name in adapted.xnor:
            node.op_type, node.domain = "XnorPopcountMatMul", QONNX_DOMAIN
        case "MultiThreshold":
            getCustomOp(node).set_nodeattr("out_dtype", model.get_tensor_datatype(result).name)
        case "Reshape":
            model.set_initializer(node.input[1], np.array(model.get_tensor_shape(result)))
        case "Sum":  # of one operand
            node.op_type = "Mul"
            node.input.append(f"{result}.one")
            model.set_initializer(node.input[1], np.ones(1, np.float32))
            model.set_tensor_datatype(node.input[1], DataType[select_value_type(1, 1)])
        case "Pad":
            _, height, width, channels = model.get_tensor_shape(source)
            attributes = {
                "ImgDim": [height, width],
                "Padding": model.get_initializer(node.input[1])[[1, 2, 5, 6]].tolist(),
                "NumChannels": channels,
                "SIMD": channels,
                "inputDataType": model.get_tensor_datatype(source).name,
                "backend": "fpgadataflow",
            }
            node.CopyFrom(
                helper.make_node("FMPadding", [source], [result], result, domain=HARDWARE_DOMAIN, **attributes)
            )


def _widen_xnor_accumulator(node: NodeProto) -> None:
    """FINN sizes an XNOR layer's accumulator for a sum of +1/-1 weights, which can be half the count of matches."""
    unit = getCustomOp(node)
    if unit.get_nodeattr("binaryXnorMode"):
        bits = unit.get_nodeattr("MW").bit_length()
        if unit.get_nodeattr("noActivation"):  # it is the output, whose values FINN pads to whole bytes
            bits += -bits % 8
            unit.set_nodeattr("outputDataType", f"UINT{bits}")
        unit.set_nodeattr("accDataType", f"UINT{bits}")
