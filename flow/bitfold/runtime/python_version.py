"""The client and the ROS nodes run on Python 3.8, as ROS Noetic has it. The rest of the runtime needs 3.10."""

import sys

MIN_VERSION = (3, 10)


def require_python_version(feature: str) -> None:
    """Exit with a message that names `feature`, if this Python is older than `MIN_VERSION`."""
    if sys.version_info < MIN_VERSION:
        required, actual = (".".join(map(str, version[:2])) for version in (MIN_VERSION, sys.version_info))
        sys.exit(
            f"error: {feature} needs Python {required} or later, but this is Python {actual}. "
            "On a board, use the Python of PYNQ 3.0 or later."
        )
