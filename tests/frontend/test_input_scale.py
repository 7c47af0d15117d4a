"""With `input_scale`, users pass integers, and the model sees each of them times the scale."""

import numpy as np
import pytest

from bitfold.frontend import Golden, load_source
from bitfold.runtime.errors import BitfoldError
from frontend.builder import Builder
from frontend.pipeline import compile_model, draw_integers, load_model

PIXELS = draw_integers(6, 3, 5, 5, low=0, high=255)

FIRST_LAYERS_FOR_UNIT_RANGE = {
    "8 bits": lambda net, x: net.add_quant(x, 8, 1 / 255, signed=False),
    "2 bits": lambda net, x: net.add_quant(x, 2, 1 / 3, signed=False),
    "normalized": lambda net, x: net.add_quant(
        net.add_node("Div", net.add_node("Sub", x, [[[0.4]], [[0.5]], [[0.6]]]), 0.2), 4, 0.3
    ),
    "sign": lambda net, x: net.add_sign(net.add_node("Sub", net.add_node("Mul", x, 2), 1)),
}


def build_model(first_layer, scale):
    net = Builder()
    y = net.add_conv(first_layer(net, net.add_input(PIXELS * np.float32(scale))), draw_integers(4, 3, 3, 3))
    return net.build_model(y), net.samples[y]


@pytest.mark.parametrize("first_layer", [*FIRST_LAYERS_FOR_UNIT_RANGE.values(), lambda net, x: x])
def test_model_sees_scaled_integers_and_saved_source_keeps_scale(first_layer, tmp_path):
    model, expected = build_model(first_layer, 1 / 255)
    compiled = compile_model(model, [PIXELS], input_datatype="UINT8", input_scale=1 / 255)
    np.testing.assert_allclose(compiled.output, expected, atol=1e-4)
    compiled.source.save(tmp_path / "source.onnx")
    reloaded = load_source(tmp_path / "source.onnx")
    assert reloaded.inputs == compiled.source.inputs
    assert np.array_equal(Golden(reloaded).run([PIXELS])[0], compiled.output)


@pytest.mark.parametrize("name", FIRST_LAYERS_FOR_UNIT_RANGE)
def test_uint8_into_unit_range_is_refused_unless_scale_is_explicit(name):
    model, _ = build_model(FIRST_LAYERS_FOR_UNIT_RANGE[name], 1 / 255)
    with pytest.raises(BitfoldError, match=r"input_datatype UINT8.*Set input_scale.*0\.00392156862745098"):
        load_model(model, input_datatype="UINT8")
    assert load_model(model, input_datatype="UINT8", input_scale=1).inputs[0].levels == (0, 255, 1)


@pytest.mark.parametrize(
    "first_layer",
    [
        lambda net, x: net.add_quant(x, 8),  # clips half of the integers
        lambda net, x: net.add_quant(x, 2, 60, signed=False),
        lambda net, x: net.add_sign(net.add_node("Sub", x, 128)),
    ],
)
def test_model_trained_on_integers_takes_no_scale(first_layer):
    model, expected = build_model(first_layer, 1)
    assert np.array_equal(compile_model(model, [PIXELS], input_datatype="UINT8").output, expected)
    with pytest.raises(BitfoldError, match=r"input_scale 0\.0039.*another scale"):
        load_model(model, input_datatype="UINT8", input_scale=1 / 255)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_scale": 0.5}, "takes floats. Set input_datatype"),
        *(({"input_datatype": "UINT8", "input_scale": x}, "positive number") for x in (0, -1, np.nan, 1e300, 1e-300)),
    ],
)
def test_invalid_scale_is_refused(options, message):
    with pytest.raises(BitfoldError, match=message):
        load_model(build_model(lambda net, x: net.add_quant(x), 1)[0], **options)
