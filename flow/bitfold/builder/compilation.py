"""The compiler's steps. Each runs when its result is first read, and is checked against the golden model.

The modules for simulation and synthesis are imported where they are used, so that estimates do not wait for them.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from bitfold import frontend
from bitfold.builder.config import Config
from bitfold.builder.module_renaming import apply_ip_name
from bitfold.builder.port_options import create_port_options, read_stored_ports
from bitfold.builder.resumption import ResumePoint, find_resume_point
from bitfold.builder.stored_build import StoredBuild
from bitfold.builder.weight_modes import find_requested_mode, fold_in_first_fitting_mode
from bitfold.common.build_steps import FOLDING_FILE, GRAPH_FILE, RTL_DIRECTORY, SOURCE_FILE, STEPS, STREAMLINED_FILE
from bitfold.common.checks import Check, Reference, check_against_reference
from bitfold.common.target import Target, WeightMode
from bitfold.dataflow.execute import execute_graph
from bitfold.dataflow.graph import Graph
from bitfold.dataflow.storage import load_graph
from bitfold.frontend.input_range import require_matching_scale
from bitfold.hardware.design import Design
from bitfold.hardware.parameter_words import compute_parameter_words
from bitfold.planner.activation_forms import select_activation_forms
from bitfold.planner.convolutions import FoldingConstraint
from bitfold.planner.execute import execute_folded
from bitfold.planner.fit import describe_excess, fits_target
from bitfold.planner.folding import FoldingOptimizer
from bitfold.planner.folding_file import read_overrides
from bitfold.planner.latency_folding import create_optimizer
from bitfold.planner.search import Search
from bitfold.runtime.driver.packing import Port
from bitfold.runtime.driver.parameters import ParameterData, ParameterFile
from bitfold.runtime.errors import BitfoldError
from bitfold.runtime.host import Host

if TYPE_CHECKING:
    from bitfold.builder.fabric_search.model import SearchModel
    from bitfold.builder.rtl_verification import Timing, VerifiedRtl
    from bitfold.simulation.verilator import Harness
    from bitfold.synthesis.yosys import Synthesis

# The layer-by-layer checks use as many frames as keep the largest tensor within MAX_CHECKED_VALUES.
MIN_CHECKED_FRAMES, MAX_CHECKED_FRAMES, MAX_CHECKED_VALUES = 3, 32, 2**20
MAX_SIMULATED_CYCLES = 500_000  # limits the frames of each RTL simulation in the same way
# The steps before `fold` whose results depend on `weight_mode`, and the attributes that cache those results.
_MODE_DEPENDENT_STEPS = ("streamline", "lower")
_MODE_DEPENDENT_RESULTS = ("streamlined", "host", "_lowered", "graph", "stream_inputs", "search")


class Compilation:
    """A step that differs from the golden model raises `MismatchError`. `checks` lists the comparisons that passed.

    The results of steps before the config's `start_step` are read from its `output_dir`, and are checked again.
    """

    def __init__(self, config: Config) -> None:
        self.config = config
        self.checks: list[Check] = []
        self.notes: list[str] = []
        self.on_progress: Callable[[str], object] = lambda text: None  # of a long simulation

    def retarget(self, **config_changes: Any) -> Self:
        """Return a copy that shares the steps before `fold`, and the search's caches. This one must not be folded."""
        _ = self.search, self.folding_file
        retargeted = copy(self)
        retargeted.config = self.config.model_copy(update=config_changes)
        if mode := config_changes.get("weight_mode"):
            retargeted._requested_mode = WeightMode(mode)
        retargeted.checks, retargeted.notes = list(self.checks), []
        return retargeted

    @cached_property
    def resume_point(self) -> ResumePoint:
        point = find_resume_point(self.config, self._find_unrecorded_change)
        if point.note:
            self.notes.append(point.note)
        return point

    def _find_unrecorded_change(self, stored: StoredBuild) -> str | None:
        """0.3.0 did not record a build's model or frame rate, so compare its results with those of this config."""
        fresh = Compilation(self.config.model_copy(update={"start_step": STEPS[0]}))
        fresh._stored_ports = self._stored_ports
        if not stored.has_same_model(fresh.source):
            return "export"
        if STEPS.index(self.config.start_step) <= STEPS.index("fold"):
            return None
        if self.config.backend != "rtl":  # only FINN's own search could tell
            return "fold"
        # The search has improved since, so the stored design need only suit the config about as well as a new one.
        fps, cycles = self.config.target_fps, fresh.design.clocks
        max_cycles = self.config.target.get_frame_cycles(fps) if isinstance(fps, float) else 2 * cycles
        overrides = {name: (fixed.pe, fixed.simd) for name, fixed in fresh.folding_file[1].items()}
        return None if stored.has_folding(fresh.strategy, range(cycles // 2 + 1, max_cycles + 1), overrides) else "fold"

    def find_stored_file(self, step: str, name: str) -> Path | None:
        """Return the path of the stored build's file `name`, if the result of `step` is reused."""
        if step in _MODE_DEPENDENT_STEPS and self.resume_point.stored.weight_mode != self.weight_mode:
            return None
        return self.resume_point.find_file(step, name)

    @cached_property
    def _requested_mode(self) -> WeightMode | None:
        return find_requested_mode(self.config)

    @cached_property
    def weight_mode(self) -> WeightMode:
        """The mode of the steps from `streamline` onwards. Unless it is requested, `fold` may change it."""
        is_resumed = self.resume_point.is_reused("fold")
        return self._requested_mode or (self.resume_point.stored.weight_mode if is_resumed else WeightMode.EMBEDDED)

    @property
    def is_writable(self) -> bool:
        return self.weight_mode is WeightMode.RUNTIME_WRITABLE

    @property
    def target(self) -> Target:
        return replace(self.config.target, weight_mode=self.weight_mode)

    @cached_property
    def _exported(self) -> tuple[frontend.Source, Any]:
        """The source model, and the PyTorch module if it was exported from one."""
        config, module = self.config, None
        if path := self.find_stored_file("export", SOURCE_FILE):
            return frontend.load_source(path), None
        with TemporaryDirectory(prefix="bitfold-") as directory:
            path = config.model_path or Path(directory, f"{config.network}.onnx")
            if config.network:
                from bitfold.networks import build_network
                from bitfold.networks.export import export_qonnx  # imports PyTorch

                module, input_shapes = build_network(config.network)
                export_qonnx(module, input_shapes, path)
            options = config.model_dump(include={"input_shape", "input_datatype", "input_scale"})
            return frontend.load_source(path, **options), module

    @property
    def source(self) -> frontend.Source:
        return self._exported[0]

    @cached_property
    def golden(self) -> frontend.Golden:
        return frontend.Golden(self.source)

    @property
    def metadata(self) -> dict[str, str]:
        """What a package knows of the model, such as its class names."""
        return self.source.metadata | (self._search_model.settings.to_metadata() if self._search_model else {})

    def compute_expected_outputs(self, inputs: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
        return (self._search_model.engine if self._search_model else self.golden).run(inputs)

    @cached_property
    def _search_model(self) -> SearchModel | None:
        """With `fabric_search`, what the steps from `lower` onwards compile in place of the network alone."""
        if self.config.fabric_search is None:
            return None
        from bitfold.builder.fabric_search.model import SearchModel

        return SearchModel(self.source, self.golden, self.streamlined, self.config.fabric_search)

    @cached_property
    def user_inputs(self) -> list[np.ndarray]:
        """The batches of `verify_input_npy`, if there are any."""
        if not (paths := self.config.verify_input_npy):
            return []
        from bitfold.simulation.accelerator import read_inputs

        inputs = read_inputs(paths, self.source.inputs, "verify_input_npy")
        require_matching_scale(self.source, inputs, f"verify_input_npy {', '.join(map(str, paths))}")
        return inputs

    @cached_property
    def reference(self) -> Reference:
        """The golden model's tensors for the frames that every step is checked on."""
        if not self._search_model:
            return self._network_reference
        reference, check = self._search_model.check_graph(self._network_reference.inputs)
        self.checks.append(check)
        return reference

    @cached_property
    def _network_reference(self) -> Reference:
        for inputs in self._propose_check_inputs():
            reference = self.golden.compute_reference(inputs)
            if reference.has_varying_outputs:
                break
        if module := self._exported[1]:
            self.checks.append(frontend.check_torch(module, self.source, reference))
        self.checks.append(frontend.check_source(self.source, reference))
        return reference

    def _propose_check_inputs(self) -> Iterator[Sequence[np.ndarray]]:
        """Yield the first frames of `verify_input_npy`, completed with seeded stimuli.

        A data set that is sorted by class gives those frames one output. The alternatives that follow are frames
        from all over the data set, and then the stimuli alone.
        """
        frame_count = self.source.count_frames_within(MAX_CHECKED_VALUES)
        frame_count = min(max(frame_count, MIN_CHECKED_FRAMES), MAX_CHECKED_FRAMES)
        stimuli = frontend.generate_stimuli(self.source, frame_count, 0)
        if user_inputs := self.user_inputs:
            yield [
                np.concatenate([batch[:frame_count], drawn[len(batch) :]], dtype=drawn.dtype)
                for batch, drawn in zip(user_inputs, stimuli, strict=True)
            ]
            if len(user_inputs[0]) > frame_count:
                indices = np.linspace(0, len(user_inputs[0]) - 1, frame_count).astype(int)
                yield [batch[indices] for batch in user_inputs]
        yield stimuli

    @cached_property
    def streamlined(self) -> frontend.Streamlined:
        streamlined = frontend.streamline(self.source, self.is_writable)
        # A graph that FINN cannot express has no stored file, unless an earlier release derived another graph.
        has_file = streamlined.is_exportable or STREAMLINED_FILE in self.resume_point.stored.manifest
        # FINN-ONNX lacks the declared ranges of writable parameters.
        if has_file and not self.is_writable and (path := self.find_stored_file("streamline", STREAMLINED_FILE)):
            streamlined = frontend.load_streamlined(path)
        self.checks.append(frontend.check_streamlined(streamlined, self._network_reference))
        # The check names the layer of an edit that it detects, but it covers only some inputs.
        self.resume_point.require_unedited("streamline", STREAMLINED_FILE)
        return streamlined

    @cached_property
    def host(self) -> Host:
        return (self._search_model or self.streamlined).host

    def _lower_graph(self) -> Graph:
        if self._search_model:
            return self._search_model.graph
        return select_activation_forms(frontend.lower(self.streamlined)[0])

    @cached_property
    def _lowered(self) -> tuple[Graph, list[np.ndarray]]:
        path = self.find_stored_file("lower", GRAPH_FILE)
        graph = load_graph(path) if path else self._lower_graph()
        tensors = execute_graph(graph, self.stream_inputs)
        self._check_tensors("lower", "the dataflow graph in NumPy", graph, tensors)
        self.resume_point.require_unedited("lower", GRAPH_FILE)
        return graph, [tensors[tensor.name] for tensor in graph.outputs]

    @cached_property
    def graph(self) -> Graph:
        return self._lowered[0]

    @cached_property
    def stream_inputs(self) -> tuple[np.ndarray, ...]:
        """The integers at each of the accelerator's inputs, for the frames of `reference`."""
        return self.host.encode(self.reference.inputs)

    @property
    def stream_outputs(self) -> list[np.ndarray]:
        """The integers that its outputs must have for those frames. They were checked against the golden model."""
        return self._lowered[1]

    def _check_tensors(self, step: str, subject: str, graph: Graph, tensors: Mapping[str, np.ndarray]) -> None:
        outputs = self.host.decode([tensors[tensor.name] for tensor in graph.outputs])
        self.checks.append(check_against_reference(step, subject, self.reference, tensors.items(), outputs))

    @cached_property
    def _stored_ports(self) -> tuple[Port, ...]:
        return read_stored_ports(self.config)

    @cached_property
    def search(self) -> Search:
        port_options = create_port_options(self.config, self.source, self.graph, self.host, self._stored_ports)
        return Search(self.graph, port_options)

    @cached_property
    def folding_file(self) -> tuple[Path | None, dict[str, FoldingConstraint]]:
        """The file that overrides the folding, if there is one, and its constraints by layer."""
        path = self.find_stored_file("fold", FOLDING_FILE) or self.config.folding_config_file
        if not path:
            return None, {}
        overrides, ignored = read_overrides(path, self.search.fused_convs)
        if ignored:
            self.notes.append(f"In {path.name}, these have no effect: {', '.join(ignored)}.")
        return path, overrides

    @property
    def optimizer(self) -> FoldingOptimizer[Design]:
        (path, overrides), config_path = self.folding_file, self.config.folding_config_file
        config_overrides = overrides
        if path != config_path:  # the stored folding depends on trained values, so it must not affect the ports
            config_overrides = read_overrides(config_path, self.search.fused_convs)[0] if config_path else {}
        return create_optimizer(self.search, self.target, overrides, config_overrides)

    def _plan_design(self) -> tuple[str, Design]:
        """Return the strategy and the design."""

        def fold(mode: WeightMode) -> tuple[str, Design]:
            self._switch_weight_mode(mode)
            return self.optimizer.fold(self.config.folding, self.config.target_fps)

        if self._requested_mode:
            return fold(self.weight_mode)
        first_mode = self.weight_mode
        try:
            result, note = fold_in_first_fitting_mode(fold, self.target)
        except BitfoldError:
            self._switch_weight_mode(first_mode)
            raise
        self.notes += [note] if note else []
        return result

    def _switch_weight_mode(self, mode: WeightMode) -> None:
        """Discard the results that `mode` changes. Only writable parameters need another graph."""
        if mode == self.weight_mode:
            return
        if WeightMode.RUNTIME_WRITABLE in (mode, self.weight_mode):
            self.checks[:] = [check for check in self.checks if check.stage not in _MODE_DEPENDENT_STEPS]
            for name in _MODE_DEPENDENT_RESULTS:
                vars(self).pop(name, None)
        self.weight_mode = mode

    @cached_property
    def _folded(self) -> tuple[str, Design]:
        strategy, design = self._plan_design()
        if self.is_writable:  # without a layer, the host's scales still need a parameter file
            design = replace(design, requires_load=True)
        tensors = execute_folded(design, self.graph, self.stream_inputs)
        self._check_tensors("fold", "the folded weights and thresholds in NumPy", self.graph, tensors)
        return strategy, design

    @property
    def strategy(self) -> str:
        return self._folded[0]

    @property
    def design(self) -> Design:
        return self._folded[1]

    @cached_property
    def parameter_data(self) -> ParameterData:
        """What the accelerator loads. Stored RTL keeps its own, for the same reason as its harness."""
        from bitfold.simulation.accelerator import SIMULATED_PARAMETERS_FILE

        if self.resume_point.is_reused("stitch"):
            path = self.resume_point.stored.directory / SIMULATED_PARAMETERS_FILE
            return ParameterFile.read(path).data if self.harness.has_parameters else ParameterData()
        design = self.design
        words = compute_parameter_words(design).astype("<u4").tobytes()
        return ParameterData(words, design.weight_image, design.memory_word_bytes)

    @cached_property
    def harness(self) -> Harness:
        """Stored RTL keeps its own harness, because another release may plan other streams for the same folding."""
        from bitfold.simulation.accelerator import HARNESS_FILE, read_harness
        from bitfold.simulation.verilator import Harness

        if path := self.find_stored_file("stitch", HARNESS_FILE):
            return read_harness(path)
        design = self.design
        frame_traffic = sum(port.frame_bytes for port in design.ports) / design.clocks if self.target.processor else 0
        return replace(
            Harness.from_design(design, self.graph, self.config.ip_name),
            has_parameters=bool(self.parameter_data),
            memory_bytes_per_cycle=self.target.ddr_bytes_per_cycle - frame_traffic if design.weight_joins else 0,
        )

    @cached_property
    def unverified_rtl(self) -> dict[str, str]:
        """The Verilog before its checks, for work that runs concurrently with them. Outputs must come from `rtl`."""
        from bitfold.hardware.stitch import generate_verilog
        from bitfold.simulation.accelerator import read_rtl

        path, design, target = self.find_stored_file("stitch", RTL_DIRECTORY), self.design, self.target
        if not fits_target(design, target):
            raise BitfoldError(
                f"The {self.strategy} folding does not fit: {describe_excess(design, target)}. "
                'Set folding to "auto", or generate_outputs to ["estimate_reports"].'
            )
        if path:
            return read_rtl(path, self.config.ip_name)
        return apply_ip_name(generate_verilog(design, target.device.family), self.config.ip_name)

    @cached_property
    def _stitched(self) -> VerifiedRtl:
        from bitfold.builder.rtl_verification import verify_rtl

        reference = self.reference[: max(MAX_SIMULATED_CYCLES // self.design.clocks, MIN_CHECKED_FRAMES)]
        verified = verify_rtl(
            self.unverified_rtl, self.harness, self.parameter_data, self.host, self.graph, reference, self.on_progress
        )
        checks = list(verified.checks)
        # Frames of `verify_input_npy` that the layer-by-layer simulation did not include are compared at the outputs.
        if any(not np.array_equal(x, y[: len(x)]) for x, y in zip(self.user_inputs, reference.inputs, strict=False)):
            outputs = dict(zip(reference.outputs, self.compute_expected_outputs(self.user_inputs), strict=True))
            expected, actual = (
                Reference(tuple(self.user_inputs), {}, outputs),
                verified.accelerator.run(self.user_inputs),
            )
            subject = "the RTL in Verilator, on all of verify_input_npy"
            checks.append(check_against_reference("stitch", subject, expected, (), actual))
        self.checks += checks
        return verified

    @property
    def rtl(self) -> dict[str, str]:
        """The Verilog, by file name."""
        return self._stitched.files

    @property
    def timing(self) -> Timing:
        return self._stitched.timing

    def simulate(self, inputs: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
        """Return the model's outputs from the RTL, for a batch of each of its inputs."""
        return self._stitched.accelerator.run(inputs)

    @cached_property
    def synthesis(self) -> Synthesis:
        from bitfold.synthesis.yosys import synthesize_rtl

        return synthesize_rtl(self.rtl, self.config.device.family, self.config.ip_name)

    def check_netlist(self) -> Check:
        """Simulate Yosys's 7-series netlist, which reveals a wrongly inferred memory. It is too slow for a build."""
        from bitfold.builder.rtl_verification import check_netlist

        self.checks.append(
            check_netlist(self.rtl, self.harness, self.parameter_data, self.host, self.graph, self.reference[:2])
        )
        return self.checks[-1]
