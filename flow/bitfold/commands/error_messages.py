"""The one message for each error that is not a fault in bitfold. Any other exception keeps its traceback."""

import errno
import os
import re
import resource
from collections.abc import Iterator
from contextlib import suppress
from tempfile import gettempdir

from bitfold.common.extras import describe_missing_extra
from bitfold.runtime.errors import BitfoldError

# Native libraries report a failed allocation through their own exception types, so only the text identifies it.
ALLOCATION_FAILURE = re.compile(
    "|".join(
        [
            r"bad[_ ]alloc",  # C++: ONNX Runtime, protobuf, HiGHS
            r"(can't|cannot|could not|unable to|failed to) allocate",  # PyTorch, NumPy, ONNX Runtime's arena
            r"\bout of memory|\bMemoryError|alloc(ation)? failed",
            r"can't start new thread|pthread_create failed",
            r"failed to map segment|cannot map zero-fill pages",  # the dynamic loader
        ]
    ),
    re.IGNORECASE,
)
DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def describe_error(error: Exception, preferred_extra: str | None = None) -> str | None:
    """Return the message for `error`, or None if it is unexpected."""
    causes = list(_iterate_causes(error))
    # Without a limit, a BitfoldError knows better: a corrupt file, for instance, may declare a huge array.
    is_explained = isinstance(error, BitfoldError) and get_address_space_limit() is None
    if not is_explained and any(map(_is_allocation_failure, causes)):
        return describe_memory_exhaustion()
    for cause in causes:
        if message := describe_missing_extra(cause, preferred_extra):
            return message
    if isinstance(error, BitfoldError):
        return str(error)
    # A library may raise an error of its own while it handles a full disk, as PyTorch's writer does.
    for cause in causes:
        if isinstance(cause, OSError) and (cause is error or cause.errno in DISK_ERRORS):
            return _describe_os_error(cause)
    # Native code that ignores a failed allocation fails later in arbitrary ways, such as a SystemError.
    return describe_memory_exhaustion() if _is_near_address_space_limit() else None


def describe_memory_exhaustion() -> str:
    limit = get_address_space_limit()
    if limit is None:
        return "Out of memory. Free some memory, or use a smaller model, input or batch size."
    return (
        f"Out of memory: this process's address space is limited to {limit / 2**20:,.0f} MiB. "
        "Raise the limit (ulimit -v), or use a smaller model, input or batch size."
    )


def get_address_space_limit() -> int | None:
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return None if limit == resource.RLIM_INFINITY else limit


def _iterate_causes(error: BaseException) -> Iterator[BaseException]:
    """Yield `error` and the exceptions that led to it, including those that `from None` hides."""
    pending, visited = [error], set()
    while pending:
        if id(cause := pending.pop()) not in visited:
            visited.add(id(cause))
            yield cause
            pending += filter(None, [cause.__context__, cause.__cause__])
            pending += cause.exceptions if isinstance(cause, BaseExceptionGroup) else ()


def _is_allocation_failure(error: BaseException) -> bool:
    if isinstance(error, BitfoldError):
        return False  # its text may quote a user's file, and already explains a failed program
    return isinstance(error, MemoryError) or bool(ALLOCATION_FAILURE.search(str(error)))


def _is_near_address_space_limit() -> bool:
    if limit := get_address_space_limit():
        with suppress(OSError), open("/proc/self/status") as status:  # noqa: PTH123
            return any(line.startswith("VmPeak:") and int(line.split()[1]) * 1024 > 0.8 * limit for line in status)
    return False


def _describe_os_error(error: OSError) -> str:
    reason = (error.strerror or str(error) or type(error).__name__).rstrip(".")
    if path := error.filename2 or error.filename:
        name = f"file descriptor {path}" if isinstance(path, int) else os.fsdecode(path)
        return f"{name}: {reason}. Check the path, its permissions and the free disk space."
    if error.errno in DISK_ERRORS:
        # Writes to output files name their paths, which leaves these.
        return f"Cannot write to standard output or to the temporary directory {gettempdir()}: {reason}."
    return f"{reason}."
