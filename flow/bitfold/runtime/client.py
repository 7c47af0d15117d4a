"""The client of `bitfold serve`, as an inference engine."""

from __future__ import annotations

import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import prod
from threading import RLock
from typing import Any

import numpy as np

from .classifier.scores import Prediction, decode_predictions
from .errors import InputError, ServerError
from .host import Port
from .server import protocol
from .server.protocol import PREFIX, ProtocolError
from .settings import DEFAULT_HOST, DEFAULT_PORT

MESSAGE_BYTES = 2**20  # a longer batch is sent in parts
MAX_GREETING_BYTES = 2**24  # the greeting lists every class name


class Client:
    """Connects on first use, and reconnects after a lost connection. Calls from several threads are serialized.

    `timeout` is the longest wait for the server, in seconds.
    """

    def __init__(
        self, host: str = DEFAULT_HOST, port: int = DEFAULT_PORT, token: str | None = None, timeout: float = 60
    ) -> None:
        if not (0 < port <= 65535 and 0 < timeout <= 86400):
            raise ServerError(f"The port must be 1 to 65535 and the timeout 0 to 86400, not {port} and {timeout:g}.")
        self._address, self._token, self._timeout = (host, port), token, timeout
        self._socket: socket.socket | None = None
        self._max_bytes = 0
        self._inputs: list[Port] = []
        self._outputs: list[Port] = []
        self._classes: list[str] = []
        self._rejection_threshold = 0.0
        self._lock = RLock()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            if self._socket:
                self._socket.close()
            self._socket = None

    @property
    def inputs(self) -> Sequence[Port]:
        with self._use_connection():
            return self._inputs

    @property
    def outputs(self) -> Sequence[Port]:
        with self._use_connection():
            return self._outputs

    @property
    def classes(self) -> Sequence[str]:
        """The class names, or an empty list if the model has none."""
        with self._use_connection():
            return self._classes

    @property
    def rejection_threshold(self) -> float:
        """The confidence below which a prediction is "unknown", or 0 if the model has none."""
        with self._use_connection():
            return self._rejection_threshold

    def predict(self, inputs: Sequence[np.ndarray], threshold: float | None = None) -> list[Prediction]:
        """Return a classifier's prediction for each frame. `threshold` overrides `rejection_threshold`."""
        with self._lock:
            scores = self.run(inputs)[0]
            return decode_predictions(
                scores, self.classes, self.rejection_threshold if threshold is None else threshold
            )

    def run(self, inputs: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
        """Return a batch of each of the model's outputs, for a batch of each input. Batches can have any length."""
        arrays = [np.asarray(array) for array in inputs]
        is_encodable = all(array.ndim and protocol.is_supported_dtype(array) for array in arrays)
        if isinstance(inputs, np.ndarray) or not arrays or not is_encodable:
            raise InputError("Give a list with one array of real numbers for each input, frames on axis 0.")
        if len({len(array) for array in arrays}) > 1:
            raise InputError(f"The inputs need equal numbers of frames, not {[len(array) for array in arrays]}.")
        with self._lock:
            result_bytes = sum(prod(port.shape) * np.dtype(port.dtype).itemsize for port in self.outputs)
            frame_bytes = sum(array[:1].nbytes for array in arrays)
            if frame_bytes > self._max_bytes:
                raise InputError(
                    f"A frame of {frame_bytes:,} bytes exceeds the server's limit, {self._max_bytes:,}. "
                    "Send a narrower type, or raise the server's --max-megabytes."
                )
            chunk_frames = max(1, min(MESSAGE_BYTES, self._max_bytes) // max(1, frame_bytes, result_bytes))
            starts = range(0, max(1, len(arrays[0])), chunk_frames)
            replies = [
                self._send_request([array[start : start + chunk_frames] for array in arrays]) for start in starts
            ]
        return tuple(np.concatenate([reply[index] for reply in replies]) for index in range(len(replies[0])))

    def _send_request(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Retry once if the connection was lost since its last use. Inference is idempotent."""
        message = protocol.encode_message({}, arrays)
        with self._use_connection() as connection:
            try:
                return self._exchange_message(connection, message)[1]
            except ConnectionError:
                self.close()
        with self._use_connection() as connection:
            return self._exchange_message(connection, message)[1]

    @contextmanager
    def _use_connection(self) -> Iterator[socket.socket]:
        """Close the connection after an incomplete exchange, so that a late reply cannot answer a later request."""
        with self._lock:
            try:
                yield self._socket or self._connect()
            except InputError:
                raise
            except OSError as error:
                self.close()
                raise ServerError(
                    "No response from {} port {}: {}. Is `bitfold serve` running there?".format(*self._address, error)
                ) from None
            except BaseException:
                self.close()
                raise

    def _connect(self) -> socket.socket:
        self._socket = connection = socket.create_connection(self._address, self._timeout)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        header, _ = self._exchange_message(connection, b"")
        if "challenge" in header:
            if not self._token:
                raise ServerError("The server needs a token. Give the client a copy of the server's token file.")
            response = {"proof": protocol.compute_proof(self._token, str(header["challenge"]))}
            header, _ = self._exchange_message(connection, protocol.encode_message(response))
        try:
            self._inputs, self._outputs = ([Port(**port) for port in header[side]] for side in ("inputs", "outputs"))
            self._classes, self._max_bytes = list(map(str, header["classes"])), int(header["max_bytes"])
            self._rejection_threshold = float(header.get("rejection_threshold", 0))
        except (KeyError, TypeError, ValueError):
            raise ProtocolError("The server did not describe its model. Check the port.") from None
        return connection

    def _exchange_message(self, connection: socket.socket, message: bytes) -> tuple[dict[str, Any], list[np.ndarray]]:
        if message:
            connection.sendall(message)
        header_bytes, length = protocol.parse_prefix(
            _read_exactly(connection, PREFIX.size), self._max_bytes, MAX_GREETING_BYTES
        )
        header, arrays = protocol.decode_message(_read_exactly(connection, length), header_bytes)
        if "error" in header:
            raise (InputError if header.get("input") else ServerError)(header["error"])
        return header, arrays


def _read_exactly(connection: socket.socket, length: int) -> bytearray:
    data = bytearray(length)
    remaining = memoryview(data)
    while remaining:
        if not (byte_count := connection.recv_into(remaining)):
            raise ConnectionResetError("it closed the connection")
        remaining = remaining[byte_count:]
    return data
