"""DMA buffers that work on the board and through PYNQ.remote.

Under PYNQ.remote 3.1, indexing a buffer fetches a copy, and only assignment sends data. From 3.1.2 to 4.0, `flush`
sends the data and `invalidate` fetches it, but neither works on a slice. So PYNQ is only ever given a whole buffer.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import DriverError

CAPACITY_RATIO = 4  # between successive buffer sizes of a pool


class FrameBuffer:
    """A contiguous PYNQ buffer, `memory`, with one row of `frame_bytes` for each frame."""

    def __init__(self, pynq: Any, frame_count: int, frame_bytes: int) -> None:
        self.frame_bytes = frame_bytes
        try:
            # Cacheable, because NumPy reads and writes it in small pieces.
            self.memory = pynq.allocate((frame_count, frame_bytes), np.uint8, cacheable=True)
        except (RuntimeError, MemoryError) as error:
            raise DriverError(f"No contiguous memory is left ({error}). Stop other programs that use PYNQ.") from None
        self.memory.flush()  # a dirty cache line could later overwrite what a DMA wrote
        self.rows = np.asarray(self.memory)  # this process's own memory, to be written and then committed

    def commit_rows(self) -> None:
        """Make `rows` the buffer's content. On the board both are the same memory, and NumPy skips the copy."""
        self.memory[:] = self.rows

    def read_rows(self, frame_count: int) -> np.ndarray:
        return np.asarray(self.memory[:])[:frame_count]


class BufferPool:
    """A buffer for each port, in several capacities. PYNQ flushes a whole buffer, so short transfers use small ones."""

    def __init__(self, pynq: Any, max_frame_count: int, port_frame_bytes: Sequence[int]) -> None:
        self._buffers: dict[int, list[FrameBuffer]] = {}
        capacity = max_frame_count
        while capacity:
            self._buffers[capacity] = [FrameBuffer(pynq, capacity, size) for size in port_frame_bytes]
            capacity //= CAPACITY_RATIO

    def get_buffers(self, frame_count: int) -> list[FrameBuffer]:
        """Return each port's smallest buffer that holds `frame_count` frames."""
        return self._buffers[min(capacity for capacity in self._buffers if capacity >= frame_count)]
