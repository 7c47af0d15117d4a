import os
import platform
from threading import Thread

import numpy as np
import pytest

from bitfold.runtime.client import Client
from bitfold.runtime.diagnostics import Vectors, self_test, throughput
from bitfold.runtime.driver import Driver
from bitfold.runtime.server.tcp_server import Server
from bitfold.runtime.settings import Settings
from runtime.portable.fake_pynq import create_fake_pynq, write_package

SHAPE = (3, 2, 5)


def create_batch(frame_count, low, high):
    return np.random.default_rng(0).integers(low, high, (frame_count, *SHAPE), endpoint=True)


def test_environment_has_the_index_width_that_the_script_expects():
    expected_bits = int(os.environ.get("EXPECTED_INDEX_BITS", platform.architecture()[0][:2]))
    assert np.iinfo(np.intp).bits == expected_bits


@pytest.mark.parametrize(("low", "high"), [(0, 1), (-4, 3), (0, 255), (-2000, 2000), (-(2**23), 2**23 - 1)])
def test_batches_of_any_length_pass_through_the_driver(tmp_path, low, high):
    write_package(tmp_path, SHAPE, low, high)
    driver = Driver(folder=tmp_path, pynq=create_fake_pynq(max_transfer_bytes=1023), timeout=60)
    assert driver.clock_mhz == 100 and driver.frames_per_transfer < 100
    for frame_count in (0, 1, 3, 200, 2):
        batch = create_batch(frame_count, low, high)
        assert np.array_equal(driver(batch), batch)


def test_diagnostics_run_on_the_shipped_vectors(tmp_path):
    write_package(tmp_path, SHAPE, 0, 255)
    batch = create_batch(4, 0, 255).astype(np.float32)
    with (tmp_path / "vectors.npz").open("wb") as file:
        Vectors([batch], [batch], 0).save(file)
    driver = Driver(tmp_path, create_fake_pynq())
    assert self_test(driver) == 4
    figures = throughput(driver, 10)
    assert (figures["basis"], figures["fabric_limit_frames_per_second"]) == ("measured", 25e6)


def test_server_serves_the_driver(tmp_path):
    write_package(tmp_path, SHAPE, 0, 255)
    server, batch = Server(Driver(tmp_path, create_fake_pynq()), Settings(port=0)), create_batch(9, 0, 255)
    thread = Thread(target=server.run)
    thread.start()
    try:
        with Client(*server.address) as client:
            assert np.array_equal(client.run([batch])[0], batch)
    finally:
        server.stop()
        thread.join()
