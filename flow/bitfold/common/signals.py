"""Stops a command on SIGINT, SIGTERM or SIGHUP.

The handler kills the external programs and raises `KeyboardInterrupt`, so that `with` and `finally` blocks clean up.
That is not always enough: Python runs no handler during a native call, and leaving a thread pool waits for its tasks.
A watchdog thread therefore ends the process, with the same cleanup, if it is still running after `STOP_TIMEOUT`.
"""

import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import NoReturn

import psutil

from bitfold.common import process

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
STOP_TIMEOUT = 1.25  # seconds; the rest of the documented 2 s is for `exit_process`
JOIN_TIMEOUT = 0.25
SHOW_CURSOR = "\x1b[?25h"

_exit_lock = threading.Lock()


class SignalHandler:
    """A context manager that installs itself for `STOP_SIGNALS`. `received` is the first signal that arrived."""

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self.is_watchdog_armed = False  # by any stop signal, even one that another handler received

    def __enter__(self) -> None:
        # A signal that is ignored stays ignored: that is how nohup works.
        numbers = [number for number in _get_catchable_signals() if signal.getsignal(number) != signal.SIG_IGN]
        self._previous_handlers = {number: signal.signal(number, self) for number in numbers}

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)
        if self.received:
            process.stop_requested.clear()  # the process goes on, and may run another command

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.received is None:  # a second signal must not interrupt the cleanup
            self.received = signal.Signals(number)
            process.stop_programs()
            raise KeyboardInterrupt

    def start_watchdog(self) -> None:
        # The C-level handler writes each signal's number to this pipe, even while the main thread is in native code.
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))  # a child's signals are its own
        threading.Thread(target=self._enforce_timeout, args=[reader], name="signal watchdog", daemon=True).start()

    def _enforce_timeout(self, reader: int) -> None:
        while (number := os.read(reader, 1)[0]) not in STOP_SIGNALS:
            pass
        self.is_watchdog_armed = True
        time.sleep(STOP_TIMEOUT)
        # Another handler means that the signal is deferred while outputs are published, or that a server handles it.
        while signal.getsignal(number) is not self:
            time.sleep(0.05)
        exit_after_signal(signal.Signals(number))


def exit_after_signal(number: signal.Signals) -> NoReturn:
    exit_process(128 + number, f"Stopped by {number.name}.\n")


def exit_process(status: int, message: str = "") -> NoReturn:
    """Kill all child processes, remove all temporary directories, and exit even if other threads still run."""
    _exit_lock.acquire()  # the main thread and the watchdog may both get here
    try:
        process.stop_programs()
        process.kill_process_trees(psutil.Process().children())
        # A worker thread whose program was killed is now removing its own directories, and must not be cut short.
        deadline = time.monotonic() + JOIN_TIMEOUT
        for thread in threading.enumerate():
            if not thread.daemon and thread is not threading.main_thread() and thread.is_alive():
                thread.join(max(0, deadline - time.monotonic()))
        # Each live TemporaryDirectory has a finalizer, which a normal exit would run through this function.
        weakref.finalize._exitfunc()  # type: ignore[attr-defined]
        with suppress(OSError):  # after SIGHUP there may be no terminal
            print(SHOW_CURSOR * sys.stderr.isatty() + message, end="", file=sys.stderr, flush=True)
            sys.stdout.flush()
    finally:
        os._exit(status)


@contextmanager
def defer_signals() -> Iterator[None]:
    """Deliver `STOP_SIGNALS` only after the block, which the watchdog does not interrupt either."""
    pending: list[int] = []
    handlers = {
        number: signal.signal(number, lambda number, _: pending.append(number)) for number in _get_catchable_signals()
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for pending_number in pending:
            signal.raise_signal(pending_number)


def _get_catchable_signals() -> tuple[signal.Signals, ...]:
    """Only the main thread may install a signal handler."""
    return STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
