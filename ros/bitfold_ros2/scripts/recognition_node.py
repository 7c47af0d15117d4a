#!/usr/bin/env python3
"""The whole recognition chain as one ROS 2 node. The logic is in `bitfold.runtime`."""

from __future__ import annotations

import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import rclpy
from rcl_interfaces.msg import ParameterDescriptor
from rclpy.executors import ExternalShutdownException
from rclpy.node import Node
from rclpy.qos import qos_profile_sensor_data
from sensor_msgs.msg import Image
from std_msgs.msg import String

# In a clone, the runtime needs no installation. Once colcon has installed it, it is beside this file.
sys.path.append(str(Path(__file__).resolve().parent.joinpath("../../../flow").resolve()))

from bitfold.runtime import rgbd, robot
from bitfold.runtime.client import Client
from bitfold.runtime.errors import BitfoldError
from bitfold.runtime.settings import DEFAULT_HOST, DEFAULT_PORT, read_token

QUEUE_SIZE = 3  # of results
WARNING_SECONDS = 5


class RecognitionNode(Node):
    def __init__(self) -> None:
        super().__init__("recognition", namespace="bitfold")
        read = self._read_parameter
        self._crop = robot.Crop(*(read(name, getattr(robot.Crop, name)) for name in ("x", "y", "width", "height")))
        self._pairer, self._max_age = robot.Pairer[Image](read("slop", 0.016)), read("max_age", 0.5)
        self._stream, self._threshold = read("stream", robot.STREAMS[0]), read("threshold", -1.0)
        token = read_token(token_file) if (token_file := read("token_file", "")) else None
        self._client = Client(read("host", DEFAULT_HOST), read("port", DEFAULT_PORT), token, read("timeout", 2.0))

        self._results, self._labels = (self.create_publisher(String, name, QUEUE_SIZE) for name in ("result", "label"))
        # A best-effort subscription matches both reliable and best-effort cameras, and drops the oldest frames.
        for stream, topic in enumerate(robot.STREAMS):
            self.create_subscription(Image, topic, partial(self._receive_image, stream), qos_profile_sensor_data)

    def _read_parameter(self, name: str, default: Any) -> Any:
        """The type is dynamic, because ROS 2 would refuse `timeout:=2` for a float."""
        descriptor = ParameterDescriptor(dynamic_typing=True, read_only=True)
        return robot.parse_parameter(name, self.declare_parameter(name, default, descriptor).value, default)

    def _receive_image(self, stream: int, message: Image) -> None:
        if frame := self._pairer.add(stream, _get_stamp_seconds(message), message):
            try:
                self._recognise_frame(*frame)
            except BitfoldError as error:
                self.get_logger().warning(f"Dropped a frame: {error}", throttle_duration_sec=WARNING_SECONDS)

    def _recognise_frame(self, colour: Image, depth: Image) -> None:
        robot.require_fresh_frame(self.get_clock().now().nanoseconds / 1e9 - _get_stamp_seconds(colour), self._max_age)
        regions = self._crop(robot.pixels(colour), robot.pixels(depth))
        images = rgbd.preprocess(*regions, self._client.inputs[0].shape[-1])
        result, header = robot.recognise(self._client, *images, self._stream, self._threshold), colour.header
        text = robot.format_result(result, header.stamp.sec, header.stamp.nanosec, header.frame_id)
        self._results.publish(String(data=text))
        self._labels.publish(String(data=result["label"]))


def _get_stamp_seconds(message: Image) -> float:
    return message.header.stamp.sec + message.header.stamp.nanosec / 1e9


def main() -> None:
    rclpy.init()
    try:
        with suppress(KeyboardInterrupt, ExternalShutdownException):
            rclpy.spin(RecognitionNode())
    except BitfoldError as error:
        sys.exit(f"error: {error}")
    finally:
        rclpy.try_shutdown()


if __name__ == "__main__":
    main()
