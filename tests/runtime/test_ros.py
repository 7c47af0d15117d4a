"""The launch file under a real master, with a real server."""

import subprocess
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from bitfold.runtime.rgbd import preprocess
from runtime.ros_harness import SYSTEM_PYTHON, enlarge_to_camera_frame, find_free_port, launch_ros_chain
from runtime.server_harness import CLASSES, RUNTIME_SERVE, TIMEOUT, save_linear_model, start_server_process

SIZE = 16
MAX_AGE = 1000  # seconds, so that no frame becomes stale on a loaded machine
RANDOM = np.random.default_rng(0)
FRAMES = [(RANDOM.integers(256, size=(48, 64, 3), dtype="u1"), RANDOM.integers(5, size=(48, 64), dtype="u2") * 500)]


@pytest.fixture(scope="module")
def robot(tmp_path_factory):
    check = [SYSTEM_PYTHON, "-c", "import numpy, roslaunch, rosmaster, rospy, sensor_msgs"]
    if not Path(SYSTEM_PYTHON).exists() or subprocess.run(check, capture_output=True).returncode:
        pytest.skip("needs Debian's python3-numpy, -roslaunch, -rosmaster, -rospy and -sensor-msgs")
    directory, port = tmp_path_factory.mktemp("ros"), find_free_port()
    model = save_linear_model(directory / "model.onnx", (3, SIZE, SIZE))
    (directory / "token").write_text("a secret of some length")
    arguments = {"size": SIZE, "port": port, "max_age": MAX_AGE, "timeout": TIMEOUT, "token_file": directory / "token"}
    with ExitStack() as server, launch_ros_chain(directory, **arguments) as publish_frames:

        def start_server(path=directory / "model.onnx"):
            server.enter_context(
                start_server_process([*RUNTIME_SERVE, path, "--token-file", directory / "token"], port)
            )

        start_server()
        assert publish_frames(FRAMES, count=5 * TIMEOUT, rate=5, min_results=1), (directory / "launch.log").read_text()
        yield SimpleNamespace(
            publish_frames=publish_frames,
            model=model,
            start_server=start_server,
            stop_server=server.close,
            log=directory / "launch.log",
        )


@pytest.mark.parametrize("encoding", ["16UC1", "32FC1"])
def test_real_frames_match_the_offline_results(robot, real_frames, encoding):
    for frame in (enlarge_to_camera_frame(*frame) for frame in real_frames[::10]):
        [result] = robot.publish_frames(
            [frame], encoding=encoding, skew=0.005, timeout=TIMEOUT
        )  # one at a time: none is dropped
        colour, depth = (image[:, 80:560] for image in frame)
        scores = robot.model(*(image[None] for image in preprocess(colour, depth, SIZE)))[0]
        assert result["scores"] == scores.tolist()
        assert (result["class"], result["label"]) == (scores.argmax(), CLASSES[scores.argmax()])
        assert result["frame_id"] == "camera"


@pytest.mark.parametrize("fault", [{"age": 2 * MAX_AGE}, {"skew": 10 * MAX_AGE}, {"encoding": "8UC2"}], ids=str)
def test_stale_unpaired_and_unreadable_frames_are_dropped(robot, fault):
    assert not robot.publish_frames(FRAMES, count=3, **fault)
    assert robot.publish_frames(FRAMES, timeout=TIMEOUT)


def test_low_confidence_is_published_as_unknown(robot, tmp_path):
    save_linear_model(tmp_path / "unsure.onnx", (3, SIZE, SIZE), scale=0, threshold=0.5)
    robot.stop_server()
    robot.start_server(tmp_path / "unsure.onnx")
    [result] = robot.publish_frames(FRAMES, timeout=TIMEOUT)
    assert (result["class"], result["label"], result["confidence"]) == (None, "unknown", 1 / len(CLASSES))


def test_results_resume_after_a_server_restart(robot):
    robot.stop_server()
    assert not robot.publish_frames(FRAMES, count=3)
    robot.start_server()
    assert robot.publish_frames(FRAMES, timeout=TIMEOUT)
    assert "Traceback" not in robot.log.read_text()
