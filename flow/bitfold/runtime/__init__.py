"""The code that runs on a board or a robot. It needs only NumPy, and imports nothing of bitfold outside this package.

Every entry point imports this file first, so it must parse on any version of Python.
"""

import sys

if sys.version_info < (3, 8):  # noqa: UP036
    sys.exit(
        "error: bitfold's runtime needs Python 3.10 or later (its client and ROS nodes: 3.8), but this is Python "
        + ".".join(map(str, sys.version_info[:2]))
        + ". On a board, use the Python of PYNQ 3.0 or later."
    )
