"""The checks of a design's Verilog against the golden model."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from bitfold.common.checks import Check, Reference
from bitfold.dataflow.graph import Graph
from bitfold.runtime.driver.parameters import ParameterData
from bitfold.runtime.host import Host
from bitfold.simulation.accelerator import Accelerator
from bitfold.simulation.primitive_check import check_primitive_form
from bitfold.simulation.verification import check_simulation
from bitfold.simulation.verilator import Harness, Simulator

# Frames queue up during the DDR's first read and each refresh, and then leave faster than the design can sustain. So
# short frames are repeated, until those pauses are a negligible part of the cycles over which the rate is measured.
MIN_DDR_CYCLES = 40_000


@dataclass(frozen=True)
class Timing:
    """Simulated cycle counts, with inputs always valid and outputs always ready.

    `latency_clocks` is that of the first frame, and `max_latency_clocks` the longest of all, which enter back to back.
    """

    clocks_per_frame: int
    latency_clocks: int
    max_latency_clocks: int


@dataclass(frozen=True)
class VerifiedRtl:
    """`files` is the Verilog that `checks` cover, by file name. Everything that ships is generated from it."""

    files: dict[str, str]
    accelerator: Accelerator
    timing: Timing
    checks: tuple[Check, ...]


def verify_rtl(
    files: dict[str, str],
    harness: Harness,
    parameters: ParameterData,
    host: Host,
    graph: Graph,
    reference: Reference,
    on_progress: Callable[[str], object],
) -> VerifiedRtl:
    """Simulate the portable form of the cells, and check that the primitive form, which ships, is equivalent to it."""
    with ThreadPoolExecutor() as pool:
        primitives = pool.submit(check_primitive_form, files, harness.ip_name)
        accelerator = Accelerator(Simulator(files, harness, parameters, on_progress=on_progress), host)
        # Stalls make a run longer, so this one has a frame less.
        subject = "the RTL in Verilator, with random stalls"
        stalled = pool.submit(check_simulation, "stitch", subject, accelerator, graph, reference[:-1], 1)
        frames = _repeat_frames(reference, harness)
        steady = check_simulation("stitch", "the RTL in Verilator, frames back to back", accelerator, graph, frames)
    # A frame is complete when its last port is. A faster port that shares a fork with it has uneven intervals.
    completions = list(map(max, zip(*steady.frame_ends, strict=True)))
    latencies = [end - start for start, end in zip(steady.frame_starts, completions, strict=True)]
    # A refresh of the DDR can delay any one frame, so with external weights the rate is the mean of the later half.
    interval_count = max(1, (len(completions) - 1) // 2) if harness.memory_bytes_per_cycle else 1
    frame_cycles = round((completions[-1] - completions[-1 - interval_count]) / interval_count)
    timing = Timing(frame_cycles, latencies[0], max(latencies))
    steady_check = replace(steady.check, frames=reference.frames)
    return VerifiedRtl(files, accelerator, timing, (steady_check, stalled.result().check, primitives.result()))


def _repeat_frames(reference: Reference, harness: Harness) -> Reference:
    frame_count = MIN_DDR_CYCLES // harness.cycles_per_frame if harness.memory_bytes_per_cycle else 0
    return reference[np.arange(frame_count) % reference.frames] if frame_count > reference.frames else reference


def check_netlist(
    files: dict[str, str], harness: Harness, parameters: ParameterData, host: Host, graph: Graph, reference: Reference
) -> Check:
    netlist = Accelerator(Simulator.from_netlist(files, harness, parameters), host)
    return check_simulation("synthesize", "the netlist in Verilator", netlist, graph, reference).check
