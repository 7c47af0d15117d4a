"""The dual-stream paper's tables 8 and 7 from bitfold's estimates, and the CPU's side of its table 12."""

from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time

import numpy as np
import onnx
import torch
import typer

from bitfold import frontend
from bitfold.common.devices import Device
from bitfold.common.resources import Resources
from bitfold.common.target import Target
from bitfold.networks.boundaries import clear_boundaries
from bitfold.networks.calibrate import calibrate_network
from bitfold.networks.dual_stream import DualStream
from bitfold.networks.export import export_qonnx
from bitfold.networks.precision import FLOAT, Precision
from bitfold.planner.folding import FoldingOptimizer
from bitfold.planner.search import Search
from bitfold.runtime.onnx_engine import OnnxEngine

BINARY, CLOCK_HZ, PAPER_FPS = Precision(1, 1), 1e8, 80.0
SMALL_DEVICE, LARGE_DEVICE = Device.from_part("xczu9eg"), Device.from_part("xcvu190")
BRAM18_BITS = 18 * 1024
SIZES = (48, 96, 112, 128, 224)
# Table 8: per cent of the XCZU9EG's block RAM, by channels. The paper did not try the rest.
PAPER_BRAM = {
    64: (30.15, 34.98, 35.80, 36.90, 57.29),
    128: (53.84, 60.96, 65.57, 68.64, 102),
    192: (79.77, 89.42, 95.56, 99.73),
    256: (102,),
}
BUILT_WIDTH, WIDER_WIDTHS = (
    512,
    (1024, 4096),
)  # of both hidden layers; the wider ones exceed the compiler's limit on weights
SCRATCH = TemporaryDirectory()

app = typer.Typer(add_completion=False)


def export_network(precision: Precision, channels: int, size: int, hidden: tuple[int, ...] = ()) -> Path:
    torch.manual_seed(0)
    network, shapes = DualStream(precision, channels, size=size, hidden=hidden), [(1, 3, size, size)] * 2
    calibrate_network(network, shapes)
    clear_boundaries(network)
    export_qonnx(network, shapes, path := Path(SCRATCH.name, f"{precision}.onnx"))
    return path


def load_at_size(tiny_path: Path, size: int) -> frontend.Source:
    """Only Tiny's average depends on the size, and changing that is far quicker than exporting again."""
    model = onnx.load(tiny_path)
    for node in model.graph.node:
        for attribute in node.attribute:
            if node.op_type == "AveragePool" and attribute.name in ("kernel_shape", "strides"):
                attribute.ints[:] = [size // 16] * 2
    onnx.save(model, tiny_path)
    return frontend.load_source(tiny_path, input_shape=(1, 3, size, size))


def estimate_resources(source: frontend.Source) -> Resources:
    """Estimate the cheapest design for the paper's frame rate, without a build's checks, which take far longer."""
    graph = frontend.lower(frontend.streamline(source))[0]
    return FoldingOptimizer(Search(graph), Target(LARGE_DEVICE, CLOCK_HZ), {}).fold("auto", PAPER_FPS)[1].cost


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


@app.command("sweep")
def print_size_sweep() -> None:
    """Table 8: our per cent of the XCZU9EG's block RAM, the paper's in brackets, and our per cent of its LUTs."""
    print_row("Channels", *(f"{size}x{size}" for size in SIZES))
    for channels, published in PAPER_BRAM.items():
        tiny_path, cells = export_network(BINARY, channels, SIZES[0]), []
        for index, size in enumerate(SIZES):
            cost, paper = (
                estimate_resources(load_at_size(tiny_path, size)),
                f" ({published[index]:.0f})" if published[index:] else "",
            )
            cells.append(
                f"**{100 * cost.bram18 / SMALL_DEVICE.bram18:.0f}**{paper}, {100 * cost.luts / SMALL_DEVICE.luts:.0f}"
            )
        print_row(channels, *cells)


@app.command("full")
def print_full_network() -> None:
    """Table 7: BDS-VGG16 at 224x224."""
    print_row("Hidden widths", "Weights", "BRAM18", "LUT", "DSP", f"Of {LARGE_DEVICE.name}", f"Of {SMALL_DEVICE.name}")
    for width in (BUILT_WIDTH, *WIDER_WIDTHS):
        with torch.device("meta"):
            network = DualStream(FLOAT, 512, size=224, hidden=(width, width))
        weights = sum(matrix.numel() for matrix in network.parameters() if matrix.ndim > 1)
        if width == BUILT_WIDTH:
            cost = estimate_resources(frontend.load_source(export_network(BINARY, 512, 224, (width, width))))
            utilizations = (
                f"{cost.bram18 / x.bram18:.0%} BRAM, {cost.luts / x.luts:.0%} LUT" for x in (LARGE_DEVICE, SMALL_DEVICE)
            )
            print_row(width, f"{weights:,}", f"{cost.bram18:,}", f"{cost.luts:,.0f}", cost.dsps, *utilizations)
        else:
            min_bram18 = -(-weights // BRAM18_BITS)
            print_row(
                width,
                f"{weights:,}",
                f"{min_bram18:,}+",
                "",
                "",
                *(f"{min_bram18 / x.bram18:.0%}+ BRAM" for x in (LARGE_DEVICE, SMALL_DEVICE)),
            )


@app.command("cpu")
def measure_cpu(frames: int = 10) -> None:
    """Table 12: Tiny on one core, a frame at a time."""
    torch.set_num_threads(1)
    images = list(np.random.default_rng(0).integers(256, size=(2, 1, 3, 128, 128)).astype(np.float32))
    network = DualStream(BINARY).eval().to(memory_format=torch.channels_last)
    runs = {
        "Golden model": frontend.Golden(frontend.load_source(export_network(BINARY, 192, 128))).run,
        "The same layers in float, optimised by ONNX Runtime": OnnxEngine(export_network(FLOAT, 192, 128)).run,
        "PyTorch": torch.inference_mode()(lambda inputs: network(*map(torch.from_numpy, inputs))),
    }
    for name, run in runs.items():
        run(images)
        start = process_time()
        for _ in range(frames):
            run(images)
        seconds = (process_time() - start) / frames
        print_row(name, f"{1000 * seconds:.0f} ms", f"{1 / seconds:.1f} frames/s")


if __name__ == "__main__":
    app()
