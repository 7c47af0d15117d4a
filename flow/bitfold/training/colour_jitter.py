"""The fire-module thesis's augmentation of colour. It names the four changes; their sizes are our choice."""

import math

import numpy as np
import torch
from torch import Tensor

MAX_HUE_DEGREES = 10
MAX_SATURATION = 1.5
MAX_CONTRAST = 1.5
MAX_BRIGHTNESS = 1.6
_TO_YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])


def jitter_colours(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Randomize the hue, saturation, contrast and brightness of each of [N, 3, H, W]. Returns integer values 0-255."""
    count = len(images)
    limits = np.log([MAX_SATURATION, MAX_CONTRAST, MAX_BRIGHTNESS])
    saturation, contrast, brightness = np.exp(rng.uniform(-limits, limits, (count, 3))).T
    chroma_gain = saturation * np.exp(1j * math.radians(MAX_HUE_DEGREES) * rng.uniform(-1, 1, count))
    in_yiq = np.zeros((count, 3, 3))
    in_yiq[:, 0, 0] = 1
    in_yiq[:, 1:, 1:] = np.array(
        [[chroma_gain.real, -chroma_gain.imag], [chroma_gain.imag, chroma_gain.real]]
    ).transpose(2, 0, 1)
    mixing = np.linalg.inv(_TO_YIQ) @ in_yiq @ _TO_YIQ * (contrast * brightness)[:, None, None]

    values = images.float().flatten(2)
    offset = values.mean((1, 2)) * torch.from_numpy((1 - contrast) * brightness).to(values)
    mixed = torch.baddbmm(offset[:, None, None], torch.from_numpy(mixing).to(values), values)
    return mixed.round_().clamp_(0, 255).view(images.shape)
