"""FINN's steps from the adapted graph to folded layers, each checked against the golden model."""

from functools import cached_property

from finn.transformation.fpgadataflow.specialize_layers import SpecializeLayers
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.transformation.general import GiveReadableTensorNames

from bitfold.builder.finn.job import FinnJob, FinnResult, FoldedLayer
from bitfold.builder.finn.worker.folding import FinnSearch
from bitfold.builder.finn.worker.layers import infer_hardware_layers
from bitfold.builder.finn.worker.verification import check_layers
from bitfold.common.checks import Check
from bitfold.hardware.design import Plan
from bitfold.planner.folding import FoldingOptimizer


class FinnCompilation:
    """Each step runs when its attribute is first read."""

    def __init__(self, job: FinnJob) -> None:
        self.job = job
        self.checks: list[Check] = []

    @cached_property
    def hardware_model(self) -> ModelWrapper:
        model = infer_hardware_layers(self.job.adapted)
        self._check_model("lower", "FINN's hardware layers in Python", model)
        return model

    @cached_property
    def folded(self) -> tuple[str, Plan[FoldedLayer], ModelWrapper]:
        """The folding strategy that was used, its design, and FINN's model of that design."""
        job = self.job
        model = self.hardware_model.transform(SpecializeLayers(job.part))  # selects HLS or RTL, in a copy
        search = FinnSearch(job.graph, model, job.part)
        if job.folding_path:
            search.require_legal_folding(job.constraints, job.folding_path)
        strategy, design = FoldingOptimizer(search, job.target, job.constraints).fold(job.strategy, job.target_fps)
        for layer in design.stages:
            search.set_attributes(layer.attributes)
        self._check_model("fold", "FINN's folded HLS and RTL layers in Python", model)
        return strategy, design, model

    @property
    def result(self) -> FinnResult:
        strategy, design, model = self.folded
        models = self.hardware_model, model.transform(GiveReadableTensorNames())
        hardware_model, folded_model = (wrapper.model.SerializeToString() for wrapper in models)
        return FinnResult(strategy, design, hardware_model, folded_model, self.checks)

    def _check_model(self, step: str, subject: str, model: ModelWrapper) -> None:
        self.checks.append(check_layers(step, subject, model, self.job.adapted, self.job.reference))
