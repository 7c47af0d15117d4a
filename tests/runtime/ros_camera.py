"""A ROS node that acts as the camera and as the results' subscriber. Each line of stdin calls `publish_frames`."""

import json
import sys
import time

import numpy as np
import rosgraph
import rospy
from sensor_msgs.msg import Image
from std_msgs.msg import Header, String

TOPICS = "/camera/color/image_raw", "/camera/aligned_depth_to_color/image_raw"


def create_message(array, encoding):
    height, width = array.shape[:2]
    return Image(height=height, width=width, encoding=encoding, step=array[0].nbytes, data=array.tobytes())


def publish_frames(path, count=None, rate=30, encoding="16UC1", age=0, skew=0, timeout=1, min_results=None):
    """Publish `count` frames in a loop, or stop at `min_results` results. Depth is stamped `skew` seconds after colour.

    Each result gets the index of its frame, and its times since the start and since it was published.
    """
    frames = np.load(path)
    colours, depths = [create_message(colour[..., ::-1], "bgr8") for colour in frames["colours"]], frames["depths"]
    if encoding == "32FC1":
        depths = np.where(depths, depths / 1000, np.nan).astype(np.float32)
    depths = [create_message(depth, encoding) for depth in depths]
    sent, start = {}, time.monotonic()

    def get_results():
        return [
            (sent[tuple(x["stamp"].values())], now, x) for now, x in results[:] if tuple(x["stamp"].values()) in sent
        ]

    for frame in range(count or len(colours)):
        time.sleep(max(0, start + frame / rate - time.monotonic()))
        stamp = rospy.Time.now() - rospy.Duration(age)
        sent[stamp.secs, stamp.nsecs] = frame, time.monotonic()
        for stream in (frame % 2, 1 - frame % 2):  # either may come first
            message = (colours, depths)[stream][frame % len(colours)]
            message.header = Header(stamp=stamp + rospy.Duration(skew * stream), frame_id="camera")
            publishers[stream].publish(message)
        if min_results and len(get_results()) >= min_results:
            break
    deadline = time.monotonic() + timeout
    while len(get_results()) < (min_results or len(sent)) and time.monotonic() < deadline:
        time.sleep(0.02)
    return [
        {"frame": frame, "time": now - start, "latency": now - sent_time, **x}
        for (frame, sent_time), now, x in get_results()
    ]


if __name__ == "__main__":
    for _ in range(1200):
        if rosgraph.is_master_online():
            break
        time.sleep(0.1)
    else:
        sys.exit("There is no master.")
    rospy.init_node("camera", disable_signals=True)
    publishers, results = [rospy.Publisher(topic, Image, queue_size=10) for topic in TOPICS], []
    rospy.Subscriber(
        "/bitfold/result", String, lambda x: results.append((time.monotonic(), json.loads(x.data))), tcp_nodelay=True
    )
    for line in sys.stdin:
        print(json.dumps(publish_frames(**json.loads(line))), flush=True)
