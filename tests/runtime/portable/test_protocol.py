import socket
from dataclasses import asdict
from threading import Thread

import numpy as np
import pytest

from bitfold.runtime.client import Client
from bitfold.runtime.host import Port
from bitfold.runtime.server import protocol


def read_message(file):
    header_bytes, length = protocol.parse_prefix(file.read(12), 2**20)
    return protocol.decode_message(bytearray(file.read(length)), header_bytes)


def test_message_matches_literal_bytes():
    header = b'{"arrays": [{"dtype": "int64", "shape": [1]}]}  '
    expected = b"BFD1" + bytes([48, 0, 0, 0, 8, 0, 0, 0]) + header + bytes([1, 0, 0, 0, 0, 1, 0, 0])
    assert protocol.encode_message({}, [np.array([2**40 + 1], ">i8")]) == expected


@pytest.mark.parametrize("dtype", [*protocol.DTYPES, ">f8"])
def test_unaligned_array_survives_a_round_trip(dtype):
    arrays = [np.uint8([1, 2, 3]), np.arange(6).reshape(2, 3).astype(dtype).T]
    data = protocol.encode_message({}, arrays)
    _, decoded = protocol.decode_message(bytearray(data[12:]), protocol.parse_prefix(data[:12], len(data))[0])
    assert [(array * 1).tolist() for array in decoded] == [(array * 1).tolist() for array in arrays]


@pytest.mark.parametrize("shape", [[2**31], [2**32 + 1], [2**16, 2**16, 1], [2**64 + 1]])
def test_shape_that_overflows_an_index_is_refused(shape):
    header = str({"arrays": [{"dtype": "uint8", "shape": shape}]}).replace("'", '"').encode()
    for payload in (b"", b"\0"):
        with pytest.raises(protocol.ProtocolError):
            protocol.decode_message(bytearray(header + payload), len(header))


def test_client_exchanges_arrays_with_a_minimal_server():
    ports = [asdict(Port("x", (2,)))]
    greeting = {"inputs": ports, "outputs": ports, "classes": ["a", "b"], "max_bytes": 2**31}

    def echo_request():
        with listener.accept()[0] as connection, connection.makefile("rb") as file:
            connection.sendall(protocol.encode_message(greeting))
            connection.sendall(protocol.encode_message({}, read_message(file)[1]))

    with socket.create_server(("127.0.0.1", 0)) as listener, Client(*listener.getsockname()) as client:
        Thread(target=echo_request, daemon=True).start()
        assert client.run([np.float32([[1, 2]])])[0].tolist() == [[1, 2]]
        assert client.classes == ["a", "b"]
