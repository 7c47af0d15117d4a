"""Supported operators in any order, sensible or not, either compile exactly or are refused."""

import numpy as np
import onnx

from bitfold.common.checks import MismatchError
from bitfold.runtime.errors import BitfoldError
from frontend.builder import Builder
from frontend.pipeline import compile_model


def generate_arbitrary_model(seed: int) -> onnx.ModelProto:
    random, net = np.random.default_rng(seed), Builder()

    def choose(*options):
        return options[random.integers(len(options))]

    def draw_constant(x):
        shape = net.get_shape(x)
        size = choose((), (), (shape[0],) + (1,) * (len(shape) - 1), shape[-1:] if random.random() < 0.3 else ())
        return random.choice([0.1, 0.3, 0.5, 1, 2, -0.5, -0.1], size)

    def choose_matching_tensor(x, axes):
        return choose(*(other for other in tensors if net.get_shape(other)[axes] == net.get_shape(x)[axes]))

    def draw_weights(*shape):
        return net.add_quant(random.normal(size=shape), choose(1, 3), choose(0.5, 0.1))

    def quantize(x):
        scale = choose(1, 0.3, 0.1) * 2.0 ** np.round(np.log2(np.abs(net.samples[x]).max() / 4 + 1e-3))
        return net.add_quant(x, choose(1, 3, 4), scale, choose(0, 0, 1), rounding=choose("ROUND", "FLOOR"))

    generic_steps = [
        *[quantize] * 7,
        lambda x: net.add_node(choose("Mul", "Div", "Add"), x, draw_constant(x)),
        lambda x: net.add_node(choose("Relu", "Relu", "Relu", "LeakyRelu", "Tanh", "Neg"), x),
        *[lambda x: net.add_node("Add", x, choose_matching_tensor(x, slice(None)))] * 2,
        lambda x: net.add_node("Concat", x, choose_matching_tensor(x, slice(1, None)), axis=1),
        lambda x: net.add_node(choose("Flatten", "Flatten", "Softmax"), x, axis=1),
        lambda x: net.add_node(choose("HardSwish", "Abs", "Sigmoid"), x),
        lambda x: net.add_node(choose("Mul", "Max"), x, choose_matching_tensor(x, slice(None))),
        lambda x: net.add_node("Gather", x, random.integers(net.get_shape(x)[0], size=2), axis=1),
        lambda x: net.add_node("ReduceSum", x, np.array([choose(1, -1)])),
        lambda x: net.add_node("Slice", x, *np.array([choose([0, 99, -1, 2], [-2, 99, -1, 1], [-1, -99, 1, -1])]).T),
    ]
    window = {"kernel_shape": [2, 2], "pads": [1, 0, 0, 1]}
    map_steps = [
        *[lambda x: net.add_node("Conv", x, draw_weights(2, net.get_shape(x)[0], 2, 2), **window)] * 2,
        *[lambda x: net.add_node("Conv", x, draw_weights(2, net.get_shape(x)[0], 1, 1))] * 2,
        lambda x: net.add_node("MaxPool", x, **window),
        lambda x: net.add_node("AveragePool", x, count_include_pad=choose(0, 1), **window),
        lambda x: net.add_node("GlobalAveragePool", x),
        lambda x: net.add_node("Pad", x, np.array([0, 0, 0, 1, 0, 0, 0, 0])),
        lambda x: net.add_node("Pad", x, np.array([0, choose(0, 1), 0, 1, 0, 0, 1, 0]), choose(0, 1, -0.3)),
        lambda x: net.add_node("Pad", x, np.array([0, 0, 1, 0, 0, 0, 0, 1]), mode="edge"),
        lambda x: net.add_node("Concat", x, choose_matching_tensor(x, slice(None)), axis=choose(2, 3)),
        lambda x: net.add_node("Resize", x, "", [1, 1, 2, 1]),
        lambda x: net.add_node("Transpose", x, perm=choose([0, 2, 3, 1], [0, 3, 1, 2], [0, 1, 3, 2])),
    ]
    vector_steps = [
        *[lambda x: net.add_node("MatMul", x, draw_weights(net.get_shape(x)[0], 4))] * 3,
        lambda x: net.add_node("Reshape", x, np.array([0, -1, 1, 1])),
    ]
    tensors = [net.add_input(random.integers(-8, 8, (4, 2, 3, 2)), choose("INT4", "INT4", None))]
    for _ in range(random.integers(3, 14)):
        x = choose(*tensors[-2:], *tensors[-1:] * 3)
        tensors.append(choose(*generic_steps, *(map_steps if len(net.get_shape(x)) > 1 else vector_steps))(x))
    return net.build_model(choose(tensors[-1], tensors[-1], net.add_node("ArgMax", tensors[-1], axis=1)))


def test_arbitrary_model_is_exact_or_refused():
    exact_count = 0
    for seed in [*range(150), 399, 836, 1041]:  # the last three have aliased operands or axes of length 1
        try:
            exact_count += compile_model(generate_arbitrary_model(seed)).passed
        except MismatchError:
            raise
        except BitfoldError as error:
            assert str(error).startswith(("Cannot compile", "The model has no quantizers")), seed
    assert exact_count > 60
