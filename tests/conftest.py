import os
import signal
from functools import partial
from pathlib import Path

import pytest
from hypothesis import settings

pytest_plugins = ["built_designs", "projects"]

REGRESSION_SEEDS = [
    402,  # a refresh of the DDR delays the last frame
    578,  # a converter between two external layers is too slow
    622,  # the frames that waited for the DDR's first read leave faster than the input's rate
]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests themselves fill the cores


def pytest_configure():
    """A run in the background or under nohup ignores these signals, and the commands under test would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


def pytest_addoption(parser):
    parser.addoption("--networks", type=int, default=4, help="how many random networks to take through RTL")


def pytest_generate_tests(metafunc):
    if "network_seed" in metafunc.fixturenames:
        metafunc.parametrize("network_seed", sorted({*range(metafunc.config.getoption("networks")), *REGRESSION_SEEDS}))
    if "writable_seed" in metafunc.fixturenames:
        metafunc.parametrize("writable_seed", range(metafunc.config.getoption("networks") // 4))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "shared_directory" in item.fixturenames:
            item.add_marker("shared_data")


@pytest.fixture(scope="session")
def shared_directory():
    """The reference data beside the checkout, which is not part of the repository."""
    directory = Path(__file__).parents[2] / "shared"
    if not directory.is_dir():
        pytest.skip(f"{directory} is absent")
    return directory


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return fail_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return fail_skip_in_ci((yield))


def fail_skip_in_ci(report):
    """CI installs every tool, so a skip there would hide an untested feature."""
    if report.skipped and os.environ.get("CI") and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"A test may not skip in CI. {report.longrepr[2]}"
    return report


@pytest.fixture
def unoptimized_simulators(monkeypatch):
    """For simulations that take milliseconds, where compiling them is most of the time."""
    from bitfold.simulation import verilator

    monkeypatch.setattr(verilator, "compile_program", partial(verilator.compile_program, optimization="-O0"))
