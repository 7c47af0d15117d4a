"""The probes of `bitfold doctor`. Each runs a tool on a small input, in the way that a build does."""

import re
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.metadata import PackageNotFoundError, requires, version
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

from packaging.requirements import Requirement
from platformdirs import user_cache_path

from bitfold.builder.finn import environment as finn_environment
from bitfold.common import process
from bitfold.common.extras import EXTRAS, Extra
from bitfold.runtime.errors import BitfoldError

AND_GATE = "module testbench(input a, b, output c); assign c = a & b; endmodule\n"
FINN_SCRIPT = "from importlib.metadata import version; print(version('finn-plus'))"


@dataclass(frozen=True)
class Probe:
    """`check` gets an empty directory, and returns what it found or raises `BitfoldError` with the remedy."""

    name: str
    needed_for: str
    check: Callable[[Path], str]
    optional: bool = False

    def run_check(self) -> tuple[bool, str]:
        """Return whether the check passed, and its result or its error."""
        try:
            with TemporaryDirectory(prefix="bitfold-") as directory:
                return True, self.check(Path(directory))
        except (BitfoldError, OSError, ImportError) as error:
            return False, str(error)


def _check_packages(_: Path) -> str:
    for requirement in map(Requirement, requires("bitfold") or []):
        if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
            continue
        name, remedy = requirement.name, f"Run: pip install '{requirement}'"
        try:
            installed = version(name)
        except PackageNotFoundError:
            raise BitfoldError(f"{name} is not installed. {remedy}") from None
        if not requirement.specifier.contains(installed, prereleases=True):
            raise BitfoldError(f"{name} {installed} is installed, but bitfold needs {requirement.specifier}. {remedy}")
    names = ("bitfold", "qonnx", "onnxruntime")
    return ", ".join([f"Python {sys.version.split()[0]}", *(f"{name} {version(name)}" for name in names)])


def _check_cache(_: Path) -> str:
    try:
        directory = user_cache_path("bitfold", ensure_exists=True)
        TemporaryFile(dir=directory).close()
    except OSError as error:
        raise BitfoldError(f"{error}. Set XDG_CACHE_HOME to a writable directory.") from None
    return f"{directory}, {sum(path.stat().st_size for path in directory.iterdir()) / 1e6:,.0f} MB"


def _check_verilator(directory: Path) -> str:
    from bitfold.simulation import verilator

    if " " in (program := str(Path(verilator.require_verilator()).resolve())):
        raise BitfoldError(f"Verilator cannot run from {program}. Install it under a path without spaces.")
    release = process.run_program("Verilator", [program, "--version"], directory).strip()
    if not re.match(r"Verilator ([5-9]|\d\d)\.", release):
        raise BitfoldError(f"{release} is too old. Install Verilator 5, as `make env` does.")
    # The directory's name makes the source unique, so that the cache cannot answer.
    files = {"gate.v": AND_GATE, "main.cpp": f"int main() {{}} // {directory.name}\n"}
    simulator = verilator.compile_program(files, [])
    try:
        process.run_program("The simulation", [simulator], directory)
    finally:
        for path in simulator.parent.glob(f"{simulator.name}*"):
            path.unlink()
    return f"{release.split()[1]}, with make and a C++ compiler"


def _check_yosys(directory: Path) -> str:
    from bitfold.synthesis import yosys

    yosys.run_script(["read_verilog gate.v", "techmap", "abc -lut 6"], {"gate.v": AND_GATE}, directory)
    return version("pyosys")


def _check_extra(extra: Extra, _: Path) -> str:
    if missing := extra.missing_modules:
        raise BitfoldError(f"Missing: {', '.join(missing)}. Run: {extra.install_command}")
    return "installed"


def _check_finn(directory: Path) -> str:
    python = finn_environment.find_finn_python()
    release = process.run_program(str(python), [python, "-I", "-c", FINN_SCRIPT], directory).strip()
    return f"finn-plus {release}, in {python.parents[1]}"


def _check_vivado(_: Path) -> str:
    if not (program := shutil.which("vivado")):
        raise BitfoldError("'vivado' is not on the PATH. Source its settings64.sh.")
    return f"{program} (found, not run)"


def _check_vitis_hls(_: Path) -> str:
    if missing := finn_environment.find_missing_vendor_tool():
        raise BitfoldError(f"{missing}. Source the settings64.sh of Vivado and Vitis HLS.")
    finn_environment.require_plain_temporary_directory()
    return "found, not run"


PROBES = (
    Probe("Packages", "everything", _check_packages),
    Probe("Cache", "simulation and synthesis", _check_cache),
    Probe("Verilator", "simulation, and so every output but estimate_reports", _check_verilator),
    Probe("Yosys", "every output but estimate_reports", _check_yosys),
    *(
        Probe(f"Extra {extra.name}", extra.purpose, partial(_check_extra, extra), optional=True)
        for extra in EXTRAS.values()
    ),
    Probe("FINN", "the back end finn_hls", _check_finn, optional=True),
    Probe("Vivado", "bitfile", _check_vivado, optional=True),
    Probe("Vitis HLS", "the IP of the back end finn_hls", _check_vitis_hls, optional=True),
)
