"""The loop, its schedules and its optimizers, on problems small enough to work out by hand."""

import numpy as np
import pytest
import torch
from rich.console import Console
from scipy import special
from torch import nn

from bitfold.networks.precision import FLOAT, Precision
from bitfold.networks.signs import sign_network
from bitfold.runtime.errors import BitfoldError
from bitfold.training.classification import compute_distillation_loss
from bitfold.training.loop import Problem, fit
from bitfold.training.muon import Muon
from bitfold.training.optimizers import Schedule, make_optimizer
from bitfold.training.recipe import Recipe
from bitfold.training.run_directory import Provenance, Run, RunDirectory
from bitfold.training.transfer import copy_weights


def create_run(directory):
    return Run(RunDirectory(directory), Console(quiet=True), load_golden_model=None)


def fit_one_weight(directory, scores, state=None, slope=-1.0, **keys):
    """Fit one weight, which rises by 1 in each epoch. The validation scores are given."""
    network, scores, state = nn.Linear(1, 1, bias=False), iter(scores), {} if state is None else state
    nn.init.zeros_(network.weight)

    def list_batches(number, _):
        state["seen"] = [*state.get("seen", []), number]
        return [None]

    problem = Problem(
        list_batches,
        loss=lambda *_: slope * network.weight.sum(),
        validate=lambda: next(scores),
        checksum="",
        state=state,
        optimizer=lambda network, _: torch.optim.SGD(network.parameters(), 1),
    )
    history = fit(network, problem, Recipe(task="test", schedule="constant", **keys), create_run(directory))
    return len(history), network.weight.item()


def test_early_stopping_keeps_the_best_weights(tmp_path):
    assert fit_one_weight(tmp_path, [0.1, 0.5, 0.4, 0.6, 0.5, 0.3, 0.9], epochs=7, patience=2) == (6, 4)
    assert fit_one_weight(tmp_path, [], epochs=7, patience=2) == (6, 4)


def test_a_tasks_own_state_is_resumed(tmp_path):
    with pytest.raises(StopIteration):
        fit_one_weight(tmp_path, [0.1, 0.2], epochs=4)
    state = {}
    assert fit_one_weight(tmp_path, [0.3, 0.4], state, epochs=4) == (4, 4)
    assert state == {"seen": [1, 2, 3, 4]}


def test_a_diverging_run_stops_and_saves_nothing(tmp_path):
    with pytest.raises(BitfoldError, match=r"The loss is nan in epoch 1.*--learning-rate"):
        fit_one_weight(tmp_path, [0.5], slope=np.nan)
    assert not RunDirectory(tmp_path).checkpoint_path.exists()


@pytest.mark.parametrize("rate", [1e-7, 0.1])
@pytest.mark.parametrize(("progress", "lower", "upper"), [(0, 1e-3, 1e-2), (1, 5e-5, 5e-4)])
def test_step_size_control_brings_each_layer_into_the_thesis_band(rate, progress, lower, upper):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    network[1].weight.data *= 100
    recipe = Recipe(task="test", optimizer="rmsprop", schedule="step_size_control", learning_rate=rate)
    schedule = Schedule(make_optimizer(network, recipe), recipe)
    for _ in range(150):
        before = [layer.weight.detach().numpy().copy() for layer in network]
        for weights in network.parameters():
            weights.grad = torch.randn_like(weights).sign()
        schedule.step(progress)
    for layer, old in zip(network, before, strict=True):
        assert 0.9 * lower < np.linalg.norm(layer.weight.detach().numpy() - old) / np.linalg.norm(old) < 1.1 * upper


def test_weight_decay_shrinks_matrices_alone():
    layer, recipe = nn.Linear(2, 2), Recipe(task="test", schedule="constant", learning_rate=0.5, weight_decay=0.2)
    weight, bias = layer.weight.clone(), layer.bias.clone()
    Schedule(make_optimizer(layer, recipe), recipe).step(0)
    torch.testing.assert_close((layer.weight, layer.bias), (0.9 * weight, bias))


def test_muon_steps_along_the_gradients_singular_vectors():
    torch.manual_seed(0)
    weights = nn.Parameter(torch.randn(8, 4, 3, 3))
    before, gradient = weights.detach().clone(), torch.randn(8, 36) * torch.logspace(0, -1, 8)[:, None]
    weights.grad = gradient.view_as(weights)
    Muon([weights], 0.01).step()

    left, _, right = torch.linalg.svd(gradient, full_matrices=False)
    step = (before - weights.detach()).flatten()
    assert torch.cosine_similarity(step, (left @ right).flatten(), dim=0) > 0.95
    assert (step.norm() / before.norm()).item() == pytest.approx(0.01, rel=0.25)
    torch.testing.assert_close(weights.norm(), before.norm())


def test_distillation_is_the_divergence_of_the_softened_scores():
    scores, teacher_scores = np.random.default_rng(0).normal(size=(2, 5, 7)) * 4
    expected = (
        9 * special.rel_entr(special.softmax(teacher_scores / 3, 1), special.softmax(scores / 3, 1)).sum(1).mean()
    )
    assert compute_distillation_loss(torch.tensor(scores), torch.tensor(teacher_scores), 3).item() == pytest.approx(
        expected
    )


def test_starting_from_float_weights_of_more_classes(tmp_path):
    source, network = sign_network(FLOAT, 10, "3x3"), sign_network(Precision(4, 4), 2, "3x3")
    RunDirectory(tmp_path).save_checkpoint(
        {"task": "test", "weight_bits": 32}, {"best": source.state_dict()}, Provenance()
    )
    deviation, fresh = network.conv1.conv.weight.std().item(), network.conv3b.conv.weight.clone()

    summary = copy_weights(network, tmp_path, Recipe(task="test", weight_bits=4, fresh_layers=["conv3*"]))
    assert "3 of 6" in summary and torch.equal(network.conv3b.conv.weight, fresh)
    source_weights = source.conv1.conv.weight
    torch.testing.assert_close(network.conv1.conv.weight, source_weights * deviation / source_weights.std())
    with pytest.raises(BitfoldError, match="'conv4a', which the network does not have"):
        copy_weights(network, tmp_path, Recipe(task="test", fresh_layers=["conv4a"]))
    with pytest.raises(BitfoldError, match="no layer that this network can take"):
        copy_weights(nn.Linear(1, 1), tmp_path, Recipe(task="test"))
