"""The ROS 2 node, with a real server and a mock of rclpy. This does not show that it runs under ROS 2."""

import json
import runpy
import sys
from array import array
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest

from bitfold.runtime.client import Client
from bitfold.runtime.rgbd import preprocess
from runtime.server_harness import CLASSES, ROOT, RUNTIME_SERVE, TIMEOUT, save_linear_model, start_server_process

SIZE, NOW, THRESHOLD = 8, 1000, 0.5
RANDOM = np.random.default_rng(0)
FRAMES = [
    (RANDOM.integers(256, size=(12, 12, 3), dtype="u1"), RANDOM.integers(5, size=(12, 12), dtype="u2"))
    for _ in range(12)
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    path = tmp_path_factory.mktemp("ros2") / "model.onnx"
    compute_scores = save_linear_model(path, (3, SIZE, SIZE), scale=2**-11, threshold=THRESHOLD)
    scores = np.concatenate([compute_scores(*(x[None] for x in preprocess(*frame, SIZE))) for frame in FRAMES])
    confidences = np.exp(scores.max(1)) / np.exp(scores).sum(1)
    assert confidences.min() < THRESHOLD < confidences.max()
    labels = np.where(confidences < THRESHOLD, "unknown", np.array(CLASSES)[scores.argmax(1)]).tolist()
    with start_server_process([*RUNTIME_SERVE, path]) as (_, port):
        yield SimpleNamespace(port=port, scores=scores, confidences=confidences, labels=labels)


def create_message(image, encoding, seconds=NOW):
    header = SimpleNamespace(stamp=SimpleNamespace(sec=seconds, nanosec=5), frame_id="camera")
    fields = {"height": len(image), "width": image.shape[1], "step": image[0].nbytes, "is_bigendian": 0}
    return SimpleNamespace(header=header, encoding=encoding, data=array("B", image.tobytes()), **fields)


def list_messages(frames, **options):
    pairs = [
        [("depth", create_message(depth, "16UC1", **options)), ("colour", create_message(colour, "rgb8", **options))]
        for colour, depth in frames
    ]
    return [message for pair in pairs for message in pair]


@pytest.fixture
def run_node(server, monkeypatch):
    def spin_node(messages, **parameters):
        """Return what the node published on each topic, and its warnings."""
        parameters, published, callbacks = {"port": server.port, "timeout": TIMEOUT} | parameters, defaultdict(list), {}

        class Node:
            def __init__(self, node_name, *, namespace):
                pass

            def declare_parameter(self, name, value, descriptor):
                return SimpleNamespace(value=parameters.get(name, value))

            def create_publisher(self, message_type, topic, qos_profile):
                return SimpleNamespace(publish=lambda message: published[topic].append(message.data))

            def create_subscription(self, message_type, topic, callback, qos_profile):
                callbacks[topic] = callback

            def get_clock(self):
                return SimpleNamespace(now=lambda: SimpleNamespace(nanoseconds=NOW * 10**9))

            def get_logger(self):
                return SimpleNamespace(warning=lambda text, throttle_duration_sec: published["warnings"].append(text))

        def deliver_messages(node):
            for topic, message in messages:
                callbacks[topic](message)
            raise KeyboardInterrupt

        modules = {
            "rclpy": {"init": lambda: None, "spin": deliver_messages, "try_shutdown": lambda: None},
            "rclpy.executors": {"ExternalShutdownException": InterruptedError},
            "rclpy.node": {"Node": Node},
            "rclpy.qos": {"qos_profile_sensor_data": None},
            "rcl_interfaces.msg": {"ParameterDescriptor": SimpleNamespace},
            "sensor_msgs.msg": {"Image": SimpleNamespace},
            "std_msgs.msg": {"String": SimpleNamespace},
        }
        for name, members in modules.items():
            monkeypatch.setitem(sys.modules, name, SimpleNamespace(**members))
        monkeypatch.setattr(sys, "path", list(sys.path))
        runpy.run_path(str(ROOT / "ros/bitfold_ros2/scripts/recognition_node.py"), run_name="__main__")
        return published

    return spin_node


def test_client_rejects_below_the_models_threshold(server):
    inputs = list(map(np.stack, zip(*(preprocess(*frame, SIZE) for frame in FRAMES), strict=True)))
    with Client(port=server.port, timeout=TIMEOUT) as client:
        predictions = client.predict(inputs)
        assert [x.label for x in predictions] == server.labels and client.rejection_threshold == THRESHOLD
        assert [x.confidence for x in predictions] == pytest.approx(server.confidences)
        assert [x.index for x in client.predict(inputs, threshold=0)] == server.scores.argmax(1).tolist()


def test_node_publishes_the_offline_results(server, run_node):
    published = run_node(list_messages(FRAMES))
    results = list(map(json.loads, published["result"]))
    assert published["label"] == server.labels and [x["scores"] for x in results] == server.scores.tolist()
    assert [x["class"] is None for x in results] == (server.confidences < THRESHOLD).tolist()
    assert results[0]["stamp"] == {"secs": NOW, "nsecs": 5}
    assert "unknown" not in run_node(list_messages(FRAMES), threshold=0)["label"]


def test_stale_and_unreadable_frames_are_dropped(server, run_node):
    unreadable = [("colour", create_message(FRAMES[0][0], "yuv422")), list_messages(FRAMES)[0]]
    published = run_node([*list_messages(FRAMES[:1], seconds=NOW - 1), *unreadable, *list_messages(FRAMES[1:2])])
    assert published["label"] == server.labels[1:2]
    assert "1.00 s old" in published["warnings"][0] and "yuv422" in published["warnings"][1]


def test_invalid_parameter_ends_the_node_with_a_message(run_node):
    with pytest.raises(SystemExit, match="The parameter slop must be a number"):
        run_node([], slop="long")
