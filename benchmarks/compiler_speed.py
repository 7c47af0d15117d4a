"""bitfold's own speed on CNV-W1A1 beside its peers', and how it grows with the network."""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import torch
from finn_peer import export_cnv, measure_finn_flow, measure_golden_speed

from bitfold.networks.calibrate import calibrate_network
from bitfold.networks.export import export_qonnx
from bitfold.networks.layers import conv_block
from bitfold.networks.precision import Precision, pixel_quantizer

# A process of its own, so that imports count, as they do for FINN. Every step's check but the simulation runs.
TO_VERILOG = """
import re, sys
from bitfold.api import Compilation, Config
from bitfold.hardware.stitch import generate_verilog
generate_verilog(Compilation(Config(model_path=sys.argv[1], board="VCU110", target_fps=sys.argv[2])).design)
print(int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 2**20)
"""
# (layers, channels, image size)
SIZES = {"usual": (10, 64, 32), "10x layers": (100, 64, 32), "10x channels": (10, 640, 32), "10x pixels": (10, 64, 102)}


def measure_compilation(model: Path, fps: float) -> str:
    start = perf_counter()
    completed = subprocess.run([sys.executable, "-c", TO_VERILOG, model, str(fps)], stdout=subprocess.PIPE, check=True)
    return f"{perf_counter() - start:.1f} s, {float(completed.stdout):.2f} GB"


def export_stack(layers: int, channels: int, image_size: int, path: Path) -> Path:
    """Padded binary 3x3 convolutions, and ten scores for each pixel."""
    torch.manual_seed(0)
    precision, shapes = Precision(1, 1), [(1, 3, image_size, image_size)]
    blocks = [conv_block(channels if k else 3, channels, 3, precision, padding=1) for k in range(layers - 1)]
    network = torch.nn.Sequential(pixel_quantizer(), *blocks, precision.convolution(channels, 10, 1))
    calibrate_network(network, shapes)
    export_qonnx(network, shapes, path)
    return path


if __name__ == "__main__":
    with TemporaryDirectory() as directory:
        cnv = export_cnv(Path(directory, "cnv.onnx"))
        print(f"CNV-W1A1, QONNX to Verilog: {measure_compilation(cnv, 3051)}", flush=True)
        finn = measure_finn_flow(cnv)
        print(f"finn-plus, through code generation: {finn['wall_seconds']:.1f} s; {finn['estimated']}", flush=True)
        print(f"Golden model and qonnx's executor: {measure_golden_speed(cnv, 1000)}", flush=True)
        for name, (layers, channels, image_size) in SIZES.items():
            model = export_stack(layers, channels, image_size, Path(directory, "stack.onnx"))
            fps = 1e8 / (image_size**2 * 9 * channels**2 / 256)  # 256 lanes per layer
            print(f"QONNX to Verilog, {name}: {measure_compilation(model, fps)}", flush=True)
