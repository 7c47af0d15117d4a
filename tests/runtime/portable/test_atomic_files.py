"""Atomic replacement of output files."""

import os

import pytest

from bitfold.runtime.atomic_files import replace_atomically, write_atomically


def test_failed_write_keeps_the_old_content(tmp_path):
    (path := tmp_path / "result.txt").write_text("old")
    with pytest.raises(ZeroDivisionError), replace_atomically(path) as temporary:
        temporary.write_text("new")
        raise ZeroDivisionError
    assert [(file, file.read_text()) for file in tmp_path.iterdir()] == [(path, "old")]


def test_named_pipe_is_written_and_not_replaced(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_atomically(path, "result")
        assert reader.read() == b"result"
    assert path.is_fifo()
