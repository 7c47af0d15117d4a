"""Prints lines that contain file names."""

import sys


def print_line(line: str) -> None:
    """A file name may hold bytes that the terminal's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    print(line.encode(encoding, "backslashreplace").decode(encoding), flush=True)
