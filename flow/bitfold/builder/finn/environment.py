"""Locates FINN's own Python environment and the vendor tools that it drives, without importing FINN."""

import os
import re
import shutil
import sys
from pathlib import Path
from tempfile import gettempdir

from bitfold.runtime.errors import BitfoldError

PYTHON_VARIABLE = "BITFOLD_FINN_PYTHON"
LAST_VITIS_HLS_RELEASE = (2024, 2)  # later releases replace `vitis_hls` with `vitis-run`


def find_finn_python() -> Path:
    """Return the interpreter of FINN's environment, which by default is this environment's path plus `-finn`."""
    default = f"{Path(sys.prefix).resolve()}-finn/bin/python"
    python = Path(os.environ.get(PYTHON_VARIABLE) or default).absolute()
    if not python.is_file():
        raise BitfoldError(
            f"The back end 'finn_hls' runs FINN in an environment of its own, and {python} does not exist. Run "
            f"`make env` in a clone, or create it as docs/install.md describes and set {PYTHON_VARIABLE} to its python."
        )
    return python


def find_missing_vendor_tool() -> str | None:
    """Return why FINN cannot run Vivado and Vitis HLS on this machine, or None if it can."""
    # FINN takes the release number from this path too.
    match = re.search(r"\b(20\d\d)\.([12])\b", os.environ.get("XILINX_VIVADO", ""))
    is_recent = match and (int(match[1]), int(match[2])) > LAST_VITIS_HLS_RELEASE
    for program in ("vivado", "vitis-run" if is_recent else "vitis_hls"):
        if not shutil.which(program):
            return f"'{program}' is not on the PATH"
    return None if match else "XILINX_VIVADO does not name a release's directory"


def require_plain_temporary_directory() -> None:
    """FINN writes paths into shell scripts and Tcl unquoted, so it works under TMPDIR, not in the output directory."""
    if not re.fullmatch(r"[A-Za-z0-9_./-]+", gettempdir()):
        raise BitfoldError(
            f"FINN's scripts cannot run in the temporary directory '{gettempdir()}'. "
            "Set TMPDIR to a path of only letters, digits, dots, dashes and underscores."
        )
