"""Splits Verilog text into modules, in its portable and in its primitive form."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from bitfold.runtime.errors import BitfoldError

STEP = "stitch"
MACRO = "BITFOLD_PORTABLE"
COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
SYNTHESIS_PRAGMA = re.compile(r"translate_off|synthesis_off")
DIRECTIVE = re.compile(r"`(ifn?def\s+\w+|\w*)")
MODULE = re.compile(r"\bmodule\s+\\?([^\s(#;]+).*?endmodule", re.DOTALL)
# A module's name in an instantiation, which precedes either the parameters or the instance's name and ports.
INSTANTIATION = re.compile(r"(?:\\(\S+)|\b([A-Za-z_][\w$]*+))\s*(?:#\s*\(|(?:\\\S+|[A-Za-z_][\w$]*+)\s*\()")


@dataclass(frozen=True)
class Forms:
    """Module texts by name. Modules that neither contain a cell nor are part of one are omitted."""

    portable: dict[str, str]  # the cells, and the modules that they instantiate
    primitive: dict[str, str]
    wiring: dict[str, str]  # the modules that are equal in both forms and contain cells
    cell_names: frozenset[str]  # the modules whose text differs between the forms


def split_forms(rtl: Mapping[str, str], top: str) -> Forms:
    portable, primitive = _split_modules(rtl, is_portable=True), _split_modules(rtl, is_portable=False)
    cell_names = {name for name in portable.keys() | primitive.keys() if portable.get(name) != primitive.get(name)}
    if unpaired := (portable.keys() ^ primitive.keys()) | (cell_names & {top}):
        raise BitfoldError(
            f"The primitive form of the module '{min(unpaired)}' cannot be checked: {MACRO} may select only the body "
            "of a module below the top. Build again without start_step."
        )
    if not cell_names:
        return Forms({}, {}, {}, frozenset())
    # Memories are most of the text. They are common to both forms, and Yosys is slow to read them.
    children = {name: _list_instantiated(text) for name, text in portable.items() if name not in cell_names}
    ancestors = set(cell_names)
    while parents := {name for name, used in children.items() if name not in ancestors and used & ancestors}:
        ancestors |= parents
    wiring = {name: text for name, text in portable.items() if name in ancestors - cell_names}
    return Forms(
        _select_descendants(portable, cell_names, wiring),
        _select_descendants(primitive, cell_names, wiring),
        wiring,
        frozenset(cell_names),
    )


def _split_modules(rtl: Mapping[str, str], is_portable: bool) -> dict[str, str]:
    modules = {}
    for file_name, text in rtl.items():
        for match in MODULE.finditer(_resolve_directives(file_name, text, is_portable)):
            if match[1] in modules:  # tools disagree on which definition counts
                raise _create_ambiguity_error(file_name, f"a second module '{match[1]}'")
            modules[match[1]] = match[0]
    return modules


def _resolve_directives(file_name: str, text: str, is_portable: bool) -> str:
    """Resolve the conditionals on `MACRO`. Any other directive could hide text from the simulator, and is refused."""
    if pragma := SYNTHESIS_PRAGMA.search(text):
        raise _create_ambiguity_error(file_name, pragma[0])
    first, *rest = DIRECTIVE.split(COMMENT.sub(" ", text))
    selected, conditions = [first], []
    for directive, following in zip(rest[::2], rest[1::2], strict=True):
        match directive.split():
            case [("ifdef" | "ifndef") as keyword, name] if name == MACRO:
                conditions.append(is_portable == (keyword == "ifdef"))
            case ["else"] if conditions:
                conditions[-1] = not conditions[-1]
            case ["endif"] if conditions:
                conditions.pop()
            case _:
                raise _create_ambiguity_error(file_name, f"`{directive}")
        if all(conditions):
            selected.append(following)
    if conditions:
        raise _create_ambiguity_error(file_name, "an `ifdef without `endif")
    return " ".join(selected)


def _create_ambiguity_error(file_name: str, construct: str) -> BitfoldError:
    return BitfoldError(
        f"{file_name} contains {construct}, so synthesis may read other Verilog than the checks do. "
        "Build again without start_step."
    )


def _list_instantiated(text: str) -> set[str]:
    """Return a superset of the names of the modules that `text` instantiates."""
    return {escaped or plain for escaped, plain in INSTANTIATION.findall(text)}


def _select_descendants(modules: Mapping[str, str], roots: Iterable[str], wiring: Mapping[str, str]) -> dict[str, str]:
    selected, pending = {}, sorted(roots)
    while pending:
        if (name := pending.pop()) not in selected and name not in wiring:
            selected[name] = modules[name]
            pending += sorted(_list_instantiated(modules[name]) & modules.keys())
    return selected
