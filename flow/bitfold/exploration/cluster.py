"""The Dask workers of a sweep: those of a remote scheduler, or a local cluster.

The local cluster is a child process, `python -m bitfold.exploration.cluster`, with a session and a temporary directory
of its own. Dask's orderly shutdown waits for running tasks and leaves their compilers behind, and a terminal's Ctrl-C
would make each worker print a traceback. This way the sweep alone receives signals, and stops the whole process group.
"""

import logging
import os
import pickle
import select
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import dask
import psutil
from distributed import Client, LocalCluster, Security
from distributed.core import Status

from bitfold.runtime.errors import BitfoldError

CONNECT_TIMEOUT_SECONDS = 10
TERMINATE_TIMEOUT_SECONDS = 0.3
POLL_INTERVAL_SECONDS = 2
MAX_REPLACEMENTS_PER_WORKER = 10


@contextmanager
def open_client(scheduler: str | None, worker_count: int) -> Iterator[Client]:
    """Connect to the address `scheduler`, or else to `worker_count` new workers, which are restarted if they die."""
    for name in ("distributed", "distributed.client"):  # the sweep reports failures itself
        logging.getLogger(name).setLevel(logging.CRITICAL)
    with dask.config.set({"distributed.admin.large-graph-warning-threshold": "2GB"}), ExitStack() as stack:
        security = None
        if not scheduler:
            security = Security.temporary()  # without TLS, any user of this machine could run code in the workers
            scheduler = stack.enter_context(_start_local_cluster(worker_count, security))
        yield stack.enter_context(_connect_client(scheduler, security))


def _connect_client(scheduler: str, security: Security | None) -> Client:
    try:
        return Client(scheduler, timeout=CONNECT_TIMEOUT_SECONDS, security=security)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise BitfoldError(
            f"No Dask scheduler answers at {scheduler} ({error}). Give the address that `dask scheduler` prints."
        ) from None


@contextmanager
def _start_local_cluster(worker_count: int, security: Security) -> Iterator[str]:
    """Yield the scheduler's address."""
    with (
        TemporaryDirectory(prefix="bitfold-sweep-") as directory,
        Path(directory, "cluster.log").open("w+", errors="replace") as log,
        subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=os.environ | {"TMPDIR": directory},
            start_new_session=True,
        ) as process,
    ):
        try:
            assert process.stdin and process.stdout
            pickle.dump((worker_count, security), process.stdin)
            process.stdin.flush()
            if not (address := process.stdout.readline().decode().strip()):
                log.seek(0)
                reason = (log.read().strip() or "it was killed").splitlines()[-1]
                raise BitfoldError(f"The local Dask cluster did not start: {reason}. Try fewer --workers.")
            yield address
        finally:
            _terminate_process_group(process.pid)


def _terminate_process_group(leader_pid: int) -> None:
    processes = psutil.Process(leader_pid).children(recursive=True)
    # SIGTERM first: multiprocessing's resource tracker ignores it, and then unlinks the workers' named semaphores.
    os.killpg(leader_pid, signal.SIGTERM)
    psutil.wait_procs(processes, TERMINATE_TIMEOUT_SECONDS)
    os.killpg(leader_pid, signal.SIGKILL)  # the group still exists, because its leader has not been reaped


def _serve_local_cluster() -> None:
    """Read the settings from stdin, write the address to stdout, and run until stdin closes."""
    worker_count, security = pickle.load(sys.stdin.buffer)
    address_pipe = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # nobody would read the workers' output from the pipe
    with LocalCluster(
        n_workers=worker_count,
        threads_per_worker=1,
        memory_limit=0,
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # it serves some pages even without a dashboard
        silence_logs=logging.CRITICAL,
        security=security,
    ) as cluster:
        print(cluster.scheduler_address, file=address_pipe, flush=True)
        replacement_count = 0
        # stdin becomes readable only at its end, when the sweep has been killed.
        while not select.select([sys.stdin], [], [], POLL_INTERVAL_SECONDS)[0]:
            replacement_count += _replace_closed_workers(cluster, worker_count)
            if replacement_count > MAX_REPLACEMENTS_PER_WORKER * worker_count:
                break  # the sweep then reports the lost scheduler


def _replace_closed_workers(cluster: LocalCluster, worker_count: int) -> int:
    """Return their count. Without this, a sweep would wait forever for a worker that shut itself down.

    Dask restarts a worker that crashes, but not one that closes after a failed heartbeat or a broken connection.
    """
    for name, nanny in list(cluster.workers.items()):
        if nanny.status in (Status.closed, Status.failed):
            cluster.workers.pop(name, None)
    if missing_count := worker_count - len(cluster.workers):
        cluster.scale(worker_count)
        with suppress(TimeoutError):  # the next poll counts it again
            cluster.wait_for_workers(worker_count, CONNECT_TIMEOUT_SECONDS)
    return missing_count


if __name__ == "__main__":
    _serve_local_cluster()
