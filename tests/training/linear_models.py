"""Tiny linear classifiers as QONNX files, each with the same function in NumPy."""

import json

import numpy as np
import onnx

from frontend.builder import Builder

CLASSES = ["cat", "Dog", "hot dog", "bus"]


def save_classifier(path, shape=(3, 6, 8), scale=1, signed=False, metadata=None, tail=None, classes=CLASSES):
    """The input quantizer has 8 bits of `scale`. Return a function from its integer codes to the scores."""
    rng, builder = np.random.default_rng(0), Builder()
    weights = rng.choice([-1, 1], (np.prod(shape), len(CLASSES)))
    weights[1::2] = -weights[::2][: len(weights) // 2]  # so that no class wins by the mean brightness
    codes = builder.add_quant(builder.add_input(np.zeros((1, *shape))), 8, scale, signed=signed)
    scores = builder.add_node(
        "MatMul", builder.add_node("Flatten", codes), builder.add_sign(weights.astype(float), 1 / 512)
    )
    model = builder.build_model(tail(builder, scores) if tail else scores)
    fields = ({"bitfold.classes": classes} if classes else {}) | (metadata or {})
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in fields.items()})
    onnx.save(model, path)
    return lambda codes: np.reshape(codes, (-1, len(weights))).astype(int) @ weights * scale / 512


def make_pixels(*shape, seed=0):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)
