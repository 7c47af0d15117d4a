"""Applies `ip_name` to finished Verilog, so that the modules of two builds never share a name.

| The generator's name     | With the name `net`  |
|--------------------------|----------------------|
| `accelerator`            | `net`                |
| `accelerator.conv0_unit` | `net.conv0_unit`     |
| `accelerator_shell`      | `net_shell`          |
| `bitfold_spread`, a cell | `net_bitfold_spread` |

It runs before every check, so the checks read the Verilog that ships.
"""

import re
from collections.abc import Mapping

from bitfold.common.ip_names import DEFAULT_IP_NAME

# Each pattern starts with literal text, because a search that starts with an assertion is many times slower.
COMMENT = re.compile(r"/(?:/[^\n]*|\*.*?\*/)", re.DOTALL)
MODULE_DECLARATION = re.compile(r"module(?<![\w$\\.]module)\s+\\?([^\s(#;]+)")


def apply_ip_name(files: Mapping[str, str], ip_name: str) -> dict[str, str]:
    """Rename the files, the modules that they declare, and the top module, which a shell only instantiates."""
    declared = {name for text in files.values() for name in MODULE_DECLARATION.findall(COMMENT.sub(" ", text))}
    # A whole identifier. An escaped one may contain dots.
    names = map(re.escape, sorted(declared | {DEFAULT_IP_NAME}))
    identifier = re.compile("|".join(rf"{name}(?<![\w$.]{name})(?![\w$.])" for name in names))
    return {
        _add_prefix(name, ip_name): identifier.sub(lambda match: _add_prefix(match[0], ip_name), text)
        for name, text in files.items()
    }


def _add_prefix(name: str, ip_name: str) -> str:
    if name.startswith(DEFAULT_IP_NAME):
        return ip_name + name.removeprefix(DEFAULT_IP_NAME)
    return f"{ip_name}_{name}"
