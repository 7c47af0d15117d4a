"""One point of a sweep, and the worker's task of evaluating it. A worker needs none of the user's files."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock
from typing import Any, Self

from bitfold.builder.compilation import Compilation
from bitfold.builder.config import PORT_KEYS, RESOURCE_LIMIT_KEYS, Config
from bitfold.builder.failures import find_failures
from bitfold.builder.fingerprints import compute_digest, get_compiler_fingerprint
from bitfold.builder.report_contents import describe_hardware
from bitfold.common.build_steps import STEPS
from bitfold.common.checks import MismatchError
from bitfold.common.files import write_files
from bitfold.frontend.onnx_files import open_model
from bitfold.runtime.errors import BitfoldError

Result = dict[str, Any]
MODEL_KEYS = {"network", "input_shape", "input_datatype", "input_scale", "synth_clk_period_ns"}
MODEL_KEYS |= {*RESOURCE_LIMIT_KEYS, *PORT_KEYS, "weight_mode"}
# The keys of the report's sections that a result takes. Simulated and synthesized figures replace estimated ones.
FIGURE_KEYS = {
    *("frames_per_second", "clocks_per_frame", "latency_clocks", "latency_ms", "slowest_layer"),
    *("luts", "bram18", "dsps", "flip_flops", "share_of_device", "fits"),
}

_EVALUATION_LOCK = Lock()  # a worker's threads would share a compilation


@dataclass(frozen=True)
class ModelBundle:
    """A config with the contents of the files that it names. Bundles that give the same results are equal."""

    config: Config
    files: Mapping[Path, bytes]
    digest: str
    bitfold_version: str

    @classmethod
    def from_config(cls, config: Config) -> Self:
        # Loading the model inlines its external weights.
        files = {config.model_path: open_model(config.model_path).SerializeToString()} if config.model_path else {}
        for path in filter(None, [config.folding_config_file, *config.verify_input_npy]):
            try:
                files[path] = path.read_bytes()
            except OSError as error:
                raise BitfoldError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
        parts = [get_compiler_fingerprint(), config.model_dump_json(include=MODEL_KEYS).encode(), *files.values()]
        return cls(config, files, compute_digest(parts), version("bitfold"))

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ModelBundle) and other.digest == self.digest


@dataclass(frozen=True)
class Point:
    """`model` is as the user named it, and `board` may be a part."""

    model: str
    board: str
    target_fps: float | str | None
    stop_step: str
    target_latency_us: float | None = None

    def compute_cache_key(self, bundle: ModelBundle) -> str:
        part = bundle.config.get_board_keys(self.board)["fpga_part"]  # a custom board's name does not identify it
        targets = f"{self.target_fps} {self.target_latency_us}"
        return compute_digest([f"{bundle.digest} {self.board} {part} {targets} {self.stop_step}".encode()])[:32]


def evaluate_point(bundle: ModelBundle, point: Point) -> Result:
    """The status is `refused` if a build would reject the point, and `failed` after any other error."""
    if bundle.bitfold_version != (installed := version("bitfold")):
        return describe_failure(
            f"A worker has bitfold {installed}, not {bundle.bitfold_version}. Install the same one."
        )
    target = bundle.config.get_board_keys(point.board)
    target |= {"target_fps": point.target_fps, "target_latency_us": point.target_latency_us}
    with _EVALUATION_LOCK:
        try:
            front_end = _run_front_end(bundle)
            compilation = front_end.retarget(**target, folding="auto")
            return _build_point(compilation, point.stop_step)
        except BitfoldError as error:
            return describe_failure(str(error))


def describe_failure(message: str) -> Result:
    return {"status": "failed", "message": message}


@lru_cache(maxsize=2)
def _run_front_end(bundle: ModelBundle) -> Compilation:
    """Run the steps before `fold`, which do not depend on the point."""
    config = bundle.config
    with TemporaryDirectory(prefix="bitfold-") as directory:
        copies = {path: Path(directory, str(index), path.name) for index, path in enumerate(bundle.files)}
        write_files(Path(directory), {str(copies[path]): content for path, content in bundle.files.items()})
        fields = config.model_dump(include=MODEL_KEYS) | {"fpga_part": config.part}  # each point sets its own board
        fields |= {key: copies.get(getattr(config, key)) for key in ("model_path", "folding_config_file")}
        fields["verify_input_npy"] = [copies[path] for path in config.verify_input_npy]
        compilation = Compilation(Config.from_fields(fields))
        _ = compilation.search, compilation.folding_file
    return compilation


def _build_point(compilation: Compilation, stop_step: str) -> Result:
    try:
        _ = compilation.design
    except MismatchError:
        raise
    except BitfoldError as error:
        return {"status": "refused", "message": str(error)}

    # One step at a time, so that a point that already fails is not simulated or synthesized.
    for step_count in range(STEPS.index("fold") + 1, STEPS.index(stop_step) + 2):
        sections = describe_hardware(compilation, STEPS[:step_count])
        if failures := find_failures(compilation, sections):
            break
    figures = sections["estimated"] | sections.get("simulated", {}) | sections.get("synthesized", {})
    result = {key: value for key, value in figures.items() if key in FIGURE_KEYS} | {
        "rate_is": "simulated" if "simulated" in sections else "estimated",
        "area_is": "synthesized" if "synthesized" in sections else "estimated",
        "weight_mode": compilation.weight_mode.value,
        "untrained": compilation.config.network is not None,
    }
    is_weak = any(check.status == "weak" for check in compilation.checks)
    if failures:
        message = " ".join(failure.message for failure in failures)
        return result | {"status": "refused", "message": message, "checks": "weak" if is_weak else ""}
    return result | {"status": "ok", "checks": "weak" if is_weak else "passed"}
