"""Serves an engine over TCP.

An event loop does all socket I/O, and never blocks on one client. A worker thread runs the engine, round-robin, one
time slice for each request. At the connection or memory limit, the client with the lowest priority is dropped.
"""

from __future__ import annotations

import asyncio
import hmac
import logging
import secrets
import signal
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from math import prod
from threading import Event
from typing import Any

import numpy as np

from ..classifier.outputs import read_rejection_threshold
from ..detector import CLASSES_KEY, parse_metadata
from ..engine import Engine
from ..errors import InputError, ServerError
from ..host import validate_inputs
from ..settings import Settings
from . import protocol
from .protocol import PREFIX

TIME_SLICE_SECONDS = 0.01  # a long batch's chunks double until one takes this long
MAX_BUFFERED_MESSAGES = 4  # the memory limit of all clients together, in messages of the maximum size
POLL_SECONDS = 0.1
MEGABYTE = 2**20

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Connection:
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    request_time: float  # when its latest request began, or else when it connected
    is_authenticated: bool = False
    was_served: bool = False
    buffered_bytes: int = 0


class Server:
    """Listens at `address` from construction. `run` serves clients until any thread calls `stop`."""

    def __init__(
        self, engine: Engine, settings: Settings, classes: Sequence[str] = (), rejection_threshold: float = 0
    ) -> None:
        self._engine, self._settings, self._token = engine, settings, settings.load_token()
        self._max_bytes = int(settings.max_megabytes * MEGABYTE)
        self._result_bytes = sum(prod(port.shape) * np.dtype(port.dtype).itemsize for port in engine.outputs)
        self._greeting = protocol.encode_message(
            {
                "inputs": [asdict(port) for port in engine.inputs],
                "outputs": [asdict(port) for port in engine.outputs],
                "classes": list(classes),
                **({"rejection_threshold": rejection_threshold} if rejection_threshold else {}),
                "max_bytes": self._max_bytes,
            }
        )
        self._connections: set[_Connection] = set()
        self._buffered_bytes = 0
        self._worker, self._stopping = ThreadPoolExecutor(1), Event()
        family, address = settings.resolve_endpoint()
        try:
            self._listener = socket.create_server(address, family=family)
        except OSError as error:
            raise ServerError(f"Cannot listen: {error.strerror}. Choose another --host or --port.") from None
        self.address: tuple[str, int] = self._listener.getsockname()[:2]

    def run(self) -> None:
        try:
            with self._listener:
                asyncio.run(self._accept_connections())
        finally:
            self._worker.shutdown(wait=False, cancel_futures=True)  # a simulated frame can take many seconds

    def stop(self) -> None:
        self._stopping.set()

    async def _accept_connections(self) -> None:
        server = await asyncio.start_server(
            self._handle_connection, sock=self._listener, backlog=self._settings.max_clients
        )
        while not self._stopping.is_set():
            await asyncio.sleep(POLL_SECONDS)
        server.close()
        while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            for connection in list(self._connections):
                self._drop_connection(connection)
            await asyncio.wait(tasks, timeout=POLL_SECONDS)

    async def _handle_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(self._connections) >= self._settings.max_clients:
            self._drop_connection(min(self._connections, key=self._get_priority))
        connection = _Connection(reader, writer, time.monotonic())
        self._connections.add(connection)
        writer.transport.set_write_buffer_limits(0)  # so that `drain` waits for all of a reply
        try:
            writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self._send_greeting(connection)
            while start := await reader.read(PREFIX.size):
                await self._handle_request(connection, start)
                self._account_memory(connection, 0)
                await asyncio.sleep(0)  # yield to other clients, even if many invalid requests are buffered
        except ServerError as error:  # the stream has lost its framing
            with suppress(OSError):
                await self._send_message(connection, protocol.encode_message({"error": str(error)}))
        except (OSError, EOFError) as error:
            # The reader keeps the error, whose traceback would retain a partial message until a garbage collection.
            error.__traceback__ = None
        finally:
            self._drop_connection(connection)

    async def _send_greeting(self, connection: _Connection) -> None:
        if self._token:
            challenge = secrets.token_hex(16)
            await self._send_message(connection, protocol.encode_message({"challenge": challenge}))
            header, _ = await self._receive_message(connection, b"", 0)
            actual_proof = str(header.get("proof")).encode(errors="replace")
            if not hmac.compare_digest(actual_proof, protocol.compute_proof(self._token, challenge).encode()):
                raise ServerError("The token is wrong. Give the client a copy of the server's token file.")
        connection.is_authenticated = True
        await self._send_message(connection, self._greeting)

    async def _handle_request(self, connection: _Connection, start: bytes) -> None:
        connection.request_time = time.monotonic()
        _, arrays = await self._receive_message(connection, start, self._max_bytes)
        try:
            reply = protocol.encode_message({}, await self._run_inference(connection, arrays))
            connection.was_served = True
        except InputError as error:
            reply = protocol.encode_message({"error": str(error), "input": True})
        except Exception as error:  # an engine failure affects only its own request
            log.warning("A request failed: %s", error)
            reply = protocol.encode_message({"error": str(error)})
        await self._send_message(connection, reply)

    async def _run_inference(self, connection: _Connection, arrays: list[np.ndarray]) -> list[np.ndarray]:
        ports, frames = self._engine.inputs, len(arrays[0]) if arrays and arrays[0].ndim else 0
        if not frames or [array.shape for array in arrays] != [(frames, *port.shape) for port in ports]:
            validate_inputs(ports, arrays)  # raises with the cause, unless the batch is only empty
        if frames * self._result_bytes > self._max_bytes:
            raise InputError(
                f"A reply of {frames * self._result_bytes:,} bytes exceeds the limit, {self._max_bytes:,}. "
                "Send fewer frames, or raise the server's --max-megabytes."
            )
        self._account_memory(connection, connection.buffered_bytes + frames * self._result_bytes)
        results = [np.empty((frames, *port.shape), port.dtype) for port in self._engine.outputs]

        def run_chunk(part: slice) -> float:
            start_time = time.monotonic()
            if not connection.writer.is_closing():  # the client may have disconnected while queued
                for index, values in enumerate(self._run_engine([array[part] for array in arrays])):
                    results[index][part] = values
            return time.monotonic() - start_time

        loop, start, chunk_frames = asyncio.get_running_loop(), 0, 1
        while start < frames and not connection.writer.is_closing():
            duration = loop.run_in_executor(self._worker, run_chunk, slice(start, start + chunk_frames))
            while not (await asyncio.wait([duration], timeout=POLL_SECONDS))[0]:
                if self._stopping.is_set():
                    duration.cancel()
                    raise ServerError("The server is stopping.")
            start += chunk_frames
            chunk_frames *= 2 if duration.result() < TIME_SLICE_SECONDS else 1
        return results

    def _run_engine(self, arrays: list[np.ndarray]) -> tuple[np.ndarray, ...]:
        try:
            return self._engine.run(arrays)
        except Exception:
            validate_inputs(self._engine.inputs, arrays)  # engines differ in what they raise for bad values
            raise

    async def _receive_message(
        self, connection: _Connection, start: bytes, max_bytes: int
    ) -> tuple[dict[str, Any], list[np.ndarray]]:
        with self._enforce_timeout(connection):
            prefix = start + await connection.reader.readexactly(PREFIX.size - len(start))
            header_bytes, length = protocol.parse_prefix(prefix, max_bytes)
            body = bytearray()  # it grows as bytes arrive, so the declared length allocates nothing
            while len(body) < length:
                if not (part := await connection.reader.read(length - len(body))):
                    raise EOFError
                body += part
                self._account_memory(connection, len(body))
        return protocol.decode_message(body, header_bytes)

    async def _send_message(self, connection: _Connection, message: bytes) -> None:
        if connection.writer.is_closing():  # a reply may then be incomplete
            raise ConnectionAbortedError
        connection.writer.write(message)
        with self._enforce_timeout(connection):
            await connection.writer.drain()

    @contextmanager
    def _enforce_timeout(self, connection: _Connection) -> Iterator[None]:
        timer = asyncio.get_running_loop().call_later(self._settings.timeout, self._drop_connection, connection)
        try:
            yield
        finally:
            timer.cancel()

    def _account_memory(self, connection: _Connection, buffered_bytes: int) -> None:
        """Record a client's memory use. Above the total limit, drop the clients with the largest bytes x seconds."""
        if connection in self._connections:
            self._buffered_bytes += buffered_bytes - connection.buffered_bytes
            connection.buffered_bytes = buffered_bytes
        while self._buffered_bytes > MAX_BUFFERED_MESSAGES * (self._max_bytes + protocol.MAX_HEADER_BYTES):
            now = time.monotonic()
            self._drop_connection(
                max(self._connections, key=lambda other: other.buffered_bytes * (now - other.request_time))
            )

    def _get_priority(self, connection: _Connection) -> tuple[bool, bool, float]:
        """Unauthenticated connections sort first, then inactive ones, and within each group the oldest."""
        is_active = connection.was_served and time.monotonic() - connection.request_time < self._settings.timeout
        return connection.is_authenticated, is_active, connection.request_time

    def _drop_connection(self, connection: _Connection) -> None:
        if connection in self._connections:
            self._connections.remove(connection)
            self._buffered_bytes -= connection.buffered_bytes
            connection.writer.transport.abort()


def serve_engine(engine: Engine, settings: Settings, metadata: Mapping[str, str]) -> None:
    """Run a server in the main thread, until Ctrl-C or SIGTERM. `metadata` is the model's."""
    classes = list(map(str, parse_metadata(metadata, CLASSES_KEY, list)))
    server = Server(engine, settings, classes, read_rejection_threshold(metadata))
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: server.stop())
    print("listening on {} port {}".format(*server.address), flush=True)
    server.run()
