import gc
import pickle
import shutil
import socket
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from threading import Event, Thread

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from bitfold.runtime.client import Client
from bitfold.runtime.errors import DriverError, InputError, ServerError
from bitfold.runtime.host import Port, validate_inputs
from bitfold.runtime.server import protocol
from bitfold.runtime.server.tcp_server import Server
from bitfold.runtime.settings import Settings, read_token
from runtime.server_harness import (
    CLASSES,
    LOOPBACK,
    ROOT,
    TIMEOUT,
    connect_and_send,
    encode_message,
    encode_request,
    get_malformed_requests,
    read_message,
    save_linear_model,
    start_server_process,
)

TOKEN = "0123456789abcdef"
FRAMES = np.arange(12, dtype=np.uint8).reshape(3, 4)


class DoublingEngine:
    """`on_run` is given each batch."""

    inputs, outputs = (Port("x", (4,)),), (Port("y", (4,)),)

    def __init__(self, on_run=lambda batch: None):
        self.on_run = on_run

    def run(self, inputs):
        (batch,) = validate_inputs(self.inputs, inputs)
        self.on_run(batch)
        return (2 * batch,)


@contextmanager
def run_server(engine=None, port=0, **settings):
    server = Server(engine or DoublingEngine(), Settings(port=port, **{"timeout": TIMEOUT} | settings))
    thread = Thread(target=server.run)
    thread.start()
    try:
        yield server.address[1]
    finally:
        server.stop()
        thread.join(TIMEOUT)
        assert not thread.is_alive()


def is_serving(port, token=None):
    with Client(port=port, token=token, timeout=TIMEOUT) as client:
        return np.array_equal(client.run([FRAMES])[0], 2 * FRAMES)


def is_dropped(connection, seconds=TIMEOUT):
    connection.settimeout(seconds)
    try:
        with suppress(ConnectionResetError):
            while connection.recv(2**20):
                pass
    except TimeoutError:
        return False
    return True


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture(scope="module")
def port():
    with run_server() as port:
        yield port


@pytest.fixture
def token_file(tmp_path):
    (tmp_path / "token").write_text(f"{TOKEN}\n")
    return tmp_path / "token"


def test_documented_protocol_works_without_the_client(port):
    with socket.create_connection((LOOPBACK, port)) as connection, connection.makefile("rb") as file:
        assert read_message(file)[0]["inputs"] == [{"name": "x", "shape": [4], "dtype": "float32", "levels": None}]
        connection.sendall(encode_request(FRAMES) + encode_request(FRAMES[:1].astype(np.float64)))
        for frames in (3, 1):
            header, payload = read_message(file)
            assert header == {"arrays": [{"dtype": "float32", "shape": [frames, 4]}]}
            assert payload == (2 * FRAMES[:frames]).astype("<f4").tobytes()


@given(st.lists(arrays(st.sampled_from(["?", "u1", ">i2", "<f4", ">f8"]), array_shapes(min_side=0)), max_size=3))
def test_arrays_survive_a_round_trip(sent):
    data = protocol.encode_message({}, [array.T for array in sent])
    header_bytes, length = protocol.parse_prefix(data[:12], len(data))
    assert length == len(data) - 12
    for array, received in zip(sent, protocol.decode_message(bytearray(data[12:]), header_bytes)[1], strict=True):
        assert np.array_equal(array.T, received, equal_nan=True)


@pytest.mark.parametrize("frames", [0, 1, 1000])
def test_batch_of_any_length_is_split_at_the_size_limit(frames):
    batch = np.arange(4 * frames, dtype=np.uint16).reshape(-1, 4)
    with run_server(max_megabytes=0.001) as port, Client(port=port) as client:
        assert np.array_equal(client.run([batch])[0], 2 * batch)


def test_each_of_many_clients_gets_its_own_results(port):
    def run_requests(number):
        with Client(port=port) as client:
            return {value for _ in range(10) for value in client.run([np.full((5, 4), number)])[0].flat}

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(run_requests, range(8))) == [{2 * number} for number in range(8)]


@pytest.mark.parametrize("resets_on_close", [False, True])
@pytest.mark.parametrize("request_name", get_malformed_requests(b""))
def test_malformed_request_does_not_affect_other_clients(port, request_name, resets_on_close, caplog):
    with connect_and_send(port, get_malformed_requests(encode_request(FRAMES))[request_name], resets_on_close):
        assert is_serving(port)
    assert is_serving(port) and not caplog.records


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (pickle.dumps(FRAMES), "must start with BFD1"),
        (encode_message(pickle.dumps(FRAMES)), "JSON object"),
        (encode_message([]), "JSON object"),
        (encode_message({"arrays": [{"dtype": "uint8", "shape": [-1, 4]}]}, bytes(4)), "JSON object"),
        (encode_message({"arrays": [{"dtype": "uint8", "shape": [10**30, 4]}]}, bytes(4)), "JSON object"),
        (encode_message({"arrays": [{"dtype": "uint8", "shape": [1, 4]}]}, bytes(5)), "JSON object"),
        (encode_message({"arrays": [{"dtype": "object", "shape": [1]}]}, bytes(8)), "JSON object"),
        (encode_message(bytes(2**16 + 1))[:12], "header of 65,537 bytes"),
        (encode_message({}, bytes(2**24 + 1))[:12], "exceeds the limit, 16,777,216"),
    ],
    ids=range(9),
)
def test_malformed_message_is_refused_with_the_reason(port, data, reason):
    with connect_and_send(port, data) as connection, connection.makefile("rb") as file:
        read_message(file)
        assert reason in read_message(file)[0]["error"]
        assert is_dropped(connection)


def test_oversized_reply_is_refused():
    with (
        run_server(max_megabytes=0.001) as port,
        connect_and_send(port, encode_request(np.zeros((200, 4), np.uint8))) as connection,
    ):
        file = connection.makefile("rb")
        read_message(file)
        assert "reply of 3,200 bytes" in read_message(file)[0]["error"]


@pytest.mark.parametrize(
    ("inputs", "reason"),
    [
        ([np.zeros((1, 5))], r"'x' needs the shape \[frames, 4\]"),
        ([np.full((2, 4), np.nan)], "NaN"),
        ([FRAMES, FRAMES], "one array for each input"),
        ([np.array([["a"]])], "real numbers"),
        (FRAMES, "Give a list"),
    ],
)
def test_invalid_arrays_are_refused_and_the_client_stays_usable(port, inputs, reason):
    with Client(port=port) as client:
        with pytest.raises(InputError, match=reason):
            client.run(inputs)
        assert np.array_equal(client.run([FRAMES])[0], 2 * FRAMES)


def test_engine_failure_affects_only_its_request():
    def fail_on_99(batch):
        if 99 in batch:
            raise DriverError("The DMA hung.")

    with run_server(DoublingEngine(fail_on_99)) as port, Client(port=port) as client:
        with pytest.raises(ServerError, match="The DMA hung"):
            client.run([np.full((1, 4), 99)])
        assert np.array_equal(client.run([FRAMES])[0], 2 * FRAMES)


def test_long_batch_is_time_sliced_and_cancelled_on_disconnect():
    batches, has_started = [], Event()

    def run_slowly(batch):
        batches.extend(batch[:, 0])
        has_started.set()
        time.sleep(0.02 * len(batch))

    with run_server(DoublingEngine(run_slowly)) as port:
        with connect_and_send(port, encode_request(np.full((1000, 4), 99, np.uint8)), resets_on_close=True):
            assert has_started.wait(TIMEOUT) and is_serving(port)
        assert is_serving(port)
        before = batches.count(99)
        assert is_serving(port) and batches.count(99) == before < 1000


def test_server_stops_while_the_engine_is_busy():
    has_started, release = Event(), Event()
    with ExitStack() as stack:
        stack.callback(release.set)
        with run_server(DoublingEngine(lambda batch: (has_started.set(), release.wait()))) as port:
            connection = stack.enter_context(connect_and_send(port, encode_request(FRAMES)))
            assert has_started.wait(TIMEOUT)
        assert is_dropped(connection)


def test_request_timeout_closes_slow_upload_but_not_idle_connection():
    with run_server(timeout=0.2) as port, connect_and_send(port, b"") as idle, connect_and_send(port, b"") as slow:
        with pytest.raises(ConnectionError):
            for byte in encode_request(np.zeros((600, 4), np.uint8)):
                slow.send(bytes([byte]))
                time.sleep(0.05)
        assert not is_dropped(idle, 0.1)


def test_client_that_never_reads_is_dropped():
    with run_server(timeout=0.5) as port, connect_and_send(port, b"") as connection:
        with pytest.raises(ConnectionError):
            for _ in range(1000):
                connection.sendall(encode_request(np.zeros((2**16, 4), np.uint8)))


def test_connection_limit_evicts_idle_clients_before_active_ones():
    with run_server(max_clients=4) as port, ExitStack() as stack:
        active = stack.enter_context(connect_and_send(port, encode_request(FRAMES)))
        file = active.makefile("rb")
        assert read_message(file) and read_message(file)[1]
        idle_connections = []
        for _ in range(8):
            idle_connections.append(stack.enter_context(connect_and_send(port, b"")))
            idle_connections[-1].recv(1)
        assert is_serving(port) and is_dropped(idle_connections[0]) and not is_dropped(active, 0.1)


def test_memory_limit_evicts_stalled_uploads():
    with run_server(max_megabytes=1) as port, ExitStack() as stack:
        stalled = [stack.enter_context(connect_and_send(port, encode_message({}, bytes(2**20))[:-1])) for _ in range(8)]
        assert is_serving(port)
        wait_until(lambda: sum(is_dropped(connection, 0.01) for connection in stalled) == 4)


def test_aborted_uploads_are_freed_without_a_garbage_collection():
    unfinished = encode_message({}, bytes(2**21))[: 2**20]
    with run_server() as port, ExitStack() as stack:
        stack.callback(gc.enable)
        stack.callback(tracemalloc.stop)
        gc.disable()
        tracemalloc.start()
        for _ in range(20):
            with connect_and_send(port, unfinished, resets_on_close=True):
                assert is_serving(port) and is_serving(port)
        wait_until(lambda: tracemalloc.get_traced_memory()[0] < 2**22)


def test_client_reconnects_after_a_server_restart():
    with run_server() as port:
        client = Client(port=port)
        client.run([FRAMES])
    with run_server(port=port):
        assert np.array_equal(client.run([FRAMES])[0], 2 * FRAMES)
    with pytest.raises(ServerError, match=f"No response from 127.0.0.1 port {port}"):
        client.run([FRAMES])
    with run_server(port=port), client:
        assert np.array_equal(client.run([FRAMES])[0], 2 * FRAMES)


def test_late_reply_does_not_answer_the_next_request():
    release = Event()
    with run_server(DoublingEngine(lambda batch: release.wait())) as port, Client(port=port, timeout=0.2) as client:
        with pytest.raises(ServerError, match="timed out"):
            client.run([FRAMES + 1])
        release.set()
        client._timeout = TIMEOUT
        assert np.array_equal(client.run([FRAMES])[0], 2 * FRAMES)


@pytest.mark.parametrize("host", ["0.0.0.0", "", "::", "0", "192.0.2.1"])
def test_any_address_but_loopback_needs_a_token(host, token_file):
    """Settings open no socket."""
    with pytest.raises(ServerError, match="needs a token"):
        Settings(host)
    assert Settings(host, token_file=token_file).load_token() == TOKEN


def test_loopback_needs_no_token_and_is_the_default():
    assert Settings().resolve_endpoint()[1][0] == Settings("localhost").resolve_endpoint()[1][0] == LOOPBACK


def test_server_requires_the_token(token_file):
    batches = []
    with run_server(DoublingEngine(batches.append), token_file=token_file) as port:
        for token, reason in [(None, "needs a token"), (TOKEN[::-1], "token is wrong")]:
            with pytest.raises(ServerError, match=reason):
                is_serving(port, token)
        with connect_and_send(port, b"") as first:
            old_proof = protocol.compute_proof(TOKEN, read_message(first.makefile("rb"))[0]["challenge"])
        for data in [b"", *(encode_message({"proof": proof}) for proof in (old_proof, TOKEN, None, "\ud800"))]:
            with connect_and_send(port, data + encode_request(FRAMES)) as connection:
                assert is_dropped(connection)
        assert not batches and is_serving(port, TOKEN)


@pytest.mark.parametrize(
    ("content", "reason"),
    [(b"", "16 to"), (b"short", "16 to"), (b"a" * 9 + b"\n" + b"b" * 9, "one line"), (TOKEN.encode("utf-16"), "UTF-8")],
)
def test_invalid_token_file_is_refused(token_file, content, reason):
    token_file.write_bytes(content)
    with pytest.raises(ServerError, match=reason):
        Settings(token_file=token_file)


def test_token_file_may_have_a_bom_and_crlf(token_file):
    token_file.write_bytes(f" {TOKEN} \r\n\r\n".encode("utf-8-sig"))
    assert read_token(token_file) == TOKEN


def test_port_in_use_is_reported(port):
    with pytest.raises(ServerError, match=f"{port}.*another --host or --port"):
        Server(DoublingEngine(), Settings(port=port))


@pytest.mark.parametrize("command", ["bitfold serve --on onnx", "bitfold_runtime serve --onnx"])
def test_both_commands_serve_and_stop_cleanly(tmp_path, command):
    shutil.copytree(ROOT / "flow/bitfold/runtime", tmp_path / "bitfold_runtime")
    model = save_linear_model(tmp_path / "model.onnx", (4,))
    program, *words = command.split()
    start = ["-m", program] if program == "bitfold_runtime" else ["-c", "from bitfold.commands.cli import main; main()"]
    with start_server_process([sys.executable, *start, *words, "model.onnx"], cwd=tmp_path, stderr=subprocess.PIPE) as (
        server,
        port,
    ):
        with Client(port=port) as client, connect_and_send(port, b"BF"):
            assert np.array_equal(client.run([FRAMES, FRAMES + 1])[0], model(FRAMES, FRAMES + 1))
            assert client.classes == CLASSES
            server.terminate()
            assert (server.wait(TIMEOUT), server.stderr.read()) == (0, "")
