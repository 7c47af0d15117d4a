"""cocotb tests of `accelerator_shell`, with cocotbext-axi's own masters and sinks. test_axi_ports.py runs them."""

import os
import random
from itertools import count
from pathlib import Path

import cocotb
import numpy as np
from cocotb.clock import Clock
from cocotb.triggers import ClockCycles, RisingEdge
from cocotbext.axi import AxiLiteBus, AxiLiteMaster, AxiStreamBus, AxiStreamSink, AxiStreamSource

RESET, FRAMES, HASH = 0x0, 0x4, 0x8
STREAMS = np.load(Path(os.environ["STREAMS"]))  # the bytes of each frame, by bus


class Testbench:
    def __init__(self, dut, stall_probability):
        self.dut, clocking = dut, (dut.ap_clk, dut.ap_rst_n, False)
        dut.ap_rst_n.value = 0
        cocotb.start_soon(Clock(dut.ap_clk, 10, "ns").start())
        self.control = AxiLiteMaster(AxiLiteBus.from_prefix(dut, "s_axi_control"), *clocking)
        self.sources, self.sinks = (
            {name: kind(AxiStreamBus.from_prefix(dut, name), *clocking) for name in STREAMS if name.startswith(side)}
            for kind, side in [(AxiStreamSource, "s_"), (AxiStreamSink, "m_")]
        )
        writing, reading = self.control.write_if, self.control.read_if
        lite = [writing.aw_channel, writing.w_channel, writing.b_channel, reading.ar_channel, reading.r_channel]
        for port in [*self.sources.values(), *self.sinks.values(), *lite]:
            port.set_pause_generator(random.random() < stall_probability for _ in count())

    async def apply_reset(self):
        self.dut.ap_rst_n.value = 0
        await ClockCycles(self.dut.ap_clk, 2)
        self.dut.ap_rst_n.value = 1
        await RisingEdge(self.dut.ap_clk)

    async def assert_stable_until_accepted(self, sink):
        """Once tvalid is high, the beat must not change until the handshake."""
        bus, pending_beat = sink.bus, None
        while True:
            await RisingEdge(self.dut.ap_clk)
            beat = bus.tvalid.value, bus.tdata.value, bus.tlast.value
            assert pending_beat in (None, beat)
            pending_beat = beat if bus.tvalid.value and not bus.tready.value else None

    async def check_transfers(self, transfers, frames):
        monitors = [cocotb.start_soon(self.assert_stable_until_accepted(sink)) for sink in self.sinks.values()]
        await self.control.write_dword(FRAMES, frames)
        for name, source in self.sources.items():
            await source.send(STREAMS[name][: transfers * frames].tobytes())
        for name, sink in self.sinks.items():
            for expected in STREAMS[name][: transfers * frames].reshape(transfers, -1):
                assert bytes((await sink.recv()).tdata) == expected.tobytes()
        await ClockCycles(self.dut.ap_clk, 200)
        assert all(sink.empty() and sink.idle() for sink in self.sinks.values())
        for monitor in monitors:
            monitor.cancel()


@cocotb.test(timeout_time=1, timeout_unit="ms")
@cocotb.parametrize(stall_probability=[0, 0.5, 0.95])
async def test_one_tlast_ends_each_transfer(dut, stall_probability):
    bench = Testbench(dut, stall_probability)
    await bench.apply_reset()
    assert await bench.control.read_qword(HASH) == int(os.environ["HASH"], 16)
    await bench.check_transfers(transfers=2, frames=3)
    await bench.check_transfers(transfers=3, frames=1)
    assert await bench.control.read_dword(FRAMES) == 1


@cocotb.test(timeout_time=1, timeout_unit="ms")
@cocotb.parametrize(soft=[False, True], cycles=[9, 60, 170])
async def test_reset_within_a_frame_clears_all_state(dut, soft, cycles):
    bench = Testbench(dut, 0.3)
    await bench.apply_reset()
    await bench.control.write_dword(FRAMES, 5)
    for name, source in bench.sources.items():
        await source.send(STREAMS[name][10:].tobytes())
    await ClockCycles(dut.ap_clk, cycles)
    assert not bench.sources["s_axis_0"].idle()
    if soft:
        await bench.control.write_dword(RESET, 1)
        for source in bench.sources.values():
            await source.wait()
        for sink in bench.sinks.values():
            sink.assert_reset()
        await bench.control.write_dword(RESET, 0)
    else:
        await bench.apply_reset()
    await bench.check_transfers(transfers=1, frames=4)
