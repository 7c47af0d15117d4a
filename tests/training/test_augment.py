import colorsys

import numpy as np
import pytest
import torch

from bitfold.training.augment import apply_thesis_distortions, vary_viewpoint
from bitfold.training.colour_jitter import jitter_colours


def test_augmentation_keeps_integer_values_and_order():
    images = 255 * torch.eye(3).repeat(4, 1).view(12, 3, 1, 1).expand(12, 3, 32, 32)
    changed = vary_viewpoint(images, np.random.default_rng(0))
    assert not torch.equal(changed, images)
    assert torch.equal(changed, changed.byte().float())
    assert changed.mean(dim=(2, 3)).argmax(dim=1).tolist() == [0, 1, 2] * 4


def test_thesis_distortion_strengths_sum_to_one():
    """On flat grey, a rotation does nothing. Each of four strengths that add up to 1 averages a quarter."""
    images = torch.full((8000, 3, 6, 6), 128.0)
    change = (apply_thesis_distortions(images, np.random.default_rng(0)) - images).numpy()
    assert not change[4000:].any()
    shifts, noise = change[:4000].mean(axis=(2, 3)), change[:4000].std(axis=(2, 3), ddof=1).mean(axis=1)
    assert noise.mean() == pytest.approx(255 * 1.25e-3**0.5 / 4, rel=0.05)
    strengths = np.random.default_rng(1).integers(1, 1001, (100_000, 4))
    mean_square = np.mean((strengths[:, 0] / strengths.sum(axis=1)) ** 2)
    brightness, colour = (mean_square * np.var(np.arange(-limit, limit + 1)) for limit in (40, 30))
    np.testing.assert_allclose(np.cov(shifts.T), brightness + colour * np.eye(3), rtol=0.12)
    assert (np.abs(shifts).max(axis=1) / 40 + noise / 9 < 1.2).all()


def test_the_thesis_rotation_averages_a_quarter_of_ten_degrees():
    ramp = (8.0 * torch.arange(32)).expand(2000, 3, 32, 32)
    rotated = apply_thesis_distortions(ramp, np.random.default_rng(0))[:1000, :, 8:24, 10:22].mean(dim=(1, 3)).numpy()
    degrees = np.degrees(np.arcsin(np.polyfit(np.arange(16), rotated.T, 1)[0] / 8))
    assert np.abs(degrees).mean() == pytest.approx(10.24 / 4, rel=0.1)
    assert np.abs(degrees).max() < 20


def test_colour_jitter_preserves_grey_and_limits_hue_rotation():
    images = torch.tensor([[100, 100, 100], [120, 80, 80]]).repeat(100, 1)[..., None, None]
    greys, reds = jitter_colours(images, np.random.default_rng(0)).view(100, 2, 3).transpose(0, 1).numpy()
    degrees = np.array([(360 * colorsys.rgb_to_hsv(*red)[0] + 180) % 360 - 180 for red in reds])

    assert np.ptp(greys, axis=1).max() <= 1 and np.ptp(greys) > 60
    assert -20 < degrees.min() < -5 < 5 < degrees.max() < 20
