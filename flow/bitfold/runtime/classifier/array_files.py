"""Reads the arrays of .npy and .npz files. Nothing is unpickled."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import Any
from zipfile import BadZipFile

import numpy as np

from ..errors import InputError

ARRAY_SUFFIXES = {".npy", ".npz"}
MAX_ARCHIVE_BYTES = 2**33  # uncompressed; a .npy file is memory-mapped, and has no limit
_KEYED_PATH = re.compile(r"(.*\.npz):([^/]+)", re.IGNORECASE)


def split_array_keys(argument: Path) -> tuple[Path, list[str]]:
    """Split FILE.npz:KEY,KEY into the file and the keys. Any other path has no keys."""
    match = _KEYED_PATH.fullmatch(str(argument))
    return (Path(match[1]), match[2].split(",")) if match and not argument.exists() else (argument, [])


def is_array_file(argument: Path) -> bool:
    path = split_array_keys(argument)[0]
    return path.suffix.lower() in ARRAY_SUFFIXES and not path.is_dir()


class ArrayFile:
    """The arrays of FILE.npy, FILE.npz or FILE.npz:KEY,KEY, by name. A .npy file's one array is named "arr_0".

    `keys` are the names that were selected explicitly. `pickled_names` are the object arrays, which are not read.
    """

    def __init__(self, argument: Path) -> None:
        self.path, self.keys = split_array_keys(argument)
        self.arrays: dict[str, np.ndarray] = {}
        self.pickled_names: list[str] = []
        with self._convert_read_errors():
            content = np.load(self.path, mmap_mode="r", allow_pickle=False)
            if isinstance(content, np.ndarray):
                self.arrays["arr_0"] = content
            else:
                with content:
                    self._read_archive(content)
        if missing := [key for key in self.keys if key not in self.arrays]:
            raise InputError(f"{self.path} has no array '{missing[0]}' of numbers or text. {self.describe_arrays()}")

    def describe_arrays(self) -> str:
        entries = [f"'{name}' {list(array.shape)}" for name, array in self.arrays.items()]
        entries += [f"'{name}' (pickled objects, never read: save it with astype(str))" for name in self.pickled_names]
        return f"It has {', '.join(entries) or 'no arrays'}."

    def _read_archive(self, archive: Any) -> None:
        if sum(member.file_size for member in archive.zip.infolist()) > MAX_ARCHIVE_BYTES:
            raise InputError(f"{self.path} expands to more than {MAX_ARCHIVE_BYTES:,} bytes. Save .npy files instead.")
        for name in archive.files:
            try:
                member = archive[name]
            except ValueError as error:
                if "allow_pickle" not in str(error):
                    raise
                self.pickled_names.append(name)
                continue
            if isinstance(member, np.ndarray):  # NumPy returns any other member as bytes
                self.arrays[name] = member

    @contextmanager
    def _convert_read_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except OSError as error:
            raise InputError(f"Cannot read {self.path}: {error.strerror or error}. Check the path.") from None
        except MemoryError:
            raise InputError(f"{self.path} does not fit in memory. Save .npy files, which are memory-mapped.") from None
        # zipfile reports an encrypted member or an unknown compression method as a RuntimeError.
        except (ValueError, EOFError, OverflowError, RuntimeError, SyntaxError, TokenError, BadZipFile, zlib.error):
            raise InputError(
                f"{self.path} is not a whole .npy or .npz file of numbers or text. Pickled objects are never read. "
                "Write it with numpy.save or numpy.savez, and class names with astype(str)."
            ) from None


def prefer_test_split(names: Sequence[str]) -> list[str]:
    """Of arrays such as x_train and x_test, return the test split's. Return all if no name says "test"."""
    return [name for name in names if "test" in name.lower()] or list(names)
