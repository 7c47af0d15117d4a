"""Preprocessing, the server among faulty clients, and the ROS chain at a camera's rate. All on loopback."""

import sys
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event

import numpy as np
import typer

from bitfold.runtime.client import Client
from bitfold.runtime.onnx_engine import OnnxEngine
from bitfold.runtime.pictures import decode_image
from bitfold.runtime.rgbd import preprocess
from bitfold.training.tasks.rgbd.washington import find_frames, read_depth

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from runtime import ros_harness, server_harness

SERVE = [Path(sys.executable).with_name("bitfold"), "serve", "--on", "onnx"]
HOLE_FRACTION = 0.2
CLIENTS, OPEN_FAULTY_CLIENTS, FAULTY_INTERVAL_SECONDS = 4, 300, 0.005  # more stay open than the server's limit

app = typer.Typer(add_completion=False)


def load_real_frames(data: Path, count: int) -> list[tuple[np.ndarray, np.ndarray]]:
    frames = find_frames(data)
    return [(decode_image(x.colour), read_depth(x.depth)) for x in frames[:: max(1, len(frames) // count)][:count]]


def measure_milliseconds(function: Callable[..., object], calls: list[tuple]) -> str:
    seconds = []
    for arguments in calls:
        start = time.process_time()
        function(*arguments)
        seconds.append(time.process_time() - start)
    return f"{1000 * np.median(seconds):.2f} ms (slowest {1000 * max(seconds):.2f})"


@app.command("preprocessing")
def measure_preprocessing(data: Path) -> None:
    """CPU time for a pair, from images of two sizes to 128x128."""
    frames, random = (
        [ros_harness.enlarge_to_camera_frame(*frame) for frame in load_real_frames(data, 50)],
        np.random.default_rng(0),
    )
    for side in (128, 480):
        indices = np.arange(side) * 480 // side
        real = [(colour[indices][:, 80 + indices], depth[indices][:, 80 + indices], 128) for colour, depth in frames]
        square = np.arange(side) >= side * HOLE_FRACTION**0.5
        masks = {
            "20% scattered": random.random((side, side)) >= HOLE_FRACTION,
            "20% in one corner": square | square[:, None],
        }
        hole_fraction = np.mean([depth == 0 for _, depth, _ in real])
        print(f"{side}x{side}, {hole_fraction:.0%} real holes:", measure_milliseconds(preprocess, real))
        for name, mask in masks.items():
            calls = [(colour, np.maximum(depth, 500) * mask, size) for colour, depth, size in real]
            print(f"{side}x{side}, {name}:", measure_milliseconds(preprocess, calls))


@app.command("overhead")
def measure_overhead(model: Path, requests: int = 2000) -> None:
    """The wall time of a frame, in this process and through the server. `model` is standard ONNX."""
    engine = OnnxEngine(model)
    with server_harness.start_server_process([*SERVE, model]) as (_, port), Client(port=port) as client:
        for frames in (1, 100):
            inputs = [np.ones((frames, *x.shape), np.uint8) for x in engine.inputs]
            for name, run in {"in process": engine.run, "served": client.run}.items():
                seconds = []
                for _ in range(max(3, requests // frames)):
                    start = time.perf_counter()
                    run(inputs)
                    seconds.append((time.perf_counter() - start) / frames)
                print(f"batches of {frames}, {name}: {1000 * np.median(seconds):.3f} ms a frame")


@app.command("soak")
def run_soak_test(model: Path, requests: int = 10_000) -> None:
    """Every request must be answered correctly on its client's first connection."""
    engine, done = OnnxEngine(model), Event()
    random = np.random.default_rng(0)
    frames = [[random.integers(256, size=(1, *x.shape), dtype=np.uint8) for x in engine.inputs] for _ in range(97)]
    cases = [(server_harness.encode_request(*inputs), engine.run(inputs)[0].tobytes()) for inputs in frames]
    seconds, megabytes = [], []

    def run_valid_client(first: int) -> int:
        correct_count = 0
        with server_harness.connect_and_send(port, b"") as connection, connection.makefile("rb") as file:
            server_harness.read_message(file)
            for number in range(first, requests, CLIENTS):
                (request, expected), start = cases[number % len(cases)], time.perf_counter()
                connection.sendall(request)
                correct_count += server_harness.read_message(file)[1] == expected
                seconds.append(time.perf_counter() - start)
                if number % (requests // 10 // CLIENTS * CLIENTS) == 0:
                    status = Path(f"/proc/{server.pid}/status").read_text()
                    megabytes.append(int(status.split("VmRSS:")[1].split()[0]) // 1024)
        return correct_count

    def run_faulty_clients() -> int:
        open_connections = deque()
        for count, data in enumerate(cycle(server_harness.get_malformed_requests(cases[0][0]).values())):
            if done.wait(FAULTY_INTERVAL_SECONDS):
                break
            with suppress(OSError):
                open_connections.append(
                    server_harness.connect_and_send(port, data, resets_on_close=count % 5 < 2, timeout=1)
                )
            if open_connections and (count % 7 == 0 or len(open_connections) > OPEN_FAULTY_CLIENTS):
                (open_connections.popleft() if count % 7 else open_connections.pop()).close()
        for connection in open_connections:
            connection.close()
        return count

    with (
        server_harness.start_server_process([*SERVE, model]) as (server, port),
        ThreadPoolExecutor(CLIENTS + 1) as pool,
    ):
        faulty_count = pool.submit(run_faulty_clients)
        try:
            correct_count = sum(pool.map(run_valid_client, range(CLIENTS)))
        finally:
            done.set()
        print(f"{correct_count:,} of {requests:,} replies correct, among {faulty_count.result():,} faulty connections")
    print(
        "ms for a reply: median {:.1f}, 99% {:.1f}, most {:.1f}".format(*1000 * np.percentile(seconds, [50, 99, 100]))
    )
    print("The server's resident MB, at each tenth:", *megabytes)
    sys.exit(correct_count != requests)


@app.command("ros")
def measure_ros_chain(model: Path, data: Path, seconds: int = 30, rate: int = 30) -> None:
    """640x480 frames through the launch file, against the same frames offline."""
    engine, frames = (
        OnnxEngine(model),
        [ros_harness.enlarge_to_camera_frame(*frame) for frame in load_real_frames(data, 48)],
    )
    size = engine.inputs[0].shape[-1]
    pairs = (preprocess(colour[:, 80:560], depth[:, 80:560], size) for colour, depth in frames)
    offline = [engine.run([image[None] for image in pair])[0].ravel().tolist() for pair in pairs]
    print(f"{np.mean([depth == 0 for _, depth in frames]):.0%} holes; {len({*map(np.argmax, offline)})} classes")
    with TemporaryDirectory() as directory, server_harness.start_server_process([*SERVE, model]) as (_, port):
        with ros_harness.launch_ros_chain(Path(directory), size=size, port=port) as publish_frames:
            publish_frames(frames, count=1000, min_results=10)
            for encoding in ("16UC1", "32FC1"):
                results = publish_frames(frames, count=seconds * rate, rate=rate, encoding=encoding)
                equal = sum(x["scores"] == offline[x["frame"] % len(frames)] for x in results)
                median, p99 = 1000 * np.percentile([x["latency"] for x in results], [50, 99])
                print(
                    f"{encoding}: {len(results)} results of {seconds * rate}, {equal} equal to the offline ones, "
                    f"{(len(results) - 1) / (results[-1]['time'] - results[0]['time']):.2f} a second; "
                    f"latency: median {median:.0f} ms, 99% {p99:.0f} ms"
                )


if __name__ == "__main__":
    app()
