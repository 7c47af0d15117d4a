import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from bitfold.common import process
from bitfold.runtime.errors import BitfoldError


def test_environment_overrides_variables_and_tmpdir_is_private(tmp_path):
    script = 'touch "$TMPDIR/left"; echo "$NAME:$PATH:$TMPDIR"'
    output = process.run_program("sh", ["/bin/sh", "-c", script], tmp_path, {"NAME": "a b", "PATH": "/bin"})
    name, path, temporary_directory = output.strip().split(":")
    assert (name, path) == ("a b", "/bin") and not Path(temporary_directory).exists()


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("print('a\\nError: first\\nError: second'); exit(2)", "Error: first"),
        ("print('a\\nlast line'); exit(2)", "last line"),
        ("error = 1; raise MemoryError", "MemoryError"),
        ("import os; os.kill(os.getpid(), 9)", "it was ended by signal 9 .*memory.*"),
        ("import os; os.write(1, b'\\xff error'); exit(1)", ". error"),
    ],
)
def test_failure_is_one_line(tmp_path, script, expected):
    with pytest.raises(BitfoldError, match=rf"^The tool failed: {expected}$"):
        process.run_program("The tool", [sys.executable, "-c", script], tmp_path)


def test_exception_in_the_block_kills_descendants_in_other_sessions(tmp_path):
    command = ["sh", "-c", "setsid sleep 600 & echo $!; wait"]
    with pytest.raises(LookupError), process.start_program(command, tmp_path, stdout=subprocess.PIPE) as program:
        grandchild = psutil.Process(int(program.stdout.readline()))
        raise LookupError
    with suppress(psutil.TimeoutExpired):  # it stays a zombie if the container's init does not reap it
        grandchild.wait(2)
    assert not grandchild.is_running() or grandchild.status() == psutil.STATUS_ZOMBIE


def test_result_is_cached_by_its_inputs_and_failure_is_not(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with pytest.raises(ZeroDivisionError):
        process.get_cached_bytes("test", ["a", "b"], lambda _: 1 / 0)
    assert process.get_cached_bytes("test", ["a", "b"], lambda _: b"first") == b"first"
    assert process.get_cached_bytes("test", ["a", "b"], lambda _: b"second") == b"first"
    assert process.get_cached_bytes("test", ["ab"], lambda _: b"third") == b"third"
