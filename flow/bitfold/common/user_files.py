"""Reads the JSON, YAML and NumPy files that users write, with one message for each kind of error."""

import json
import re
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bitfold.runtime.errors import BitfoldError

if TYPE_CHECKING:
    import numpy as np

MAX_JSON_BYTES, MAX_YAML_BYTES = 10_000_000, 200_000


def read_json_object(path: Path) -> dict[str, Any]:
    """Return the file's top-level object. A .yaml or .yml file, which finn-plus's configs often are, is YAML."""

    def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        seen: dict[str, Any] = {}
        for key, value in pairs:
            if seen.setdefault(key.strip().lower(), value) not in [value]:  # `!=` would be true for any NaN
                raise BitfoldError(f"{path}: the key '{key}' is given twice, with different values. Keep one.")
        return {key.strip(): value for key, value in pairs}

    try:
        with path.open("rb") as file:
            data = file.read(MAX_JSON_BYTES + 1)
        if len(data) > MAX_JSON_BYTES:
            raise BitfoldError(f"{path} is larger than {MAX_JSON_BYTES:,} bytes. Is it the JSON file that you meant?")
        if not data.strip():
            raise BitfoldError(f"{path} is empty. Was it saved?")
        is_yaml = path.suffix.lower() in (".yaml", ".yml")
        fields = _parse_yaml(path, data, build_object) if is_yaml else json.loads(data, object_pairs_hook=build_object)
    except OSError as error:
        raise BitfoldError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except json.JSONDecodeError as error:
        raise BitfoldError(
            f"{path}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}). "
            "JSON needs straight double quotes, and allows no comments or trailing commas."
        ) from None
    except ValueError, RecursionError:
        raise BitfoldError(f"{path} is not a JSON file in UTF-8. Save it as one.") from None
    if not isinstance(fields, dict):
        raise BitfoldError(f'{path} must contain one JSON object, {{"key": value, ...}}, or one YAML mapping.')
    return fields


def _parse_yaml(path: Path, data: bytes, build_object: Callable[[list[tuple[str, Any]]], dict[str, Any]]) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            return build_object([(str(key), value) for key, value in self.construct_pairs(node, deep=True)])

    if len(data) > MAX_YAML_BYTES:
        raise BitfoldError(f"{path} is larger than {MAX_YAML_BYTES:,} bytes. Is it the YAML file that you meant?")
    try:
        if any(isinstance(token, yaml.AliasToken) for token in yaml.scan(data)):  # aliases can expand to gigabytes
            raise BitfoldError(f"{path} uses a YAML alias (*name). Write its value out.")
        return yaml.load(data, Loader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise BitfoldError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None


def read_array(path: Path) -> np.ndarray:
    import numpy as np  # deferred, so that `bitfold --help` does not import it

    try:
        return np.lib.format.open_memmap(path, "r")
    except OSError as error:
        raise BitfoldError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except ValueError, EOFError:
        raise BitfoldError(f"{path} is not a whole .npy file of numbers. Write it with numpy.save.") from None


def normalize_name(name: str) -> str:
    """Return `name` without the differences that a config ignores: letter case, spaces, dashes and underscores."""
    return re.sub(r"[\s_-]", "", name.lower())


def suggest_name(name: str, known: Iterable[str], unlisted: Iterable[str] = ()) -> str:
    """Return the remedy for an unknown `name`. The `unlisted` names can be suggested, but are not listed."""
    known = list(known)
    names = {candidate.lower(): candidate for candidate in (*known, *unlisted)}
    matches = get_close_matches(name.lower(), names, n=1)
    return f"Did you mean '{names[matches[0]]}'?" if matches else f"Use one of: {', '.join(known)}."
