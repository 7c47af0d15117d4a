"""The ROS chain under a real master, on loopback. The benchmarks use this too."""

import json
import os
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from runtime.server_harness import LOOPBACK, ROOT, TIMEOUT, start_process

SYSTEM_PYTHON = "/usr/bin/python3"


def find_free_port():
    with socket.create_server((LOOPBACK, 0)) as listener:
        return listener.getsockname()[1]


def enlarge_to_camera_frame(colour, depth):
    """A real frame, enlarged to fill the centre of 640x480. Its holes grow with it."""
    rows, columns = (np.arange(480) * side // 480 for side in depth.shape)
    columns = np.pad(columns, 80, mode="reflect")
    return colour[rows][:, columns], depth[rows][:, columns]


@contextmanager
def launch_ros_chain(directory, **arguments):
    """Run a master and the launch file in the system's Python, which has no bitfold.

    Yield a function that takes frames and the options of `ros_camera.publish_frames`, and returns the results.
    """
    port = find_free_port()
    environment = {
        "PATH": os.defpath,
        "ROS_IP": LOOPBACK,
        "ROS_MASTER_URI": f"http://{LOOPBACK}:{port}",
        "ROS_HOME": str(directory),
        "ROS_PACKAGE_PATH": f"{ROOT / 'ros'}:/usr/share",
    }
    launch = ["roslaunch", "--port", port, "--skip-log-check", "bitfold_ros", "recognise.launch"]
    launch += [f"{name}:={value}" for name, value in arguments.items()]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with ExitStack() as stack:
        log = stack.enter_context((directory / "launch.log").open("w"))
        stack.enter_context(start_process(launch, env=environment, stdout=log, stderr=log))
        script = Path(__file__).with_name("ros_camera.py")
        camera = stack.enter_context(start_process([SYSTEM_PYTHON, script], env=environment, **pipes))
        stack.callback(camera.communicate, timeout=TIMEOUT)  # it ends with its input

        def publish_frames(frames, **options):
            colours, depths = zip(*frames, strict=True)
            np.savez(directory / "frames.npz", colours=colours, depths=depths)
            print(json.dumps({"path": str(directory / "frames.npz"), **options}), file=camera.stdin, flush=True)
            return json.loads(camera.stdout.readline())

        yield publish_frames
