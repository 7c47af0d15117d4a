"""Initializes a network with the weights of another run or of an exported model, and freezes layers."""

import fnmatch
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bitfold.common.user_files import suggest_name
from bitfold.runtime.errors import BitfoldError
from bitfold.training.recipe import Recipe
from bitfold.training.run_directory import read_source_checkpoint
from bitfold.training.source_models import BIT_WIDTH_KEYS, find_source_model
from bitfold.training.source_runs import has_same_classes


@torch.no_grad()
def copy_weights(network: nn.Module, source: Path, recipe: Recipe, classes: Sequence[str] = ()) -> str:
    """Copy a run's or a model's weights wherever name and shape agree, except into fresh layers. Return a summary.

    If the run has other `classes`, or another order, the output layer is not copied. At another weight bit width, each
    matrix is scaled to the standard deviation of the one that it replaces, since the widths differ in range.
    """
    checkpoint, own = read_source_checkpoint(source), network.state_dict()
    is_exported = find_source_model(source) is not None
    if is_exported and any(checkpoint.settings[key] != getattr(recipe, key) for key in BIT_WIDTH_KEYS):
        raise BitfoldError(
            f"{source} holds only quantized values, which fit no other bit widths. Give --weight-bits "
            f"{checkpoint.settings['weight_bits']} --activation-bits {checkpoint.settings['activation_bits']}."
        )
    weights, is_rescaled = checkpoint.best_weights, checkpoint.settings["weight_bits"] != recipe.weight_bits
    fresh_prefixes = _find_prefixes(network, recipe.fresh_layers)
    copied = [
        name
        for name in own
        if name in weights
        and weights[name].shape == own[name].shape
        and not (name.startswith(fresh_prefixes) or (is_rescaled and name.endswith("log_scale")))
    ]
    remark = ""
    if classes and has_same_classes(checkpoint, classes) is False:
        outputs = _list_output_tensors(own, len(classes))
        if outputs[0] in copied:
            if outputs[0].startswith(_find_prefixes(network, recipe.frozen_layers)):
                raise BitfoldError(
                    f"{source} has other classes, so its output layer ({outputs[0]}) cannot be kept. "
                    "Remove that layer from frozen_layers."
                )
            copied = [name for name in copied if name not in outputs]
            remark = ". It has other classes, so its output layer is not copied"
    matrices = [name for name in copied if own[name].ndim > 1]
    if not matrices:
        raise BitfoldError(f"{source} has no layer that this network can take. Start from a run of the same network.")
    # Exported binary weights are +1 and -1, too far from 0 for an optimizer's steps to flip them.
    is_rescaled |= is_exported and recipe.weight_bits == 1
    for name in copied:
        scale = own[name].std() / weights[name].std() if is_rescaled and name in matrices else 1
        own[name].copy_(weights[name] * scale)
    matrix_count = sum(tensor.ndim > 1 for tensor in own.values())
    return f"Starting from {source}: {len(matrices)} of {matrix_count} weight matrices{remark}"


@torch.no_grad()
def restore_batch_statistics(network: nn.Module, run_batches: Callable[[], object]) -> None:
    """Rewrite the batch norms of an exported model in terms of the data's statistics, without changing their function.

    Export folds the statistics into the weight and the bias. Training normalizes by each batch's own, so it would
    otherwise apply them twice. `run_batches` runs `network` on training data.
    """
    # A fresh layer has a variance of exactly 1, and an exported one has 1 - eps.
    layers = (layer for layer in network.modules() if isinstance(layer, nn.BatchNorm2d))
    moments: dict[nn.BatchNorm2d, list[Tensor]] = {x: [] for x in layers if (x.get_buffer("running_var") != 1).all()}

    def record_moments(norm: Any, inputs: tuple[Tensor]) -> None:
        moments[norm].append(torch.stack(torch.var_mean(inputs[0].float(), (0, 2, 3), correction=0)))

    network.train()
    with ExitStack() as hooks:
        for norm in moments:
            hooks.enter_context(norm.eval().register_forward_pre_hook(record_moments))
        run_batches()
    for norm, batch_moments in moments.items():
        variance, mean = torch.stack(batch_moments).mean(dim=0)
        old_mean, old_variance = norm.get_buffer("running_mean"), norm.get_buffer("running_var")
        gain = norm.weight / (old_variance + norm.eps).sqrt()
        norm.bias.add_(gain * (mean - old_mean))
        norm.weight.copy_(gain * (variance + norm.eps).sqrt())
        old_mean.copy_(mean)
        old_variance.copy_(variance)


def freeze_layers(network: nn.Module, recipe: Recipe) -> None:
    """Freeze the weights and statistics of the recipe's frozen layers. Call it after each `network.train()`."""
    for layer in find_layers(network, recipe.frozen_layers).values():
        for part in layer.requires_grad_(False).modules():
            if isinstance(part, nn.BatchNorm1d | nn.BatchNorm2d):
                part.eval()


def find_layers(network: nn.Module, patterns: Sequence[str]) -> dict[str, nn.Module]:
    """Return the layers whose names match any of the shell-style `patterns`."""
    layers = {name: layer for name, layer in network.named_modules() if name}
    selected: dict[str, nn.Module] = {}
    for pattern in patterns:
        matches = fnmatch.filter(layers, pattern)
        if not matches:
            remedy = suggest_name(pattern, (name for name, _ in network.named_children()))
            raise BitfoldError(f"The recipe names the layer '{pattern}', which the network does not have. {remedy}")
        selected |= {name: layers[name] for name in matches}
    return selected


def _find_prefixes(network: nn.Module, patterns: Sequence[str]) -> tuple[str, ...]:
    return tuple(f"{layer}." for layer in find_layers(network, patterns))


def _list_output_tensors(state: dict[str, Tensor], class_count: int) -> list[str]:
    """Return the names from the matrix that scores the classes onwards.

    That is the last matrix, except in Faster R-CNN, where box regression follows scores that include the background.
    """
    names = list(state)
    matrices = [name for name in names if state[name].ndim > 1]
    first = next((name for name in matrices[-2:] if len(state[name]) == class_count + 1), matrices[-1])
    return names[names.index(first) :]
