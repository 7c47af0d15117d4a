import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from bitfold.api import Compilation, Config, InputError, build
from bitfold.runtime.diagnostics import Vectors, self_test, throughput
from bitfold.runtime.driver import Driver
from bitfold.runtime.driver.interface import Register
from bitfold.runtime.errors import DriverError, TransferTimeout
from bitfold.simulated_board import SimulatedBoard
from bitfold.simulated_board.buffers import Buffer
from bitfold.simulated_board.peripherals import Dma

ROOT = Path(__file__).parents[2]


def open_driver(design, length_bits=10, package=None):
    return Driver(package or design.directory / "deploy", SimulatedBoard.open(design.directory, length_bits))


def assert_golden(driver, design, frames=100):
    results = driver(*(batch[:frames] for batch in design.inputs))
    for result, expected in zip(results, design.outputs, strict=True):
        np.testing.assert_array_equal(result, expected[:frames], strict=True)


@pytest.fixture
def package(zynq, tmp_path):
    return shutil.copytree(zynq.directory / "deploy", tmp_path / "copy")


def test_consecutive_batches_of_any_size_match_the_golden_model(each_design):
    driver = open_driver(each_design)
    assert driver.frames_per_transfer == 12
    for frames in (0, 1, 7, 12, 13, 36, 100, 1):
        assert_golden(driver, each_design, frames)


def test_sign_classifier_matches_the_golden_model(tmp_path):
    fields = {"model_path": ROOT / "models" / "signs_w1a1.onnx", "board": "Pynq-Z2", "target_fps": 2000}
    config = Config(**fields, output_dir=tmp_path, generate_outputs=["pynq_driver"])
    build(config)
    images = Vectors.load(tmp_path / "deploy").inputs[0][:12].clip(0, 255).astype(np.uint8)
    [expected] = Compilation(config).golden.run([images.astype(np.float32)])
    assert len(np.unique(expected, axis=0)) > 6

    driver = Driver(tmp_path / "deploy", SimulatedBoard.open(tmp_path, length_bits=15))
    assert driver.frames_per_transfer == 10
    for frames in (0, 1, 7, 12):
        np.testing.assert_array_equal(driver(images[:frames]), expected[:frames], strict=True)


def test_concurrent_calls_are_serialized(zynq):
    driver = open_driver(zynq)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda frames: assert_golden(driver, zynq, frames), [100, 30, 7] * 3))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda image, flags: (image.transpose(0, 2, 3, 1), flags), r"'x0' needs the shape \[frames, 3, 5, 5\]"),
        (lambda image, flags: (image[0], flags[0]), "'x0' needs the shape"),
        (lambda image, flags: (image, flags.astype(complex)), "'x1' needs real numbers"),
        (lambda image, flags: (image, flags[:5]), "equal numbers of frames"),
        (lambda image, flags: (image,), "one array for each input"),
        (lambda image, flags: (), "one array for each input"),
        (lambda image, flags: (image / 255, flags), "'x0' takes only the integers 0 to 255"),
        (lambda image, flags: (image, np.vstack([flags[:-1], flags[-1:] * 0])), "'x1' takes only -1 and 1"),
    ],
)
def test_invalid_arrays_are_refused_and_the_driver_stays_usable(zynq, corrupt, message):
    driver = open_driver(zynq)
    with pytest.raises(InputError, match=message):
        driver(*corrupt(*zynq.inputs))
    assert_golden(driver, zynq)


def test_driver_recovers_from_a_timeout_in_mid_frame(zynq, monkeypatch):
    driver, transfer = open_driver(zynq), Dma.transfer
    with monkeypatch.context() as patch:  # half of the last image is lost
        patch.setattr(Dma, "transfer", lambda dma, x, nbytes: transfer(dma, x, nbytes=nbytes - 40 * (nbytes == 7 * 80)))
        with pytest.raises(TransferTimeout, match=r"did not finish a transfer of .* has been reset"):
            assert_golden(driver, zynq, 7)
    assert_golden(driver, zynq)


@pytest.mark.parametrize(("error", "message"), [(-1, "received 192 bytes, not 224"), (1, "DMA error")])
def test_misplaced_tlast_is_detected(zynq, monkeypatch, error, message):
    driver, write = open_driver(zynq), Driver._write_register
    with monkeypatch.context() as patch:
        patch.setattr(
            Driver,
            "_write_register",
            lambda self, address, value: write(self, address, value + error * (address == Register.FRAMES)),
        )
        with pytest.raises(DriverError, match=message):
            assert_golden(driver, zynq, 7)
    assert_golden(driver, zynq)


@pytest.mark.parametrize("omitted_method", ["flush", "invalidate"])
def test_simulated_board_detects_missing_cache_maintenance(zynq, monkeypatch, omitted_method):
    monkeypatch.setattr(Buffer, omitted_method, lambda buffer: None)
    with pytest.raises((AssertionError, RuntimeError), match=r"Arrays are not equal|while the DMA was reading"):
        assert_golden(open_driver(zynq), zynq)


@pytest.mark.parametrize("release", ["3.1", "3.1.2"])
def test_batches_of_any_size_run_under_pynq_remote(zynq, release):
    with SimulatedBoard.open(zynq.directory, length_bits=10, remote=release) as board:
        driver = Driver(zynq.directory / "deploy", board)
        for frames in (1, 2, 7, 12, 13, 100, 1):
            assert_golden(driver, zynq, frames)


def test_simulated_remote_buffers_do_not_support_slices(zynq):
    proxy, mirror = (SimulatedBoard.open(zynq.directory, remote=x).allocate((4, 8), np.uint8) for x in ("3.1", "3.1.2"))
    proxy[:2][:] = np.asarray(proxy)[:] = 1
    assert not proxy[:].any()
    with pytest.raises(ValueError, match="cannot reshape"):
        mirror[:2].invalidate()


def test_simulated_board_enforces_dma_and_register_constraints(zynq):
    board = SimulatedBoard.open(zynq.directory, length_bits=8)
    overlay, buffer = board.Overlay("accelerator.bit"), board.allocate((512,), np.uint8)
    receiver = overlay.output_dma_0.recvchannel
    for array, message in [(buffer, "1 to 255 bytes"), (buffer[:0], "1 to 255 bytes"), (buffer[4:12], "aligned")]:
        with pytest.raises((ValueError, RuntimeError), match=message):
            receiver.transfer(array)
    receiver.transfer(buffer[:8])
    with pytest.raises(RuntimeError, match="not idle"):
        receiver.transfer(buffer[:8])
    with pytest.raises(ValueError, match="must be int"):
        overlay.accelerator.write(4, np.uint32(1))


def test_frame_longer_than_a_transfer_is_refused(zynq):
    with pytest.raises(DriverError, match="frame of 80 bytes exceeds"):
        open_driver(zynq, length_bits=6)


def test_bitstream_of_another_build_is_refused(zynq, ultrascale):
    with pytest.raises(DriverError, match=f"its hash is {zynq.report['package']['hash']}, not"):
        open_driver(zynq, package=ultrascale.directory / "deploy")


@pytest.mark.parametrize(("met_mhz", "set_mhz"), [(100, 100), (140, 125), (150, 1000 / 7)])
@pytest.mark.parametrize("assumed_crystal_mhz", [50, 33.333], ids=["stock image", "patched image"])
def test_zedboard_runs_at_the_reported_clock_within_the_limit(zynq, package, met_mhz, set_mhz, assumed_crystal_mhz):
    (package / "accelerator.json").write_text(json.dumps({"clock_mhz": met_mhz}))
    with SimulatedBoard.open(zynq.directory) as board:
        board.Clocks.assumed_crystal_mhz = assumed_crystal_mhz
        assert Driver(package, board).clock_mhz == board.Clocks.true_mhz == set_mhz


def test_stock_pynq_misreports_the_zedboard_clock(zynq):
    clocks = SimulatedBoard.open(zynq.directory).Clocks
    clocks.fclk0_mhz = 100
    assert (clocks.fclk0_mhz, round(clocks.true_mhz, 1)) == (100, 66.7)


def test_handoff_divisors_never_overclock_the_design(each_design):
    with SimulatedBoard.open(each_design.directory) as board:
        board.Clocks.handoff_divisors = (4, 1)  # as Vivado computes them for a slower PLL than the boot image's
        Driver(each_design.directory / "deploy", board)
        assert board.Clocks.peak_mhz == 100
        board.Overlay("accelerator.bit")
        assert board.Clocks.peak_mhz == 250


def test_zedboard_package_of_0_3_0_runs_at_the_true_clock(zynq, package):
    fields = json.loads((package / "interface.json").read_text())
    del fields["crystal_mhz"]
    (package / "interface.json").write_text(json.dumps(fields))
    (package / "accelerator.hwh").write_text('A test wrote this: <SYSTEMINFO DEVICE="7z020" PACKAGE="clg484"/>')
    with SimulatedBoard.open(zynq.directory) as board:
        driver = Driver(package, board)
        assert driver.clock_mhz == board.Clocks.true_mhz == 100
        assert_golden(driver, zynq)


@pytest.mark.parametrize("clock_mhz", [0, "nan", None, 0.01])
def test_invalid_clock_limit_is_refused(zynq, package, clock_mhz):
    (package / "accelerator.json").write_text(json.dumps({"clock_mhz": clock_mhz}))
    with pytest.raises(DriverError, match=r"accelerator.json is damaged|cannot generate a clock of 0.01 MHz"):
        open_driver(zynq, package=package)


def test_self_test_passes_and_detects_a_mismatch(zynq, package):
    driver, vectors = open_driver(zynq, package=package), Vectors.load(package)
    assert self_test(driver) == 32
    vectors.outputs[0][20, 3] += 2
    with (package / "vectors.npz").open("wb") as file:
        vectors.save(file)
    with pytest.raises(DriverError, match=r"self-test failed: .* at \(20, 3\)"):
        self_test(driver)


def test_pipeline_stays_full_across_transfers(each_design):
    figures = throughput(open_driver(each_design), 600)
    assert figures["basis"] == "simulated"
    assert figures["frames_per_second"] == pytest.approx(each_design.report["simulated"]["frames_per_second"], rel=0.01)


@pytest.mark.parametrize("name", ["interface.json", "host.json", "vectors.npz"])
def test_truncated_package_file_is_reported(zynq, package, name):
    (package / name).write_bytes((package / name).read_bytes()[:100])
    with pytest.raises(DriverError, match=f"{name}.*damaged"):
        self_test(open_driver(zynq, package=package))


def test_package_needs_only_numpy_and_reports_a_missing_bitstream(package):
    code = """if True:
        import runpy, sys, numpy
        before = {name.split(".")[0] for name in sys.modules} | sys.stdlib_module_names
        try:
            runpy.run_module("bitfold_runtime", run_name="__main__")
        finally:
            print(*{name.split(".")[0] for name in sys.modules} - before)
    """
    result = subprocess.run([sys.executable, "-c", code, "self-test"], cwd=package, capture_output=True, text=True)
    assert result.stdout.split() == ["bitfold_runtime"]
    assert result.stderr.startswith("error: ") and "lacks accelerator.bit and accelerator.hwh" in result.stderr
    assert "has no bitstream" in (package / "README.md").read_text()
    assert not list(package.glob("accelerator.*"))
