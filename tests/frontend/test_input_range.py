"""Data on another scale than the first quantizer is refused, and unusual data on the same scale is not."""

import numpy as np
import onnx
import pytest

from bitfold.frontend import load_source
from bitfold.frontend.input_range import require_matching_scale
from bitfold.runtime.errors import InputError
from frontend.builder import Builder

SHAPE = (3, 8, 8)
PIXELS = np.random.default_rng(0).integers(0, 256, (20, *SHAPE)).astype(np.float32)
SPARSE_PIXELS = PIXELS * (np.random.default_rng(1).random(PIXELS.shape) < 0.03)
MEANS, DEVIATIONS = np.reshape([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], (2, 1, 3, 1, 1))

UNIT_MODELS = {
    "8_bit": lambda net, x: net.add_quant(x, 8, 1 / 255, signed=False),
    "2_bit": lambda net, x: net.add_quant(x, 2, 1 / 3, signed=False),
    "clipping": lambda net, x: net.add_quant(x, 4, 0.3 / 15, signed=False),
    "normalized": lambda net, x: net.add_quant(
        net.add_node("Div", net.add_node("Sub", x, MEANS), DEVIATIONS), 8, 2.7 / 128
    ),
    "sign": lambda net, x: net.add_sign(net.add_node("Sub", net.add_node("Mul", x, 2), 1)),
}
RAW_MODELS = {
    "8_bit": lambda net, x: net.add_quant(x, 8, 1, signed=False),
    "divided": lambda net, x: net.add_quant(net.add_node("Div", x, 255), 4, 1 / 15, signed=False),
    "sign": lambda net, x: net.add_sign(net.add_node("Sub", x, 128)),
}


@pytest.fixture
def load_model(tmp_path):
    def load_with_quantizer(quantize, **options):
        net = Builder()
        output = net.add_conv(quantize(net, net.add_input(PIXELS[:1])), np.ones((2, 3, 1, 1)))
        onnx.save(net.build_model(output), tmp_path / "model.onnx")
        return load_source(tmp_path / "model.onnx", **options)

    return load_with_quantizer


def list_valid_batches(maximum):
    noise = np.random.default_rng(2).random(PIXELS.shape)
    pixel_batches = [PIXELS, SPARSE_PIXELS, PIXELS % 3, PIXELS % 12, noise * 6, PIXELS * 1.5, PIXELS[:0]]
    scale_free = [PIXELS * 0, PIXELS * 0 + 255, PIXELS * 0 + 0.5, PIXELS % 2, PIXELS % 2 * 255, PIXELS > 9]
    return [batch * maximum / 255 for batch in pixel_batches] + scale_free


@pytest.mark.parametrize("name", UNIT_MODELS)
def test_model_trained_on_unit_range_refuses_only_raw_pixels(load_model, name):
    source = load_model(UNIT_MODELS[name])
    for batch in list_valid_batches(maximum=1):
        require_matching_scale(source, [batch], "images.npy")
    for batch in (PIXELS, PIXELS.astype(np.uint8), SPARSE_PIXELS, PIXELS[:1]):
        with pytest.raises(InputError, match=r"images.npy: .*'x0' ranges from \d+ to 25\d.* covers .*input_scale"):
            require_matching_scale(source, [batch], "images.npy")


@pytest.mark.parametrize("name", RAW_MODELS)
def test_model_trained_on_raw_pixels_refuses_only_normalized_data(load_model, name):
    source = load_model(RAW_MODELS[name])
    for batch in list_valid_batches(maximum=255):
        require_matching_scale(source, [batch], "images.npy")
    for batch in (PIXELS / 255, SPARSE_PIXELS / 255, (PIXELS / 255 - MEANS) / DEVIATIONS):
        with pytest.raises(InputError, match=r"covers 0 to 25[56]\. Scale the data"):
            require_matching_scale(source, [batch], "images.npy")


def test_integer_data_is_compared_after_input_scale(load_model):
    source = load_model(UNIT_MODELS["normalized"], input_datatype="UINT8", input_scale=1 / 255)
    for batch in (PIXELS, PIXELS % 3):
        require_matching_scale(source, [batch], "images.npy")
    with pytest.raises(InputError, match="Scale the data"):
        require_matching_scale(source, [PIXELS / 255], "images.npy")
    unscaled = load_model(UNIT_MODELS["8_bit"], input_datatype="UINT8", input_scale=1)
    with pytest.raises(InputError, match=r"covers 0 to 1\. Set input_scale"):
        require_matching_scale(unscaled, [PIXELS], "images.npy")


def test_sign_at_zero_accepts_every_scale(load_model):
    source = load_model(lambda net, x: net.add_sign(x))
    for factor in (1e-4, 1, 1e4):
        require_matching_scale(source, [(PIXELS - 100) * factor], "images.npy")


def test_one_bright_frame_in_a_large_dark_batch_passes(load_model):
    batch = np.tile(PIXELS / 255, (200, 1, 1, 1))
    batch[1234, 0, 0, 0] = 200
    require_matching_scale(load_model(RAW_MODELS["8_bit"]), [batch], "images.npy")
