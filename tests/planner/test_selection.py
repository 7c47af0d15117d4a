"""Compares the selection with exhaustive enumeration."""

from collections import namedtuple
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bitfold.common.resources import ResourceLimits, Resources
from bitfold.planner.implementation import Implementation
from bitfold.planner.selection import Choice, select_cheapest
from bitfold.planner.trading import select_variants

FakeLayout = namedtuple("FakeLayout", ["name", "lanes"])
# The layers that each layer reads.
FORK_AND_JOIN, JOIN = [(), (0,), (0,), (1, 2)], [(), (), (0, 1), (2,)]
LIMITS = ResourceLimits(1100, 6, 7)


def create_layers(seed, graph):
    """Each layer's first choice has 0 lanes throughout, so that some selection has matching streams."""
    random = np.random.default_rng(seed)

    def create_choice(layer, sources, lane_options):
        cost = Resources(*map(int, random.integers([600, 5, 5])))
        stage = SimpleNamespace(cost=cost, is_fusible=False, result=FakeLayout(layer, random.integers(lane_options)))
        layouts = tuple(FakeLayout(source, random.integers(lane_options)) for source in sources)
        return Choice(Implementation.from_stages(layouts, (stage,)))

    return [[create_choice(*layer, options) for options in (1, 2, 2, 2, 2)] for layer in enumerate(graph)]


def has_matching_streams(selected):
    return {source for x in selected for source in x.sources} <= {x.result for x in selected}


def sum_weighted_costs(selected):
    return sum(x.cost.weighted_cost for x in selected)


@pytest.mark.parametrize("graph", [FORK_AND_JOIN, JOIN])
@settings(max_examples=30)
@given(seed=st.integers(0, 10**6))
def test_selection_is_cheapest_with_matching_streams(graph, seed):
    layers = create_layers(seed, graph)
    selections = ([choice.implementation for choice in choices] for choices in product(*layers))
    optimum, selected = min(map(sum_weighted_costs, filter(has_matching_streams, selections))), select_cheapest(layers)
    assert len(selected) == len(layers) and has_matching_streams(selected)
    assert sum_weighted_costs(selected) <= 1.002 * optimum


@settings(max_examples=40)
@given(st.integers(0, 10**6))
def test_selected_variants_are_cheapest_within_limits(seed):
    def is_within_limits(stages):
        usage = [sum(getattr(x.cost, name) for x in stages) for name in ("luts", "bram18", "dsps")]
        return all(used <= limit for used, limit in zip(usage, LIMITS, strict=False))

    variants = [[choice.implementation.stages[0] for choice in layer] for layer in create_layers(seed, JOIN)]
    optimum = min(map(sum_weighted_costs, filter(is_within_limits, product(*variants))), default=None)
    selected = select_variants(variants, LIMITS)
    assert len(selected) == (0 if optimum is None else len(variants))
    assert not selected or (is_within_limits(selected) and sum_weighted_costs(selected) <= 1.005 * optimum)
