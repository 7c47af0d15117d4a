import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest

from bitfold.runtime.client import Client
from runtime.server_harness import TIMEOUT, start_server_process


@pytest.mark.parametrize(("stop_signal", "status"), [(signal.SIGTERM, 0), (signal.SIGHUP, 129)])
def test_simulated_board_is_served_and_stops_with_the_server(zynq, stop_signal, status):
    bitfold = [sys.executable, "-c", "from bitfold.commands.cli import main; main()"]
    command = [*bitfold, "serve", zynq.directory, "--on", "simulated-board"]
    with start_server_process(command, stderr=subprocess.PIPE) as (server, port), Client(port=port) as client:
        for actual, expected in zip(client.run(zynq.inputs), zynq.outputs, strict=True):
            assert np.array_equal(actual, expected)
        [bench] = psutil.Process(server.pid).children()
        server.send_signal(stop_signal)
        assert server.wait(TIMEOUT) == status and "Traceback" not in server.stderr.read()
        assert not bench.is_running() or bench.status() == psutil.STATUS_ZOMBIE
