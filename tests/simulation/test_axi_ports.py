"""An independent check of the shell's ports: neither the driver's packing nor the simulated board takes part."""

import os
from pathlib import Path

import numpy as np
from cocotb_tools.runner import get_results, get_runner

from bitfold.common.process import SEARCH_PATH
from bitfold.runtime.driver.interface import Interface


def pack_frames(port, frames):
    """Return each frame's bytes in the wire format, computed with Python's integers."""
    rows = []
    for frame in frames.reshape(len(frames), port.shape[2], -1).transpose(0, 2, 1).astype(int).tolist():
        data = b""
        for pixel in frame:
            codes = [value % 2**port.bits if port.step == 1 else (value - port.low) // port.step for value in pixel]
            for start in range(0, len(codes), port.lanes):
                beat = sum(code << lane * port.bits for lane, code in enumerate(codes[start : start + port.lanes]))
                if port.signed and beat >> (used_bits := port.lanes * port.bits) - 1:
                    beat += 256**port.beat_bytes - 2**used_bits
                data += beat.to_bytes(port.beat_bytes, "little")
        rows.append(list(data + bytes(-len(data) % 8)))
    return np.array(rows, np.uint8)


def test_shell_follows_the_axi_protocols(zynq, tmp_path, monkeypatch):
    interface = Interface.from_json((zynq.directory / "deploy" / "interface.json").read_text())
    buses = zip(
        ["s_axis_0", "s_axis_1", "m_axis_0", "m_axis_1"], interface.ports, zynq.inputs + zynq.outputs, strict=True
    )
    np.savez(tmp_path / "streams.npz", **{name: pack_frames(port, frames[:30]) for name, port, frames in buses})
    monkeypatch.setenv("PATH", SEARCH_PATH)
    monkeypatch.setenv("MAKEFLAGS", "OPT_FAST=-O0 OPT_GLOBAL=-O0")
    monkeypatch.syspath_prepend(Path(__file__).parent)

    runner = get_runner("verilator")
    runner.build(
        sources=sorted((zynq.directory / "vivado" / "src").glob("*.v")),
        hdl_toplevel="accelerator_shell",
        defines={"BITFOLD_PORTABLE": 1},
        build_args=["-Wno-fatal", "-Wno-lint", "-Wno-style"],
        build_dir=tmp_path,
        timescale=("1ns", "1ps"),
    )
    environment = {
        "STREAMS": os.fspath(tmp_path / "streams.npz"),
        "HASH": interface.hash,
        "COCOTB_LOG_LEVEL": "WARNING",
    }
    results = runner.test("axi_bench", "accelerator_shell", seed=1, extra_env=environment)
    assert get_results(results) == (9, 0)
