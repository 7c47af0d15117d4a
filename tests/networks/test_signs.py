"""The sign thesis's networks against its tables."""

import numpy as np
import pytest
import torch
from torch import nn

from bitfold.builder.engines import open_engine
from bitfold.networks.boundaries import clear_boundaries
from bitfold.networks.export import export_qonnx
from bitfold.networks.layers import SpatialDropout
from bitfold.networks.plain_block import PlainBlock
from bitfold.networks.precision import FLOAT, Precision
from bitfold.networks.sign_resources import thesis_resources
from bitfold.networks.sign_structures import STRUCTURES
from bitfold.networks.signs import initialize_thesis_weights, sign_network


def list_weights(network):
    return [layer.weight for layer in network.modules() if isinstance(layer, nn.Conv2d)]


def count_weights(structure, classes=10):
    return [matrix.numel() for matrix in list_weights(sign_network(FLOAT, classes, structure))]


@pytest.mark.parametrize(
    ("structure", "layers", "total"),
    [
        ("base", [2_400, 25_600, 51_200, 640], 79_840),
        ("3x3", [2_400, 9_216, 9_216, 18_432, 36_864, 640], 76_768),
        ("50k", [2_400, 512, 4_608, 640, 5_760, 768, 13_824, 2_048, 18_432, 640], 49_632),
    ],
)
def test_weight_counts_match_table_3_2(structure, layers, total):
    assert (count_weights(structure), sum(count_weights(structure))) == (layers, total)


@pytest.mark.parametrize(
    ("structure", "column", "thousands"),
    [
        ("40k", "5x5x24 1x1x12 3x3x32 1x1x16 3x3x32 1x1x16 3x3x64 1x1x32 3x3x64 1x1x10", 40),
        ("50k", "5x5x32 1x1x16 3x3x32 1x1x20 3x3x32 1x1x24 3x3x64 1x1x32 3x3x64 1x1x10", 50),
        ("50k_v2", "5x5x24 1x1x12 3x3x32 1x1x16 3x3x32 1x1x16 3x3x64 1x1x40 3x3x80 1x1x10", 50),
        ("60k", "5x5x40 1x1x20 3x3x48 1x1x24 3x3x48 1x1x24 3x3x64 1x1x32 3x3x64 1x1x10", 60),
        ("100k", "5x5x32 1x1x16 3x3x48 1x1x24 3x3x48 1x1x32 3x3x96 1x1x48 3x3x96 1x1x10", 100),
    ],
)
def test_layer_shapes_match_table_4_1(structure, column, thousands):
    shapes = [matrix.shape for matrix in list_weights(sign_network(FLOAT, 10, structure))]
    assert " ".join(f"{rows}x{columns}x{filters}" for filters, _, rows, columns in shapes) == column
    assert sum(count_weights(structure)) == pytest.approx(1000 * thousands, rel=0.055)


def test_wide_network_has_at_most_half_the_weights_of_cnv():
    assert sum(count_weights("wide", 43)) <= 1_560_000 / 2


@pytest.mark.parametrize("structure", STRUCTURES)
def test_output_shape_matches_table_3_3(structure):
    network = sign_network(FLOAT, 10, structure).to("meta")
    assert network(torch.empty(1, 3, 480, 640, device="meta")).shape == (1, 10, 113, 153)


@pytest.mark.parametrize(
    ("channels", "filters", "luts", "flip_flops", "bram18"),
    [(20, 48, 4_410, 3_729, 40), (24, 48, 5_266, 4_564, 48), (24, 64, 6_824, 5_782, 48), (32, 64, 9_010, 7_967, 64)],
)
def test_resource_model_matches_table_4_8(channels, filters, luts, flip_flops, bram18):
    """The table rounds some figures down, and others to the nearest."""
    assert thesis_resources(channels, filters) == (pytest.approx(luts, abs=1), pytest.approx(flip_flops, abs=1), bram18)


def test_initial_deviation_is_three_quarters_of_he_initialization():
    torch.manual_seed(0)
    network = sign_network(FLOAT, 10, "base")
    initialize_thesis_weights(network)
    for matrix, inputs in zip(list_weights(network), [75, 800, 800, 64], strict=True):
        assert matrix.std().item() == pytest.approx(0.75 / np.sqrt(inputs / 2), rel=0.08)


def test_dropout_divides_by_the_kept_fraction():
    torch.manual_seed(0)
    dropout, ones = SpatialDropout(0.5), torch.ones(400, 5, 2, 2)
    dropped = dropout(ones)
    assert (dropped == dropped[..., :1, :1]).all()
    assert (dropped > 0).float().mean().item() == pytest.approx(0.5, abs=0.04)
    assert set(dropped.mean(dim=(1, 2, 3)).round(decimals=5).tolist()) == {0, 1}  # 0 where all five were dropped
    assert torch.equal(dropout.eval()(ones), ones)


@pytest.mark.parametrize(("rounds_gain", "gain"), [(False, 0.2), (True, 0.25)])
def test_plain_block_is_the_thesis_integer_arithmetic(rounds_gain, gain):
    precision, rng = Precision(1, 8), np.random.default_rng(0)
    signs, pixels, mean = rng.choice([-1, 1], (4, 3)), rng.integers(0, 256, (50, 3)), [90, 80, 100]
    block = PlainBlock(precision.convolution(3, 4, 1), precision, None, mean, rounds_gain).requires_grad_(False)
    block.conv.weight.copy_(torch.tensor(0.2 * signs).view(4, 3, 1, 1))
    block.offset["bias"].fill_(3.07 / 64)

    codes = 64 * block(torch.tensor(pixels).float().view(50, 3, 1, 1)).flatten(1)
    np.testing.assert_array_equal(codes, np.rint((pixels - mean) @ signs.T * gain + 3.07).clip(0, 255))


@pytest.mark.parametrize(
    ("precision", "normalisation"),
    [(FLOAT, "rescale"), (Precision(1, 32), "rescale"), (Precision(1, 8), "shift"), (Precision(1, 1), "rescale")],
)
@torch.no_grad()
def test_network_without_batch_norm_equals_its_export(precision, normalisation, tmp_path):
    torch.manual_seed(0)
    network = sign_network(precision, 10, "base", normalisation=normalisation, mean=(90, 80, 100)).eval()
    initialize_thesis_weights(network)
    for block in (network.conv1, network.conv2, network.conv3):
        block.offset["bias"].normal_(std=0.1)
    images = torch.randint(256, (8, 3, 32, 32)).float()
    trained = network(images)
    clear_boundaries(network)

    torch.testing.assert_close(network(images), trained)
    assert trained.std(dim=0).min() > 0
    if precision.is_quantized:
        export_qonnx(network, [(1, 3, 32, 32)], tmp_path / "model.onnx")
        with open_engine(tmp_path / "model.onnx") as engine:
            torch.testing.assert_close(torch.from_numpy(engine.run([images.numpy()])[0]), trained)
