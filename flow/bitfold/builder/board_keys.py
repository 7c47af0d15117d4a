"""Validates the config keys that select or describe a board. Each function raises `ValueError`, as pydantic expects."""

import re
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path

from bitfold.common.boards import BOARD_ALIASES, BOARDS, VERSAL_BOARDS, Board
from bitfold.common.devices import SUPPORTED_FAMILIES, ZYNQ_7000, Device, has_package_and_speed_grade
from bitfold.common.user_files import normalize_name
from bitfold.runtime.errors import BitfoldError

PROCESSOR_KEYS = ("board_part", "board_preset_file", "crystal_mhz")
BOARD_KEYS = ("board", "fpga_part", *PROCESSOR_KEYS)

# These values are written into Tcl, JSON and Markdown, so no pattern allows a quote, a brace, a bracket or a backslash.
BOARD_NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9 _.+()-]{0,63}"
BOARD_PART_PATTERN = r"([A-Za-z0-9_.-]+:[A-Za-z0-9_.-]+:[A-Za-z0-9_.-]+)(:[0-9.]+)?"
PART_PATTERN = r"[A-Za-z0-9_-]{1,64}"

MAX_PRESET_BYTES = 1_000_000
CRYSTAL_RANGE_MHZ = (30, 60)  # of a Zynq-7000's PS_CLK
ULTRASCALE_CRYSTAL_MHZ = 100 / 3  # which PYNQ assumes on a Zynq UltraScale+
MISSPELLING_SIMILARITY = 0.8  # by difflib's ratio: one wrong character in a name of five or more

_NAMES_BY_NORMALIZED_NAME = {normalize_name(name): BOARD_ALIASES.get(name, name) for name in (*BOARDS, *BOARD_ALIASES)}


def resembles_part(name: str) -> bool:
    return bool(re.match(r"(?i)x(?:[ca]|qr?)[a-z]{0,2}\d", name))


def validate_part(part: str) -> str:
    if not re.fullmatch(PART_PATTERN, part):
        raise ValueError(f"{part!r} is no part name. Give one such as xc7z020clg400-1.")
    if board := _NAMES_BY_NORMALIZED_NAME.get(normalize_name(part)):
        raise ValueError(f"'{part}' is a board, with the part {BOARDS[board].part}. Give it as 'board'.")
    try:
        Device.from_part(part)
    except BitfoldError as error:
        raise ValueError(str(error)) from None
    return part


def validate_board_name(name: str) -> str:
    """Return a known board's canonical name, or any other name unchanged."""
    if known_name := _NAMES_BY_NORMALIZED_NAME.get(normalize_name(name)):
        return known_name
    if name.upper() in VERSAL_BOARDS:
        raise ValueError(f"the {name} has a Versal, and {SUPPORTED_FAMILIES}.")
    if not re.fullmatch(BOARD_NAME_PATTERN, name):
        raise ValueError(
            f"{name!r} is no board name. Use at most 64 ASCII letters, digits, spaces and the characters _.+()-, "
            "starting with a letter or digit."
        )
    return name


def validate_board_part(name: str) -> str:
    """Return the name as Vivado lists it, in lower case, and without its version."""
    if not (match := re.fullmatch(BOARD_PART_PATTERN, name)):
        raise ValueError(
            f"{name!r} is not the name of a board file. Give one that Vivado's get_board_parts lists, such as "
            "digilentinc.com:eclypse-z7:part0."
        )
    return match[1].lower()


def read_preset(path: Path) -> str:
    """Return the Tcl of a processor preset, as Vivado saves it."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_PRESET_BYTES + 1)
    except OSError as error:
        raise BitfoldError(f"Cannot read {path}: {error.strerror}. Check 'board_preset_file'.") from None
    text = data.decode("utf-8-sig", errors="replace")
    if len(data) > MAX_PRESET_BYTES or not re.search(r"\bproc\s+apply_preset\b", text):
        raise BitfoldError(
            f"{path} is not a processor preset: a Tcl file of at most {MAX_PRESET_BYTES:,} bytes that defines "
            "apply_preset. Save one from the Zynq block's dialog in Vivado, with Presets > Save Configuration."
        )
    return text


def validate_preset_file(path: Path) -> Path:
    try:
        read_preset(path)
    except BitfoldError as error:
        raise ValueError(str(error)) from None
    return path


def define_board(name: str, part: str | None, board_part: str | None, crystal_mhz: float | None) -> Board:
    """Return the known board `name` with the given overrides, or else a custom board with `part`."""
    board = BOARDS.get(name) or Board(part or "")
    if board_part:
        board = replace(board, board_files=(board_part,))
    # The driver reads a Zynq-7000's clock registers if it has a crystal frequency, so no other device may have one.
    if crystal_mhz and Device.from_part(board.part).processor == ZYNQ_7000:
        board = replace(board, crystal_mhz=crystal_mhz)
    return board


def validate_board_keys(
    name: str | None, part: str | None, processor_keys: list[str], crystal_mhz: float | None
) -> None:
    """Check the combination of the keys. `processor_keys` lists the given ones of `PROCESSOR_KEYS`."""
    if not name:
        if not part:
            raise ValueError(
                "give 'board', such as Pynq-Z2, KV260 or ZCU104, or 'fpga_part', such as xc7a100tcsg324-1."
            )
        if processor_keys:
            raise ValueError(f"'{processor_keys[0]}' describes a board, so it needs 'board'. Give any name.")
        return
    if known_board := BOARDS.get(name):
        if part and Device.from_part(part) != Device.from_part(known_board.part):
            raise ValueError(
                f"'fpga_part' is not the {name}'s {known_board.part}. Remove one key or, for a custom board, give "
                "'board' another name."
            )
        part = known_board.part
    # A misspelled board beside its own part would otherwise build without its board file and crystal frequency.
    elif not part or (not processor_keys and _find_nearest_boards(name, MISSPELLING_SIMILARITY)):
        raise ValueError(f"key 'board': {describe_unknown_board(name, has_part=bool(part))}")
    _validate_processor_keys(name, part, processor_keys, crystal_mhz)


def _validate_processor_keys(name: str, part: str, processor_keys: list[str], crystal_mhz: float | None) -> None:
    processor, (min_mhz, max_mhz) = Device.from_part(part).processor, CRYSTAL_RANGE_MHZ
    if not processor:
        if processor_keys:
            raise ValueError(f"'{processor_keys[0]}' configures a Zynq's processor, and {part} has none. Remove it.")
    elif not has_package_and_speed_grade(part):
        raise ValueError(
            f"'fpga_part' {part} lacks the package or speed grade that a bitstream for the {name} needs. Give the part "
            "as Vivado writes it, such as xc7z020clg400-1 or xczu3eg-sbva484-1-e."
        )
    elif crystal_mhz is None:
        if processor == ZYNQ_7000 and name not in BOARDS:
            raise ValueError(
                f"the custom board '{name}' needs 'crystal_mhz', the frequency at its pin PS_CLK: usually 33.333 or "
                "50. The driver computes the accelerator's clock from it."
            )
    elif processor == ZYNQ_7000:
        if not min_mhz <= crystal_mhz <= max_mhz:
            raise ValueError(f"'crystal_mhz' must be from {min_mhz} to {max_mhz} on a Zynq-7000, not {crystal_mhz:g}.")
    elif abs(crystal_mhz / ULTRASCALE_CRYSTAL_MHZ - 1) > 0.001:
        raise ValueError(
            f"'crystal_mhz' is {crystal_mhz:g}, but on a Zynq UltraScale+ the driver relies on PYNQ, which assumes "
            "33.333. If your image reports the true clock, remove the key. Otherwise give only 'fpga_part', for IP."
        )


def describe_unknown_board(name: str, has_part: bool) -> str:
    if resembles_part(name):
        return f"'{name}' is a part, not a board. Give it as 'fpga_part'."
    if nearest := _find_nearest_boards(name, 0.6):
        suggestion = f"Did you mean {' or '.join(map(repr, nearest))}?"
    else:
        suggestion = f"Use one of: {', '.join(BOARDS)}."
    if has_part:
        return f"'{name}' is unknown. {suggestion} A custom board needs a less similar name, or 'board_part'."
    return f"'{name}' is unknown. {suggestion} A custom board also needs 'fpga_part', in a config."


def _find_nearest_boards(name: str, min_similarity: float) -> list[str]:
    matches = get_close_matches(normalize_name(name), _NAMES_BY_NORMALIZED_NAME, n=3, cutoff=min_similarity)
    return list(dict.fromkeys(_NAMES_BY_NORMALIZED_NAME[match] for match in matches))
