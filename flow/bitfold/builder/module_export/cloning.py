"""Copies a module, so that an export cannot change the caller's."""

from copy import deepcopy
from typing import Any

import brevitas.config
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bitfold.runtime.errors import BitfoldError


class _DetachingCopy(TorchFunctionMode):
    """Lets `deepcopy` accept the activations that a module has kept from training, which are not graph leaves."""

    def __torch_function__(self, function: Any, types: Any, arguments: tuple = (), options: Any = None) -> Any:
        if function is Tensor.__deepcopy__ and not arguments[0].is_leaf:
            return arguments[0].detach().clone()
        return function(*arguments, **options or {})


def clone_module(module: nn.Module) -> nn.Module:
    """Return a copy of `module` in eval mode, in float32 and on the CPU."""
    if not isinstance(module, nn.Module):
        raise BitfoldError(f"module must be a torch.nn.Module, not a {type(module).__name__}.")
    if brevitas.config.JIT_ENABLED:
        raise BitfoldError("Quantizers that TorchScript has compiled cannot be exported. Unset BREVITAS_JIT.")
    try:
        with _DetachingCopy():
            clone = deepcopy(module)
    except Exception as error:  # any attribute of the user's may refuse to be copied
        raise BitfoldError(f"Cannot copy {type(module).__name__}: {error}. Remove that attribute.") from error
    return clone.to("cpu", torch.float32).eval()
