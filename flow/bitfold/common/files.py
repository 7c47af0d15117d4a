"""Writes a set of in-memory files into a temporary or staging directory."""

from collections.abc import Mapping
from pathlib import Path


def write_files(directory: Path, files: Mapping[str, str | bytes]) -> None:
    """Write `files`, by relative path. The writes are not atomic: for a user's directory, use `replace_files`."""
    for name, content in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        except OSError as error:
            error.filename = str(path)  # an error from write(), such as a full disk, has no file name
            raise
