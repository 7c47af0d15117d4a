"""Optimizers, and the schedules that set their learning rates."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from bitfold.networks.straight_through import WeightedLayer
from bitfold.training.muon import Muon
from bitfold.training.recipe import Recipe

WARM_UP_FRACTION = 0.05
INITIAL_SOFTNESS = 2.0

# Step-size control, from the sign thesis's sections 3.2.2.1 and 3.2.2.3. It lowered the band by hand, at each plateau.
INITIAL_BAND = (1e-3, 1e-2)
BAND_DECAY = 1 / 20  # over the whole run
DECREASE_FACTOR, INCREASE_FACTOR = 0.85, 1.15

_OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {
    "adam": partial(torch.optim.Adam, fused=True),
    "rmsprop": partial(torch.optim.RMSprop, foreach=True),
    "sgd": partial(torch.optim.SGD, momentum=0.9, nesterov=True, fused=True),
}


def make_optimizer(network: nn.Module, recipe: Recipe) -> Optimizer:
    """Under step-size control, each layer is a group: its weight matrix, then the vectors that follow it."""
    if recipe.optimizer == "muon":
        return Muon(network.parameters(), recipe.learning_rate)
    groups: list[list[Tensor]] = []
    for weights in network.parameters():
        if not groups or (recipe.schedule == "step_size_control" and weights.ndim > 1):
            groups.append([])
        groups[-1].append(weights)
    return _OPTIMIZERS[recipe.optimizer]([{"params": group} for group in groups], lr=recipe.learning_rate)


class Schedule:
    """Steps an optimizer. Create it before the optimizer's state is restored: it records each group's peak rate."""

    def __init__(self, optimizer: Optimizer, recipe: Recipe) -> None:
        self._optimizer, self._recipe = optimizer, recipe
        self._peaks = [group["lr"] for group in optimizer.param_groups]

    @torch.no_grad()
    def step(self, progress: float) -> None:
        for group, peak in zip(self._optimizer.param_groups, self._peaks, strict=True):
            if self._recipe.schedule == "one_cycle":
                group["lr"] = peak * compute_one_cycle_factor(progress)
            if self._recipe.weight_decay:
                for matrix in (weights for weights in group["params"] if weights.ndim > 1 and weights.requires_grad):
                    matrix.mul_(1 - group["lr"] * self._recipe.weight_decay)
        if self._recipe.schedule == "step_size_control":
            self._take_controlled_step(*(limit * BAND_DECAY**progress for limit in INITIAL_BAND))
        else:
            self._optimizer.step()

    def _take_controlled_step(self, lower: float, upper: float) -> None:
        """Adjust each layer's rate so that |step| / |weights| stays between the limits."""
        groups = self._optimizer.param_groups
        before = [group["params"][0].clone() for group in groups]
        self._optimizer.step()
        for group, old in zip(groups, before, strict=True):
            ratio = float((group["params"][0] - old).norm() / old.norm())
            if ratio > upper:
                group["lr"] *= DECREASE_FACTOR
            elif ratio < lower:
                group["lr"] = min(group["lr"] * INCREASE_FACTOR, 1.0)  # a layer with no gradient would reach infinity


def set_weight_softness(network: nn.Module, soft_start: float, progress: float) -> None:
    """Anneal binary weights from nearly float ones to signs, which they are once `progress` reaches `soft_start`."""
    for layer in network.modules():
        if isinstance(layer, WeightedLayer) and layer.weight.requires_grad:
            layer.softness = INITIAL_SOFTNESS * max(0.0, 1 - progress / soft_start)


def compute_one_cycle_factor(progress: float) -> float:
    """Return the learning rate's factor: a linear warm-up, then a cosine decay to zero."""
    return min(1.0, progress / WARM_UP_FRACTION) * (1 + math.cos(math.pi * progress)) / 2
