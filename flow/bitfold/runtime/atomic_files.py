"""Atomic file replacement: however a command ends, an output file has either its old or its new content."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

from .errors import BitfoldError


@contextmanager
def replace_atomically(path: Path | str) -> Iterator[Path]:
    """Yield a temporary path to write, which replaces `path` if the block succeeds and is removed otherwise.

    The temporary path has the suffix of `path`, from which many writers select their format. An `OSError` becomes a
    `BitfoldError` that names `path`.
    """
    target = Path(os.path.realpath(path))  # write through a symbolic link instead of replacing it
    if target.is_char_device() or target.is_fifo():  # replacing /dev/null or a pipe would destroy it
        yield target
        return
    temporary = target.with_name(f".partial-{uuid4().hex[:12]}{target.suffix}")
    # As a finalizer, this also runs if a signal ends the process before this block has unwound.
    remove_temporary = weakref.finalize(replace_atomically, temporary.unlink, missing_ok=True)
    try:
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            yield temporary
            temporary.replace(target)
        finally:
            remove_temporary()
    except OSError as error:
        raise BitfoldError(
            f"Cannot write {path}: {error.strerror or error}. Check the path, its permissions and the free disk space."
        ) from None


def write_atomically(path: Path | str, content: str | bytes) -> None:
    with replace_atomically(path) as temporary:
        temporary.write_bytes(content.encode() if isinstance(content, str) else content)
