"""A minimal `pynq` in pure Python. Its accelerator echoes its one input stream."""

import json
from types import SimpleNamespace

import numpy as np

from bitfold.runtime import host
from bitfold.runtime.driver.interface import Interface
from bitfold.runtime.driver.packing import Port

BUILD_HASH = 0xFEDCBA98_87654321  # neither half fits a signed 32-bit integer
TO_NHWC, TO_NCHW = {"axes": [0, 2, 3, 1]}, {"axes": [0, 3, 1, 2]}


def write_package(directory, shape, low, high, metadata=None):
    """Write a package for integer frames of `shape`, channels first, whose output equals its input."""
    port = Port("stream", (*shape[1:], shape[0]), shape[0], low, high)
    interface = Interface(f"{BUILD_HASH:016x}", 8, (port,), (port,), 100.0, 1, 1)
    before, after = (host.Program(["a"], [host.Step("transpose", ["a"], "b", x)], ["b"]) for x in (TO_NHWC, TO_NCHW))
    programs = host.Host([host.Port("x", shape, levels=(low, high, 1))], [host.Port("y", shape)], before, after)
    (directory / "interface.json").write_text(interface.to_json())
    (directory / "host.json").write_text(programs.to_json())
    (directory / "metadata.json").write_text(json.dumps(metadata or {}))


class Buffer(np.ndarray):
    def flush(self):
        pass


class Dma:
    idle, error = True, False

    def __init__(self, fifo, is_sender, max_bytes):
        self.fifo, self.buffer_max_size = fifo, max_bytes
        self.sendchannel, self.recvchannel = (self, None) if is_sender else (None, self)

    def transfer(self, array, start=0, nbytes=0):
        assert type(nbytes) is int and 0 < nbytes <= min(self.buffer_max_size, array.nbytes)
        self.transferred = nbytes
        if self.sendchannel:
            self.fifo.append(array.ravel()[:nbytes].copy())
        else:
            array.ravel()[:nbytes] = self.fifo.pop(0)

    def read(self, offset):
        return 0

    def write(self, offset, value):
        assert type(offset) is int and type(value) is int

    def start(self):
        self.fifo.clear()

    def wait(self):
        pass


def create_fake_pynq(max_transfer_bytes=2**26 - 1):
    fifo, registers = [], {0x8: BUILD_HASH % 2**32, 0xC: BUILD_HASH >> 32}
    blocks = {
        "accelerator": SimpleNamespace(read=registers.get, write=registers.__setitem__),
        "input_dma_0": Dma(fifo, True, max_transfer_bytes),
        "output_dma_0": Dma(fifo, False, max_transfer_bytes),
    }
    return SimpleNamespace(
        Overlay=lambda path, download: SimpleNamespace(ip_dict=blocks, download=lambda: None, **blocks),
        Clocks=SimpleNamespace(fclk0_mhz=50.0),
        allocate=lambda shape, dtype, cacheable: np.zeros(shape, dtype).view(Buffer),
    )
