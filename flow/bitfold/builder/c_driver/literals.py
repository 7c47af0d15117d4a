"""C99 literals."""

import re

import numpy as np

C_TYPES = {"float32": "float", "float64": "double", "bool": "bool"} | {
    f"{sign}int{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
MAX_STRING_BYTES = 1000  # C99 guarantees 4,095
_NON_FINITE = {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN"}


def format_string(text: str) -> str:
    """Return a string literal of a user's `text`. It is also safe in a comment, and contains no trigraph."""
    data = text.encode(errors="backslashreplace")[:MAX_STRING_BYTES]
    return '"' + re.sub(rb"[^\w .,:/'()\[\]-]", lambda match: b"\\%03o" % match[0][0], data).decode() + '"'


def format_numbers(values: np.ndarray) -> list[str]:
    """Return a literal for each element. NumPy prints a float with enough digits to identify it."""
    texts = [str(value).lower() for value in values.ravel()]  # lower case for `true` and `false`
    suffix = "f" if values.dtype == np.float32 else ""
    return [_NON_FINITE.get(text, text + suffix) for text in texts]


def format_float(value: float) -> str:
    return format_numbers(np.array(value, np.float32))[0]


def format_initializer(values: np.ndarray) -> str:
    """Return the initializer of a flat array."""
    literals = format_numbers(values)
    rows = (", ".join(literals[start : start + 8]) for start in range(0, len(literals), 8))
    return "{\n    " + ",\n    ".join(rows) + "\n}"
