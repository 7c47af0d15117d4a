"""A build's estimates for many boards and frame rates, from one run of the front end."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

from bitfold.builder.config import Config
from bitfold.builder.failures import find_failures
from bitfold.builder.reduced_checks import ReducedCheckCompilation
from bitfold.builder.report_contents import describe_estimates
from bitfold.hardware.design import Design
from bitfold.planner.fit import DoesNotFitError
from bitfold.report.graph import describe_graph, get_module_names, insert_module_names
from bitfold.runtime.errors import BitfoldError


class EstimatingCompilation(ReducedCheckCompilation):
    """Omits the check of the folded weights, which executes the whole network and cannot change an estimate."""

    @cached_property
    def design(self) -> Design:
        return self._plan_design()[1]


def estimate_build(compilation: EstimatingCompilation, fit_remedy: str = "", **config_changes: Any) -> dict[str, Any]:
    """Return the estimates of a build with `config_changes` or, under `refused`, the reason why it would fail.

    `fit_remedy` is appended to that reason if the design does not fit.
    """
    retargeted = compilation.retarget(**config_changes)
    try:
        estimates = describe_estimates(retargeted.design, retargeted.config)
        estimates["weight_mode"] = retargeted.weight_mode.value
        failures = find_failures(retargeted, {"estimated": estimates})
        # The failures of other steps are the model's, whatever the board.
        refusal = next((failure.message for failure in failures if failure.step == "fold"), None)
    except DoesNotFitError as error:
        refusal = f"{error} {fit_remedy}".rstrip()
    except BitfoldError as error:
        refusal = str(error)
    if refusal:
        return {"refused": insert_module_names(refusal, get_module_names(describe_graph(compilation.graph)))}
    return estimates


def group_boards_by_device(config: Config, boards: Iterable[str]) -> list[list[str]]:
    """Group the boards or parts that get the same design, smallest device first."""
    groups: dict[tuple[int, int, int, int, str, bool], list[str]] = {}
    for name in boards:
        target = config.model_copy(update=config.get_board_keys(name)).target
        device, has_dma = target.device, target.processor is not None
        key = device.luts, device.bram18, device.urams, device.dsps, device.family, has_dma
        groups.setdefault(key, []).append(name)
    return [groups[key] for key in sorted(groups)]
