"""The C compilers that generated drivers are tested with."""

import shutil
from typing import NamedTuple

import pytest

from bitfold.common.process import SEARCH_PATH

WARNING_FLAGS = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-pedantic", "-Wshadow"]


class Toolchain(NamedTuple):
    compiler: list[str]
    emulator: list[str]


# Both may fuse multiplications with sums, as GCC does by default. Undefined behaviour traps on the workstation.
TOOLCHAINS = {
    "native": Toolchain(["cc", "-fsanitize=undefined,float-cast-overflow", "-fsanitize-undefined-trap-on-error"], []),
    "arm32": Toolchain(["arm-linux-gnueabihf-gcc", "-static", "-mfpu=neon-vfpv4"], ["qemu-arm"]),
}


def find_toolchain(name):
    compiler, emulator = TOOLCHAINS[name]
    for program in compiler[:1] + emulator:
        if not shutil.which(program, path=SEARCH_PATH):
            pytest.skip(f"{program} is not installed")
    return Toolchain([*compiler, *WARNING_FLAGS, "-O2", "-ffp-contract=fast"], emulator)
