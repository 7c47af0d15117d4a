"""Muon (Jordan and others, 2024): momentum, with each weight matrix's update made orthogonal."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from bitfold.training.device import use_mixed_precision

MOMENTUM = 0.9
VECTOR_RATE_FACTOR = 0.25
_NEWTON_SCHULZ, _ITERATIONS = (3.4445, -4.775, 2.0315), 4


class Muon(torch.optim.Adam):
    """A matrix keeps its norm, and `lr` is its step as a fraction of that norm. Adam updates vectors and scalars."""

    def __init__(self, parameters: Iterable[Tensor], lr: float) -> None:
        parameters = list(parameters)
        vectors: dict[str, Any] = {"params": [x for x in parameters if x.ndim < 2], "lr": lr * VECTOR_RATE_FACTOR}
        super().__init__([{"params": [x for x in parameters if x.ndim >= 2]}, vectors], lr, (0.9, 0.99), fused=True)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        matrices = self.param_groups[0]
        for weights in (weights for weights in matrices["params"] if weights.grad is not None):
            state = self.state[weights]
            if not state:
                state.update(momentum=torch.zeros_like(weights), step=torch.zeros(()))  # Adam restores only with a step
            momentum = state["momentum"].lerp_(weights.grad, 1 - MOMENTUM)
            update = _orthogonalize(weights.grad.lerp(momentum, MOMENTUM).flatten(1))
            norm = weights.norm()
            weights.sub_(update.reshape(weights.shape) * (matrices["lr"] * norm / min(update.shape) ** 0.5))
            weights.mul_(norm / weights.norm())
            weights.grad = None  # so that Adam skips it
        super().step()


def _orthogonalize(matrix: Tensor) -> Tensor:
    """Return a matrix with the same singular vectors and all singular values near 1, by Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalize(matrix.T).T
    a, b, c = _NEWTON_SCHULZ
    x = matrix / (matrix.norm() + 1e-12)
    with use_mixed_precision():
        for _ in range(_ITERATIONS):
            gram = x @ x.T
            x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.float()
