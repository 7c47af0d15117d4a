"""The option `--json`: standard output is exactly one JSON object, whether the command succeeds or fails."""

import json
import sys
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from typing import Any

from bitfold.runtime.errors import BitfoldError

JSON_OPTION = "--json"


class FailedWithFiguresError(BitfoldError):
    """A command has failed, but has a `document` to print with the message."""

    def __init__(self, message: str, document: dict[str, Any]) -> None:
        super().__init__(message)
        self.document = document


def reserve_stdout(as_json: bool) -> AbstractContextManager[object]:
    """With `as_json`, send what libraries print inside the block to standard error."""
    return redirect_stdout(sys.stderr) if as_json else nullcontext()


def print_json_result(document: dict[str, Any]) -> None:
    _print_document(document | {"status": "passed", "error": None})


def print_json_error(error: BaseException, message: str) -> None:
    document = error.document if isinstance(error, FailedWithFiguresError) else {}
    _print_document(document | {"status": "failed", "error": message})


def _print_document(document: dict[str, Any]) -> None:
    print(json.dumps(document, indent=2), flush=True)
