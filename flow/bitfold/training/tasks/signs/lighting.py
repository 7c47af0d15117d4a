"""Random changes of focus, colour and light. All random numbers come from the device, so no step waits for it."""

import math

import torch
from torch import Tensor

from bitfold.training.device import DEVICE

BORDER = 2  # pixels that the blur removes from each side
EXPOSURE, TINT, SATURATION, GAMMA = (0.4, 2.8), (0.8, 1.25), (0.3, 1.6), (0.7, 1.4)
MAX_HUE_DEGREES, MAX_HAZE, MAX_NOISE = 15, 0.8, 3.5
WEAK_FRACTION, DEFOCUSED_FRACTION = 0.35, 0.2
MIN_CONTRAST = 6  # a standard deviation of luma in the image's centre, below which it is not dimmed any further


def draw_uniform(limits: tuple[float, float], *shape: int) -> Tensor:
    return torch.empty(shape, device=DEVICE).uniform_(*limits)


def draw_log_uniform(limits: tuple[float, float], *shape: int) -> Tensor:
    return draw_uniform((math.log(limits[0]), math.log(limits[1])), *shape).exp_()


def draw_mask(probability: float, *shape: int) -> Tensor:
    return torch.rand(shape, device=DEVICE) < probability


def vary_lighting(images: Tensor) -> Tensor:
    """Return integer values 0-255 for RGB values [N, 3, H, W], without `BORDER` pixels on each side."""
    shape = (len(images), 1, 1, 1)
    varied = _vary_focus(images)
    varied = _vary_exposure(_vary_colour(255 * (varied.clamp(min=0) / 255) ** draw_log_uniform(GAMMA, *shape)))
    varied = varied.addcmul_(draw_uniform((0, 1), *shape) ** 2 * MAX_NOISE, torch.randn_like(varied)).clamp_(0, 255)
    strengths = torch.where(draw_mask(WEAK_FRACTION, *shape), draw_uniform((0, 0.5), *shape), 1)
    return _crop_border(images, BORDER).clamp(0, 255).lerp(varied, strengths).round_()


def _vary_focus(images: Tensor) -> Tensor:
    """Sharpen or blur the luma. The chroma is only blurred, as in a JPEG."""
    shape = (len(images), 1, 1, 1)
    blurred = _blur(images)
    defocused, blurred, images = _blur(blurred), _crop_border(blurred, 1), _crop_border(images, BORDER)
    change = torch.where(draw_mask(DEFOCUSED_FRACTION, *shape), defocused, blurred) - images
    luma_change = change.mean(1, keepdim=True)
    luma_softness, chroma_softness = draw_uniform((-1.2, 1), *shape), draw_uniform((0, 1.2), *shape)
    return images + luma_softness * luma_change + chroma_softness * (change - luma_change)


def _vary_colour(images: Tensor) -> Tensor:
    """Scale the chroma, and rotate it about the grey axis."""
    shape = (len(images), 1, 1, 1)
    luma = images.mean(1, keepdim=True)
    angles = draw_uniform((-1, 1), *shape) * math.radians(MAX_HUE_DEGREES)
    saturation = draw_uniform(SATURATION, *shape)
    perpendicular = (images.roll(1, 1) - images.roll(-1, 1)) / math.sqrt(3)
    return luma + (images - luma) * (saturation * angles.cos()) + perpendicular * (saturation * angles.sin())


def _vary_exposure(images: Tensor) -> Tensor:
    """Change the exposure and the white balance, and add tinted haze, as from a windscreen."""
    count, shape = len(images), (len(images), 1, 1, 1)
    centres = _crop_border(images, images.shape[2] // 4).mean(1, keepdim=True)
    contrast, mean = torch.std_mean(centres, (2, 3), keepdim=True)
    min_gain, max_gain = MIN_CONTRAST / contrast.clamp(min=MIN_CONTRAST), 1 + 200 / (mean.clamp(min=0) + 1) ** 1.2
    exposure = draw_log_uniform(EXPOSURE, *shape).clamp(min_gain, max_gain)
    clarity = (1 - MAX_HAZE * draw_uniform((0, 1), *shape) ** 2).maximum((min_gain / exposure).clamp(max=1))
    haze = draw_uniform((30, 190), *shape) * draw_log_uniform((0.88, 1.14), count, 3, 1, 1) * (1 - clarity)
    return torch.addcmul(haze, images, draw_log_uniform(TINT, count, 3, 1, 1) * exposure * clarity)


def _blur(images: Tensor) -> Tensor:
    """Apply a 3x3 binomial filter without padding. On a CPU, sums of slices are faster than `avg_pool2d`."""
    rows = (images[..., :-2, :] + images[..., 2:, :]).add_(images[..., 1:-1, :], alpha=2)
    return (rows[..., :-2] + rows[..., 2:]).add_(rows[..., 1:-1], alpha=2).div_(16)


def _crop_border(images: Tensor, width: int) -> Tensor:
    return images[..., width:-width, width:-width]
