"""The quantizers' fast path against Brevitas, which the same layers run in eval mode."""

import pytest
import torch

from bitfold.networks.precision import Precision, pixel_quantizer


def compute_values_and_gradient(layer, x, parameter):
    y = layer(x)
    return y, *torch.autograd.grad((y * torch.linspace(1, 2, y.numel()).view_as(y)).sum(), parameter)


@pytest.mark.parametrize("bits", range(1, 9))
def test_fast_activation_equals_brevitas(bits):
    activation = Precision(1, bits).activation()
    ties = torch.cat([torch.arange(-300, 700) / 128, torch.tensor([-0.0, -1e-30, 1e-30])]).requires_grad_()
    fast, fast_gradient = compute_values_and_gradient(activation.train(), ties, ties)
    expected, expected_gradient = compute_values_and_gradient(activation.eval(), ties, ties)

    assert torch.equal(fast, expected)
    low, high, step = activation.grid  # Brevitas passes the gradient for half a step more
    is_comparable = (ties != low) & ((ties < high) | (ties > high + step / 2))
    torch.testing.assert_close(fast_gradient[is_comparable], expected_gradient[is_comparable])


@pytest.mark.parametrize("bits", range(1, 9))
def test_fast_weights_equal_brevitas(bits):
    precision = Precision(bits, 1)
    for layer, shape in ((precision.convolution(1, 600, 1), (1, 1, 1, 1)), (precision.linear(1, 600), (1, 1))):
        layer.weight.data = torch.arange(-300, 300).view_as(layer.weight) / 256
        fast = compute_values_and_gradient(layer.train(), torch.ones(shape), layer.weight)
        torch.testing.assert_close(fast, compute_values_and_gradient(layer.eval(), torch.ones(shape), layer.weight))


def test_fast_pixel_quantizer_equals_brevitas():
    x = torch.arange(-20, 600) / 2
    assert torch.equal(pixel_quantizer().train()(x), pixel_quantizer().eval()(x))


def test_soft_weights_are_a_ramp_only_while_training():
    layer = Precision(1, 1).linear(1, 4)
    layer.weight.data, layer.softness = torch.tensor([[-7.0], [-1], [1], [7]]), 0.5  # an RMS of 5
    assert layer(torch.ones(1)).tolist() == pytest.approx([-1, -0.4, 0.4, 1])
    with torch.inference_mode():
        assert layer.eval()(torch.ones(1)).tolist() == [-1, -1, 1, 1]
