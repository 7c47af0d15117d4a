#!/usr/bin/env python3
"""One node of the recognition chain, named by the first argument. The logic is in `bitfold.runtime`."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from threading import Condition
from typing import Any

import numpy as np
import rospy
from sensor_msgs.msg import Image
from std_msgs.msg import String

# In a clone, the runtime needs no installation. Once catkin has installed it, it is on the path.
sys.path.append(str(Path(__file__).resolve().parents[3] / "flow"))

from bitfold.runtime import rgbd, robot
from bitfold.runtime.client import Client
from bitfold.runtime.errors import BitfoldError
from bitfold.runtime.settings import DEFAULT_HOST, DEFAULT_PORT, read_token

QUEUE_SIZE = 3  # frames queued for a node, to absorb jitter; beyond it, the oldest is dropped
SOCKET_BYTES = 2**24  # with rospy's 64 KiB, old images queue up in the socket
WARNING_SECONDS = 5


def run_crop_node() -> None:
    crop = robot.Crop(*(get_parameter(name, getattr(robot.Crop, name)) for name in ("x", "y", "width", "height")))
    relay_images(["colour", "depth"], crop, ["cropped/colour", "cropped/depth"], get_parameter("slop", 0.016))


def run_filter_node() -> None:
    relay_images(["cropped/depth"], lambda depth: [rgbd.fill_holes(robot.millimetres(depth))], ["filled/depth"])


def run_encoding_node() -> None:
    size = get_parameter("size", 128)

    def encode_images(colour: np.ndarray, depth: np.ndarray) -> list[np.ndarray]:
        return [
            image.transpose(1, 2, 0) for image in (rgbd.encode_colour(colour, size), rgbd.encode_depth(depth, size))
        ]

    relay_images(["cropped/colour", "filled/depth"], encode_images, ["encoded/colour", "encoded/depth"])


def run_inference_node() -> None:
    token_file, stream = get_parameter("token_file", ""), get_parameter("stream", robot.STREAMS[0])
    threshold = get_parameter("threshold", -1.0)
    client = Client(
        get_parameter("host", DEFAULT_HOST),
        get_parameter("port", DEFAULT_PORT),
        read_token(token_file) if token_file else None,
        get_parameter("timeout", 2.0),
    )
    results, names = (rospy.Publisher(topic, String, queue_size=QUEUE_SIZE) for topic in ("result", "label"))

    def classify_images(header: Any, images: Sequence[np.ndarray]) -> None:
        colour, depth = (np.moveaxis(image, -1, 0) for image in images)
        result = robot.recognise(client, colour, depth, stream, threshold)
        results.publish(robot.format_result(result, header.stamp.secs, header.stamp.nsecs, header.frame_id))
        names.publish(result["label"])

    process_frames(["encoded/colour", "encoded/depth"], classify_images)


def relay_images(
    sources: list[str], step: Callable[..., Sequence[np.ndarray]], targets: list[str], slop: float = 0
) -> None:
    """All of a step's images get the header of its first source, so later nodes can pair them exactly."""
    publishers = [rospy.Publisher(topic, Image, queue_size=QUEUE_SIZE) for topic in targets]

    def publish_images(header: Any, images: Sequence[np.ndarray]) -> None:
        for index, image in enumerate(step(*images)):
            publishers[index].publish(Image(header=header, **robot.image_fields(image)))

    process_frames(sources, publish_images, slop)


def process_frames(topics: list[str], handle: Callable[[Any, Sequence[np.ndarray]], None], slop: float = 0) -> None:
    """Handle each fresh image, or pair of images, until shutdown. An error drops only its own frame."""
    pairer, max_age = robot.Pairer[Image](slop), get_parameter("max_age", 0.5)
    queue: deque[Sequence[Image]] = deque(maxlen=QUEUE_SIZE)
    frame_available = Condition()

    def enqueue_message(stream: int, message: Image) -> None:
        with frame_available:
            if frame := pairer.add(stream, message.header.stamp.to_sec(), message) if topics[1:] else [message]:
                queue.append(frame)
                frame_available.notify()

    def notify_shutdown() -> None:
        with frame_available:
            frame_available.notify()

    for stream, topic in enumerate(topics):
        rospy.Subscriber(
            topic, Image, partial(enqueue_message, stream), None, QUEUE_SIZE, SOCKET_BYTES, tcp_nodelay=True
        )
    rospy.on_shutdown(notify_shutdown)
    while not rospy.core.is_shutdown_requested():
        with frame_available:
            if not (queue or frame_available.wait(WARNING_SECONDS)):
                names = " and ".join(map(rospy.resolve_name, topics))
                rospy.logwarn_once(f"No frames from {names}. Check the topics, and that their stamps agree.")
            if not queue:
                continue
            frame = queue.popleft()
        age = (rospy.Time.now() - frame[0].header.stamp).to_sec()
        try:
            robot.require_fresh_frame(age, max_age)
            handle(frame[0].header, [robot.pixels(message) for message in frame])
        except (BitfoldError, rospy.ROSException) as error:
            rospy.logwarn_throttle(WARNING_SECONDS, f"{rospy.get_name()} dropped a frame: {error}")


def get_parameter(name: str, default: Any) -> Any:
    return robot.parse_parameter(name, rospy.get_param(f"~{name}", default), default)


def main() -> None:
    nodes = {
        "crop_imgs": run_crop_node,
        "recursive_median_filter": run_filter_node,
        "pre_pro": run_encoding_node,
        "inference_hw": run_inference_node,
    }
    name = " ".join(rospy.myargv()[1:])
    if name not in nodes:
        sys.exit(f"error: name one node: {', '.join(nodes)}.")
    rospy.init_node(name)
    try:
        nodes[name]()
    except BitfoldError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
