"""One step of the beam search: which layouts of a layer's result to keep, and which implementations lead to them."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from heapq import heapify, heappop, heappush
from typing import NamedTuple

from bitfold.common.resources import DEFAULT_COST_WEIGHTS
from bitfold.dataflow.tensors import Tensor
from bitfold.hardware.stream import Layout
from bitfold.planner.convolutions import FoldingConstraint
from bitfold.planner.implementation import Implementation
from bitfold.planner.selection import Choice

MAX_CANDIDATES_PER_EDGE = 2  # implementations kept from the same source layouts to the same result layout
BACKLOG_COST_PER_BIT = 1.5 * DEFAULT_COST_WEIGHTS.bram18 / 18_432  # on average, a buffer is two thirds full

# Compared lexicographically: the cycles per frame (at least the target), the cycles per pixel above the layer's
# constraint, and whether the result has several pixels per beat without needing them.
ConstraintViolation = tuple[int, int, bool]
NO_IMPLEMENTATION: ConstraintViolation = (2**63, 0, False)  # worse than any real violation


@dataclass(frozen=True)
class LayerTarget:
    """What the layer that produces `tensor` must reach. Its consumers read `scanned_pixels` at its lane count."""

    tensor: Tensor
    cycles: int
    scanned_pixels: int
    constraint: FoldingConstraint

    def get_violation(self, implementation: Implementation) -> ConstraintViolation:
        result, max_pixel_cycles = implementation.result, self.constraint.cycles_per_pixel
        excess = implementation.stages[-1].units[-1].cycles_per_pixel - max_pixel_cycles if max_pixel_cycles else 0
        is_needlessly_wide = (
            result.pixels_per_beat > 1
            and self.tensor.pixels <= self.cycles
            and all(source.pixels_per_beat == 1 for source in implementation.sources)
        )
        return max(self._bound_cycles(implementation), implementation.cycles), max(0, excess), is_needlessly_wide

    def select_least_violating(
        self, implementations: Sequence[Implementation]
    ) -> tuple[ConstraintViolation, list[Implementation]]:
        """Return the least violation, and the implementations whose lower bound does not rule it out."""
        bounds, least = [self._bound_cycles(x) for x in implementations], NO_IMPLEMENTATION
        for index in sorted(range(len(bounds)), key=bounds.__getitem__):
            if (bounds[index], 0, False) >= least:
                break
            least = min(least, self.get_violation(implementations[index]))
        return least, [x for x, bound in zip(implementations, bounds, strict=True) if bound <= least[0]]

    def _bound_cycles(self, implementation: Implementation) -> int:
        """A result with too few lanes would make its consumers miss the target, so their scan counts too."""
        scan_cycles = implementation.result.beats_per_pixel * min(self.cycles, self.scanned_pixels)
        return max(self.cycles, implementation.min_cycles, scan_cycles)


class BeamState(NamedTuple):
    """A layout of a tensor, and the cost of reaching it, relative to the tensor's cheapest state.

    `burst_cycles` is the part of each frame period over which the stream's rows arrive.
    """

    layout: Layout
    burst_cycles: float
    relative_cost: float


@dataclass(frozen=True)
class Expansion:
    """A layer's implementations on one combination of its inputs' states, which together cost `relative_cost`.

    `violation` is the least that any of them achieves. `implementations` may include some that miss it. One that
    takes longer than `burst_cycles` per frame falls behind its input, and must buffer a fraction of `input_bits`.
    """

    implementations: Sequence[Implementation]
    violation: ConstraintViolation
    relative_cost: float
    burst_cycles: float
    input_bits: int

    def evaluate(self, implementation: Implementation) -> tuple[BeamState, Choice]:
        choice = Choice(implementation, self._estimate_backlog_cost(implementation.cycles))
        burst_cycles = max(self.burst_cycles, implementation.cycles)
        return BeamState(implementation.result, burst_cycles, self.relative_cost + choice.weighted_cost), choice

    def bound_cost(self, implementation: Implementation) -> float:
        """Return a lower bound on the relative cost that `evaluate` gives."""
        return self.relative_cost + implementation.min_cost + self._estimate_backlog_cost(implementation.min_cycles)

    def _estimate_backlog_cost(self, cycles: int) -> float:
        if cycles <= self.burst_cycles:
            return 0
        return BACKLOG_COST_PER_BIT * self.input_bits * (1 - self.burst_cycles / cycles)


@dataclass(frozen=True)
class BeamStep:
    """Ranks implementations by their estimated total cost: their inputs' states, their own, and the downstream cost."""

    target: LayerTarget
    estimate_downstream_cost: Callable[[Layout], float]

    def select_states(self, expansions: Sequence[Expansion], beam_width: int) -> tuple[list[BeamState], list[Choice]]:
        """Return up to `beam_width` states of the result, and the best implementations that lead to them.

        The first state is always reachable from `expansions[0]`, the first state of each input. So the first states
        of all tensors are consistent with each other, even where the graph forks and joins.
        """
        first, _ = next(self._rank_implementations(expansions[:1]))
        states = {first.layout: first}
        expansions = [expansion for expansion in expansions if expansion.violation <= expansions[0].violation]
        ranking = self._rank_implementations(expansions)
        while len(states) < beam_width and (entry := next(ranking, None)):
            states.setdefault(entry[0].layout, entry[0])

        choices, edge_counts = [], Counter[tuple[tuple[Layout, ...], Layout]]()
        for state, choice in self._rank_implementations(expansions, {layout.lanes for layout in states}):
            if kept := states.get(state.layout):
                states[state.layout] = min(kept, state, key=lambda x: x.relative_cost)
                edge = choice.implementation.sources, state.layout
                edge_counts[edge] += 1
                if edge_counts[edge] <= MAX_CANDIDATES_PER_EDGE:
                    choices.append(choice)
        min_cost = min(state.relative_cost for state in states.values())
        return [state._replace(relative_cost=state.relative_cost - min_cost) for state in states.values()], choices

    def _rank_implementations(
        self, expansions: Sequence[Expansion], lane_counts: set[int] | None = None
    ) -> Iterator[tuple[BeamState, Choice]]:
        """Yield the implementations that achieve their expansion's violation, in order of estimated total cost.

        With `lane_counts`, only those whose result has one of them. Ties keep the order of the lists.

        This is a best-first search. A queue entry's key starts as a cheap lower bound. Each time the entry reaches the
        front, it is queued again with a tighter key: with the downstream cost, and then exact. An exact key at the
        front is at most every other entry's bound, so entries that never reach the front are never built.
        """
        queue = [
            (expansion.bound_cost(implementation), expansion_index, index, 0)
            for expansion_index, expansion in enumerate(expansions)
            for index, implementation in enumerate(expansion.implementations)
            if lane_counts is None or implementation.result.lanes in lane_counts
        ]
        heapify(queue)
        while queue:
            bound, expansion_index, index, refinements = heappop(queue)
            expansion = expansions[expansion_index]
            implementation = expansion.implementations[index]
            if refinements == 0:
                bound += self.estimate_downstream_cost(implementation.result)
                heappush(queue, (bound, expansion_index, index, 1))
            elif refinements == 2:
                yield expansion.evaluate(implementation)
            elif self.target.get_violation(implementation) == expansion.violation:
                state, _ = expansion.evaluate(implementation)
                estimated_total_cost = state.relative_cost + self.estimate_downstream_cost(state.layout)
                heappush(queue, (estimated_total_cost, expansion_index, index, 2))


def combine_states(inputs: Sequence[Sequence[BeamState]]) -> list[list[BeamState]]:
    """Return the combinations of a layer's input states that are worth expanding; all of them would be too many.

    The first has each input's first state. Every other state is combined with the other inputs' first states, and
    with their states of its own lane count, which need no converter.
    """
    combinations = [[states[0] for states in inputs]]
    for index, states in enumerate(inputs):
        for state in states[1:]:
            same_lanes = [next((x for x in xs if x.layout.lanes == state.layout.lanes), xs[0]) for xs in inputs]
            combinations += [[*xs[:index], state, *xs[index + 1 :]] for xs in (combinations[0], same_lanes)]
    return [list(states) for states in dict.fromkeys(map(tuple, combinations))]
