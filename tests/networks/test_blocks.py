"""One block against plain NumPy, and its distance from the quantizer's boundaries."""

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import nn

from bitfold.networks.boundaries import clear_boundaries
from bitfold.networks.layers import conv_block
from bitfold.networks.precision import Precision
from bitfold.runtime.errors import BitfoldError

GAMMAS = [1.0, -1.0, 0.0, 0.37, -2.9, 1e-3, 64.0, 1.0]
BETAS = [0.0, 0.0, 0.0, 0.21, 1.3, -0.004, 0.5, 2.0]


def build_block_with_ties(precision, pool=None):
    torch.manual_seed(0)
    block = conv_block(2, len(GAMMAS), 3, precision, pool=pool).eval().requires_grad_(False)
    block.norm.weight.copy_(torch.tensor(GAMMAS))
    block.norm.bias.copy_(torch.tensor(BETAS))
    block.norm.running_mean.copy_(torch.tensor([0, 0, 0, 1.7, -3.1, 0.4, 0, 0]))
    block.norm.running_var.copy_(torch.tensor([1, 1, 1, 9.2, 30.5, 2.2, 1, 16]) - block.norm.eps)
    return block


def list_all_sums(block):
    return (torch.arange(-500.0, 501) * block.sum_step).view(-1, 1, 1, 1).repeat(1, len(GAMMAS), 1, 1)


@pytest.mark.parametrize(("weight_bits", "activation_bits"), [(1, 1), (1, 4), (1, 8), (2, 2), (4, 1), (8, 8)])
def test_block_equals_numpy_in_double_precision(weight_bits, activation_bits):
    block = build_block_with_ties(Precision(weight_bits, activation_bits), nn.MaxPool2d(2))
    clear_boundaries(block)
    rng = np.random.default_rng(0)
    levels = 2**activation_bits
    x = rng.integers(0, levels, (4, 2, 10, 10))
    x = 2.0 * x - 1 if activation_bits == 1 else x * 4 / levels

    latent, half = block.conv.weight.double().numpy(), 2 ** (weight_bits - 1)
    weights = np.where(latent < 0, -1, 1) if weight_bits == 1 else np.round(latent * half) / half
    sums = np.einsum("ncyxij,fcij->nyxf", sliding_window_view(x, (3, 3), axis=(2, 3)), weights)
    y = sums * block.norm.weight.numpy() + block.norm.bias.numpy()
    y = np.where(y < 0, -1, 1) if activation_bits == 1 else np.round(y * levels / 4).clip(0, levels - 1) * 4 / levels
    expected = y.reshape(4, 4, 2, 4, 2, -1).max(axis=(2, 4)).transpose(0, 3, 1, 2)

    np.testing.assert_array_equal(block(torch.from_numpy(x).float()), expected)


def test_clear_boundaries_keeps_every_sign_and_leaves_no_tie():
    block = build_block_with_ties(Precision(1, 1))
    before = block.norm(list_all_sums(block))
    clear_boundaries(block)
    after = block.norm(list_all_sums(block))

    assert (before == 0).any() and not (after == 0).any()
    # A tie under a negative gain included: it was +1, and stays so.
    assert torch.equal(after > 0, before >= 0)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_clear_boundaries_leaves_no_value_half_way_between_codes(bits):
    precision = Precision(1, bits)
    block = build_block_with_ties(precision)
    before = block.norm(list_all_sums(block))
    clear_boundaries(block)
    after = block.norm(list_all_sums(block))

    assert (before / precision.activation_scale % 1 == 0.5).any()
    assert not (after / precision.activation_scale % 1 == 0.5).any()
    torch.testing.assert_close(after, before, rtol=2**-7, atol=precision.activation_scale / 2)


@pytest.mark.parametrize("bits", [1, 4])
def test_training_pools_first_and_gets_the_same_values(bits):
    block = build_block_with_ties(Precision(1, bits), nn.MaxPool2d(2))
    x = torch.randn(4, 2, 10, 10)
    expected = block(x)
    block.train().norm.eval()
    assert torch.equal(block(x), expected)


@pytest.mark.parametrize("bits", [(0, 1), (1, 9)])
def test_unsupported_bit_width_is_refused(bits):
    with pytest.raises(BitfoldError, match="1 to 8 bits"):
        Precision(*bits)
