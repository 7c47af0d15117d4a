"""Runs a deployment package's own runtime on the simulated board, in a process in which it cannot import bitfold.

The installed runtime would pass with a package that lacks a module, or that depends on the compiler.
"""

import pkgutil
import sys
from importlib import import_module
from pathlib import Path

import numpy as np

from bitfold import runtime
from bitfold.common import process
from bitfold.runtime.driver import read_package
from bitfold.simulated_board import SimulatedBoard

PACKAGE_NAME = "bitfold_runtime"
OPTIONAL_LIBRARIES = {"PIL", "av", "pillow_heif"}  # detection needs them, and the core install has none
OUTPUTS_FILE = "outputs.npz"


def run_packaged_driver(directory: Path, bench_program: Path, length_bits: int, frame_count: int) -> list[np.ndarray]:
    """Return the outputs for the first `frame_count` test vectors of the package in the temporary `directory`."""
    command = [sys.executable, "-m", __name__, str(bench_program), str(length_bits), str(frame_count)]
    # The caller may have found bitfold through a changed sys.path. The package is found in the working directory.
    environment = {"PYTHONPATH": str(Path(__file__).parents[2]), "PYTHONSAFEPATH": ""}
    process.run_program("The deployment package's check on the simulated board", command, directory, environment)
    with np.load(directory / OUTPUTS_FILE) as outputs:
        return list(outputs.values())


def _import_packaged_modules() -> None:
    """Import the package's copy of every module of the runtime, including those that a classifier never loads."""
    modules = list(pkgutil.walk_packages(runtime.__path__, f"{runtime.__name__}."))
    for name in [name for name in sys.modules if name.partition(".")[0] == "bitfold"]:
        del sys.modules[name]
    sys.modules["bitfold"] = None  # type: ignore[assignment]  # makes every import of it fail
    for module in modules:
        try:
            import_module(module.name.replace(runtime.__name__, PACKAGE_NAME, 1))
        except ModuleNotFoundError as error:
            if error.name not in OPTIONAL_LIBRARIES:
                raise


def _run_check(bench_program: Path, length_bits: int, frame_count: int) -> None:
    directory = Path.cwd()
    interface, _ = read_package(directory)
    with SimulatedBoard(bench_program, interface, length_bits) as board:
        _import_packaged_modules()
        vectors = import_module(f"{PACKAGE_NAME}.diagnostics").Vectors.load(directory)
        driver = import_module(f"{PACKAGE_NAME}.driver").Driver(directory, board)
        np.savez(OUTPUTS_FILE, *driver.run([batch[:frame_count] for batch in vectors.inputs]))


if __name__ == "__main__":
    try:
        _run_check(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {error}")
