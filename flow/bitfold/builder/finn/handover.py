"""Hands folded layers over to FINN's builder, which drives Vitis HLS and Vivado, and validates its results.

`finn build` exits with 0 after a failed step, a failed verification or missed timing, so only its files are trusted.
"""

import json
import os
from collections.abc import Collection
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bitfold.builder.config import Config
from bitfold.builder.finn.environment import find_finn_python
from bitfold.common import process
from bitfold.common.user_files import read_array
from bitfold.runtime.errors import BitfoldError

MODEL_FILE, CONFIG_FILE, INPUT_FILE, EXPECTED_FILE = "model.onnx", "build.json", "input.npy", "expected_output.npy"
RESULTS_DIRECTORY, LOG_FILE = "output", "build_dataflow.log"
TIMING_FILE, TIMING_MET = "report/post_route_timing.rpt", "All user specified timing constraints are met"

# The boards for which FINN has a block design, with its name for each.
FINN_BOARDS = {"KV260": "KV260_SOM"} | {
    name: name
    for name in "Pynq-Z1 Pynq-Z2 Ultra96 Ultra96-V2 ZCU102 ZCU104 ZCU111 RFSoC2x2 RFSoC4x2 AUP-ZU3_8GB".split()  # noqa: SIM905
}


class VendorOutput(NamedTuple):
    steps: tuple[str, ...]
    required_file: str


# The outputs that need the vendor tools, in FINN's order.
VENDOR_OUTPUTS = {
    "stitched_ip": VendorOutput(("step_generate_hardware", "step_create_stitched_ip"), "stitched_ip/ip/component.xml"),
    "rtlsim_performance": VendorOutput(("step_measure_rtlsim_performance",), "report/rtlsim_performance.json"),
    "out_of_context_synth": VendorOutput(("step_out_of_context_synthesis",), "report/ooc_synth_and_timing.json"),
    "bitfile": VendorOutput(("step_synthesize_bitfile",), "bitfile/finn-accel.bit"),
    "pynq_driver": VendorOutput(("step_make_driver",), "driver/settings.json"),
    "deployment_package": VendorOutput(("step_deployment_package",), "deploy/bitfile/finn-accel.hwh"),
}
# FINN writes its driver from the finished block design, so each of these takes the whole flow.
BOARD_OUTPUTS = ("bitfile", "pynq_driver", "deployment_package")
IP_OUTPUTS = tuple(name for name in VENDOR_OUTPUTS if name not in BOARD_OUTPUTS)
# The second of these runs the C++ simulation.
FIRST_STEPS = ("step_create_dataflow_partition", "step_minimize_bit_width", "step_generate_estimate_reports")
VERIFICATIONS = {
    "folded_hls_cppsim": "FINN's HLS layers in C++",
    "stitched_ip_rtlsim": "FINN's stitched IP in Vivado's simulator",
}


def generate_project_files(
    config: Config, outputs: Collection[str], model: bytes, frame_cycles: int, codes: np.ndarray, expected: np.ndarray
) -> dict[str, bytes]:
    """Return a directory in which `finn build build.json model.onnx` makes `outputs`, and verifies them on `codes`."""
    board, requested = FINN_BOARDS.get(config.board or ""), [name for name in VENDOR_OUTPUTS if name in outputs]
    settings = {
        "output_dir": RESULTS_DIRECTORY,
        "fpga_part": config.part,
        **({"board": board, "shell_flow_type": "vivado_zynq"} if board else {}),
        "synth_clk_period_ns": config.synth_clk_period_ns,
        "target_fps": int(config.target.clock_hz / frame_cycles),  # FINN requires the key; these steps do not read it
        "minimize_bit_width": False,  # the types are final
        "generate_outputs": ["estimate_reports", *requested],
        "steps": [*FIRST_STEPS, *(step for name in requested for step in VENDOR_OUTPUTS[name].steps)],
        "verify_steps": list(VERIFICATIONS),
        "verify_input_npy": INPUT_FILE,
        "verify_expected_output_npy": EXPECTED_FILE,
        "verification_atol": 0,
        "verification_rtol": 0,
    }
    return {
        MODEL_FILE: model,
        CONFIG_FILE: (json.dumps(settings, indent=2) + "\n").encode(),
        INPUT_FILE: _serialize_array(codes),
        EXPECTED_FILE: _serialize_array(expected),
    }


def _serialize_array(values: np.ndarray) -> bytes:
    np.save(file := BytesIO(), values.astype(np.float32))
    return file.getvalue()


def run_finn_builder(directory: Path, outputs: Collection[str]) -> None:
    """Build the project in `directory`. Raise unless every output exists and, if it is a bitfile, meets timing."""
    program_directory = find_finn_python().parent
    command: list[str | Path] = [program_directory / "finn", "build", "--batch", "--build-path", directory / "work"]
    # FINN calls `cmake` and `python` by name, and needs those of its own environment.
    environment = {"PATH": f"{program_directory}{os.pathsep}{os.environ.get('PATH', '')}"}
    console_output = process.run_program("FINN", [*command, CONFIG_FILE, MODEL_FILE], directory, environment)
    results = directory / RESULTS_DIRECTORY
    if '"ok"' not in _read_optional_text(results / "report" / "metadata_builder.json"):
        lines = f"{_read_optional_text(results / LOG_FILE)}\n{console_output}".strip().splitlines() or ["no output"]
        raise BitfoldError(f"FINN failed: {next((line for line in lines if 'ERROR: ' in line), lines[-1]).strip()}")
    for name, output in VENDOR_OUTPUTS.items():
        if name in outputs and not (results / output.required_file).is_file():
            raise BitfoldError(f"FINN did not make '{name}': there is no {RESULTS_DIRECTORY}/{output.required_file}.")
    if "bitfile" in outputs and TIMING_MET not in _read_optional_text(results / TIMING_FILE):
        raise BitfoldError(f"The bitfile misses timing, according to {TIMING_FILE}. Raise synth_clk_period_ns.")


def _read_optional_text(path: Path) -> str:
    return path.read_text(errors="replace") if path.is_file() else ""


def read_simulated_outputs(directory: Path, verification: str, frame_count: int) -> np.ndarray:
    """Return what one of FINN's verification steps computed, regardless of FINN's own verdict."""
    frames = []
    for index in range(frame_count):
        paths = sorted(directory.glob(f"{RESULTS_DIRECTORY}/verification_output/verify_{verification}_{index}_*.npy"))
        if not paths:
            raise BitfoldError(f"FINN skipped its verification '{verification}', so the design is unchecked.")
        frames.append(read_array(paths[0]))
    return np.concatenate(frames)
