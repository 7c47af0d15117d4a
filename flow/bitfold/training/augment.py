"""Random augmentations of a batch of images.

Each takes and returns integer values 0-255 as float32 [N, 3, H, W]. The batch must be in random order.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

MAX_ROTATION_DEGREES = 10
MAX_ZOOM = 1.12
MAX_SHIFT = 0.06  # of the image's side
MAX_EXPOSURE = 1.6
MAX_TINT = 1.1
MAX_BRIGHTNESS_SHIFT = 10
WARPED_FRACTION = 0.5  # warping blurs, so the rest stay as sharp as the images seen in use

# The sign thesis's equation 3.1.
THESIS_DEGREES, THESIS_BRIGHTNESS, THESIS_COLOUR = 20, 40, 30
THESIS_NOISE_VARIANCE = 1.25e-3  # of values from 0 to 1

Augmentation = Callable[[Tensor, np.random.Generator], Tensor]


def vary_viewpoint(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Rotate, zoom and shift half of the images, and change the exposure, tint and brightness of all."""
    count = len(images)

    def draw_uniform(limit: float, *shape: int) -> Tensor:
        return torch.from_numpy(rng.uniform(-limit, limit, shape)).to(images)

    warped_count = math.ceil(WARPED_FRACTION * count)
    angle = draw_uniform(math.radians(MAX_ROTATION_DEGREES), warped_count)
    zoom = draw_uniform(math.log(MAX_ZOOM), warped_count, 2, 1).exp()
    warped = _warp_images(images[:warped_count], angle, zoom, draw_uniform(2 * MAX_SHIFT, warped_count, 2, 1))
    images = torch.cat([warped, images[warped_count:]])

    gain = (
        draw_uniform(math.log(MAX_EXPOSURE), count, 1, 1, 1) + draw_uniform(math.log(MAX_TINT), count, 3, 1, 1)
    ).exp()
    return (images * gain + draw_uniform(MAX_BRIGHTNESS_SHIFT, count, 1, 1, 1)).round().clamp(0, 255)


def apply_thesis_distortions(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Apply the thesis's equations 3.1 to 3.3 to half of the images: the four distortions' strengths add up to 1."""
    count = len(images) // 2
    draws = rng.integers(1, 1001, (4, count, 1, 1, 1))
    rotation, brightness, colour, noise = draws / draws.sum(axis=0)

    def draw_scaled_integer(strength: np.ndarray, limit: int, channels: int = 1) -> np.ndarray:
        return np.rint(strength * rng.integers(-limit, limit + 1, (count, channels, 1, 1)))

    angle = torch.from_numpy(np.radians(draw_scaled_integer(rotation, THESIS_DEGREES)).ravel()).to(images)
    pixel_noise = 255 * THESIS_NOISE_VARIANCE**0.5 * noise * rng.standard_normal((count, *images.shape[1:]), np.float32)
    change = torch.from_numpy(
        draw_scaled_integer(brightness, THESIS_BRIGHTNESS) + draw_scaled_integer(colour, THESIS_COLOUR, 3) + pixel_noise
    )
    rotated = _warp_images(images[:count], angle, images.new_ones(()), images.new_zeros(count, 2, 1))
    return torch.cat([(rotated + change.to(images)).round().clamp(0, 255), images[count:]])


def mirror_randomly(images: Tensor, rng: np.random.Generator) -> Tensor:
    flipped = torch.from_numpy(rng.random((len(images), 1, 1, 1)) < 0.5).to(images.device)
    return torch.where(flipped, images.flip(3), images)


def _warp_images(images: Tensor, angle: Tensor, zoom: Tensor, shift: Tensor) -> Tensor:
    aspect = images.shape[2] / images.shape[3]  # both axes of the grid span -1 to 1, which would shear a rectangle
    rotation = torch.stack([angle.cos(), -angle.sin() * aspect, angle.sin() / aspect, angle.cos()], dim=1).view(
        -1, 2, 2
    )
    grid = functional.affine_grid(torch.cat([rotation * zoom, shift], dim=2), list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, padding_mode="border", align_corners=False)


AUGMENTATIONS: dict[str, Augmentation] = {
    "viewpoint": vary_viewpoint,
    "mirrored": lambda images, rng: vary_viewpoint(mirror_randomly(images, rng), rng),
    "thesis": apply_thesis_distortions,
    "none": lambda images, _: images,
}
