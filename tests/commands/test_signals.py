"""Signals and exhausted resources, in real processes. The timeouts are generous: only the outcome is asserted."""

import errno
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from bitfold.commands.cli import main

TIMEOUT = 120
# Runs `bitfold schema` with another body, which creates a temporary directory and prints a line when it is busy.
PROGRAM = """
import hashlib, sys, tempfile, time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from bitfold.commands import cli, schema
from bitfold.common import process, signals

def run_body():
    with tempfile.TemporaryDirectory(), ThreadPoolExecutor() as pool:
        {body}

run_body.__name__, schema.schema, sys.argv[1:] = "schema", run_body, ["schema"]
cli.main()
"""
ANNOUNCE = "print('busy', flush=True); "


@contextmanager
def start_command(command, directory):
    """Yield the process. Its session identifies its descendants, even after they are orphaned."""
    (directory / "tmp").mkdir()
    environment = os.environ | {"TMPDIR": str(directory / "tmp"), "XDG_CACHE_HOME": str(directory / "cache")}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, cwd=directory, env=environment, **options) as program:
        try:
            yield program
        finally:
            with suppress(ProcessLookupError):
                os.killpg(program.pid, signal.SIGKILL)


def start_body(body, directory, prefix=()):
    return start_command([*prefix, sys.executable, "-c", PROGRAM.format(body=body)], directory)


def list_session_programs(program):
    names = []
    for pid in psutil.pids():
        with suppress(psutil.Error, ProcessLookupError):
            if os.getsid(pid) == program.pid and (member := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
                names.append(member.name())
    return names


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def assert_signal_stops(program, number, directory):
    program.send_signal(number)
    assert program.communicate(timeout=TIMEOUT)[1] == f"Stopped by {number.name}.\n"
    assert program.returncode == 128 + number
    assert not [*(directory / "tmp").iterdir(), *directory.rglob(".building-*")]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_signal_kills_the_programs_of_worker_threads(tmp_path, number):
    body = "pool.submit(process.run_program, 'sh', ['sh', '-c', 'sleep 600 & sleep 600; :'], Path()).result()"
    with start_body(body, tmp_path) as program:
        wait_until(lambda: list_session_programs(program).count("sleep") == 2)
        assert_signal_stops(program, number, tmp_path)
        wait_until(lambda: not list_session_programs(program))


@pytest.mark.parametrize(
    "body",
    [
        pytest.param(ANNOUNCE + "hashlib.pbkdf2_hmac('sha512', b'', b'', 2**31 - 1)", id="native call"),
        pytest.param(f"task = pool.submit(time.sleep, 600); {ANNOUNCE} task.result()", id="thread pool"),
    ],
)
def test_watchdog_stops_code_that_cannot_unwind(tmp_path, body):
    with start_body(body, tmp_path) as program:
        program.stdout.readline()
        time.sleep(0.2)
        assert_signal_stops(program, signal.SIGTERM, tmp_path)


def test_deferred_block_outlasts_the_watchdog(tmp_path):
    body = f"with signals.defer_signals(): {ANNOUNCE} time.sleep(2 * signals.STOP_TIMEOUT); Path('saved').touch()"
    with start_body(body, tmp_path) as program:
        program.stdout.readline()
        assert_signal_stops(program, signal.SIGTERM, tmp_path)
    assert (tmp_path / "saved").exists()


def test_command_with_its_own_handler_exits_with_0_despite_a_busy_thread(tmp_path):
    handler = "import signal; signal.signal(signal.SIGTERM, lambda *_: None); "
    body = f"{handler} ThreadPoolExecutor().submit(time.sleep, 600); {ANNOUNCE} time.sleep(3)"
    with start_body(body, tmp_path) as program:
        program.stdout.readline()
        program.terminate()
        assert program.wait(TIMEOUT) == 0


def test_sighup_is_ignored_under_nohup(tmp_path):
    body = ANNOUNCE + "time.sleep(2 * signals.STOP_TIMEOUT)"
    with start_body(body, tmp_path, ["nohup"]) as program:
        program.stdout.readline()
        program.send_signal(signal.SIGHUP)
        assert program.wait(TIMEOUT) == 0


def test_signal_during_a_build_kills_the_compilers(project, tmp_path):
    command = [sys.executable, "-c", "from bitfold.commands.cli import main; main()", "build", project.configure()]
    with start_command(command, tmp_path) as program:
        wait_until(lambda: "cc1plus" in list_session_programs(program))
        assert_signal_stops(program, signal.SIGHUP, tmp_path)
        assert "make" not in list_session_programs(program)
        wait_until(lambda: not list_session_programs(program))


@pytest.mark.parametrize("megabytes", [60, 180, 260])
def test_build_with_too_little_address_space_gives_one_message(project, tmp_path, megabytes, monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    limit = f"import resource; resource.setrlimit(resource.RLIMIT_AS, ({megabytes} << 20,) * 2)"
    command = [sys.executable, "-c", f"{limit}; from bitfold.commands.cli import main; main()"]
    with start_command([*command, "build", project.configure()], tmp_path) as program:
        errors = program.communicate(timeout=TIMEOUT)[1]
    assert program.returncode and len(errors.splitlines()) == 1 and "memory" in errors.lower()


def run_failing_command(monkeypatch, error):
    def schema():
        raise error

    monkeypatch.setattr("bitfold.commands.schema.schema", schema)
    with pytest.raises(SystemExit) as exited:
        main(["schema"])
    return exited.value.code


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        RuntimeError("[ONNXRuntimeError] : 6 : RUNTIME_EXCEPTION : Exception during initialization: std::bad_alloc"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes. Error code 12"),
        RuntimeError("can't start new thread"),
        ImportError("libtorch_cpu.so: failed to map segment from shared object"),
        OSError(errno.ENOMEM, os.strerror(errno.ENOMEM)),
        ExceptionGroup("workers", [MemoryError()]),
    ],
    ids=repr,
)
def test_allocation_failure_gives_one_message(monkeypatch, error):
    assert run_failing_command(monkeypatch, error).startswith("error: Out of memory")


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (OSError(errno.ENOSPC, "No space left on device", "out/a.npy"), "out/a.npy: No space left on device. Check.*"),
        (OSError(errno.ENOSPC, "No space left on device"), "Cannot write .* temporary directory .*: No space left.*"),
        (OSError("encoder error -2"), r"encoder error -2\."),
    ],
)
def test_os_error_gives_its_path_and_reason(monkeypatch, error, expected):
    assert re.fullmatch(f"error: {expected}", run_failing_command(monkeypatch, error))


def test_unexpected_error_keeps_its_traceback(monkeypatch):
    with pytest.raises(ZeroDivisionError):
        run_failing_command(monkeypatch, ZeroDivisionError())
