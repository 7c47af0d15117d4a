"""The peers that bitfold's own speed is measured against: stock finn-plus, and qonnx's executor.

`python benchmarks/finn_peer.py` runs both on Brevitas's CNV-W1A1, with seeded weights, and prints the figures.
"""

import json
import os
import resource
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import numpy as np
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.core.onnx_exec import execute_onnx
from qonnx.util.cleanup import cleanup_model

from bitfold import frontend
from bitfold.builder.finn.environment import find_finn_python
from bitfold.common.checks import HOST_TOLERANCE

# (PE, SIMD) of CNV-W1A1's matrix layers, from Xilinx/finn pull request 209.
PUBLISHED_FOLDING = ((16, 3), (32, 32), (16, 32), (16, 32), (4, 32), (1, 32), (1, 4), (1, 8), (5, 1))
WINDOW_GENERATORS = (0, 1, 3, 4, 6, 7)  # of the six convolutions; the other two feed the pools
# `finn build` would first download its HLS library and compile its simulator, which code generation does not need.
STOCK_BUILD = """
import os, sys
from pathlib import Path
import finn
os.environ["FINN_RTLLIB"] = f"{finn.__path__[0]}/finn-rtllib"
os.environ["FINN_CUSTOM_HLS"] = f"{finn.__path__[0]}/custom_hls"
import finn.xsi
finn.xsi.SimEngine = None  # the builder imports this name for a type hint, which would load Vivado's simulator
from finn.builder.build_dataflow import build_dataflow_cfg
from finn.builder.build_dataflow_config import DataflowBuildConfig, hw_codegen_dataflow_steps
config = DataflowBuildConfig(
    output_dir="out",
    board="Pynq-Z1",
    folding_config_file=Path("folding.json"),
    generate_outputs=["estimate_reports"],
    steps=hw_codegen_dataflow_steps,
)
sys.exit(build_dataflow_cfg(sys.argv[1], config))
"""


def measure_finn_flow(model_path: Path) -> dict[str, Any]:
    """FINN's standard steps on CNV-W1A1, from the QONNX file through code generation, in FINN's own environment.

    The times include that process's imports. The estimates are FINN's, and leave out FIFOs and width converters.
    """
    folding: dict[str, dict[str, int]] = {"Defaults": {}}
    for index, (pe, simd) in enumerate(PUBLISHED_FOLDING):
        folding[f"MVAU_hls_{index}"] = {"PE": pe, "SIMD": simd}
    for index, (_, simd) in zip(WINDOW_GENERATORS, PUBLISHED_FOLDING, strict=False):
        folding[f"ConvolutionInputGenerator_rtl_{index}"] = {"SIMD": simd}
    with TemporaryDirectory(prefix="finn-peer-") as name:
        directory = Path(name)
        (directory / "folding.json").write_text(json.dumps(folding))
        environment = os.environ | {
            "FINN_BUILD_DIR": name,
            "FINN_SETTINGS": str(directory / "no_settings.yaml"),
            "XILINX_VIVADO": str(directory / "2024.2"),  # FINN reads a version from this name; nothing there is run
        }
        command = [find_finn_python(), "-c", STOCK_BUILD, str(model_path.resolve())]
        cpu_seconds, start = _get_children_cpu_seconds(), perf_counter()
        completed = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
        wall_seconds, cpu_seconds = perf_counter() - start, _get_children_cpu_seconds() - cpu_seconds
        if completed.returncode:
            raise RuntimeError(f"FINN's flow failed:\n{(completed.stdout + completed.stderr)[-3000:]}")
        performance, resources, steps = (
            json.loads((directory / "out" / "report" / f"{report}.json").read_text())
            for report in ("estimate_network_performance", "estimate_layer_resources", "time_per_step")
        )
    return {
        "wall_seconds": wall_seconds,
        "cpu_seconds": cpu_seconds,
        "step_seconds": steps,
        "estimated": {
            "clocks_per_frame": performance["max_cycles"],
            "luts": round(resources["total"]["LUT"]),
            "bram18": round(resources["total"]["BRAM_18K"]),
        },
    }


def _get_children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure_golden_speed(model_path: Path, frame_count: int) -> dict[str, Any]:
    """Both executors on the same seeded frames. Loading the file is not timed; building the golden session is.

    qonnx sums in float32, so it may round a sum of 0 to either side: `equal_frames` counts where the outputs agree.
    """
    source = frontend.load_source(model_path)
    inputs = frontend.generate_stimuli(source, frame_count, 0)
    start = perf_counter()
    golden = frontend.Golden(source).run(inputs)[0]
    golden_seconds = perf_counter() - start

    model = cleanup_model(ModelWrapper(str(model_path)), override_inpsize=1)
    names, output = [port.name for port in model.graph.input], model.graph.output[0].name
    start = perf_counter()
    results = [
        execute_onnx(model, {name: x[None] for name, x in zip(names, frame, strict=True)})[output]
        for frame in zip(*inputs, strict=True)
    ]
    qonnx_seconds = perf_counter() - start
    equal = np.isclose(np.concatenate(results), golden, rtol=HOST_TOLERANCE, atol=0).reshape(frame_count, -1).all(1)
    return {
        "frames": frame_count,
        "golden_seconds": golden_seconds,
        "qonnx_seconds": qonnx_seconds,
        "speedup": qonnx_seconds / golden_seconds,
        "equal_frames": int(equal.sum()),
    }


def export_cnv(path: Path) -> Path:
    """Brevitas's CNV-W1A1 with seeded, untrained weights."""
    import torch
    from brevitas.export import export_qonnx
    from brevitas_examples.bnn_pynq.models import model_with_cfg

    torch.manual_seed(0)
    module = model_with_cfg("cnv_1w1a", pretrained=False)[0].eval()
    export_qonnx(module, args=(torch.zeros(1, 3, 32, 32),), export_path=str(path), dynamo=False)
    return path


if __name__ == "__main__":
    with TemporaryDirectory(prefix="finn-peer-") as scratch:
        cnv = export_cnv(Path(scratch, "cnv_w1a1.onnx"))
        print(json.dumps({"measure_finn_flow": measure_finn_flow(cnv)}, indent=2), flush=True)
        print(json.dumps({"measure_golden_speed": measure_golden_speed(cnv, 100)}, indent=2))
