"""The optional packages: the extra that installs each, and the command that installs an extra."""

import json
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import distribution
from importlib.util import find_spec

from bitfold.runtime.errors import BitfoldError


@dataclass(frozen=True)
class Extra:
    name: str
    purpose: str
    modules: tuple[str, ...]  # top-level import names, without those of the other extras that it includes

    @property
    def missing_modules(self) -> list[str]:
        return [module for module in self.modules if not find_spec(module)]

    @property
    def install_command(self) -> str:
        """bitfold is not on PyPI, so the command names the path or URL that it was installed from (PEP 610)."""
        origin = json.loads(distribution("bitfold").read_text("direct_url.json") or "{}")
        url = origin.get("url", "git+URL")
        if vcs := origin.get("vcs_info"):
            url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
        editable = ["--editable"] if origin.get("dir_info", {}).get("editable") else []
        return shlex.join([sys.executable, "-m", "pip", "install", *editable, f"bitfold[{self.name}] @ {url}"])


# A module that several extras install belongs to the first, unless the caller prefers another.
EXTRAS = {
    extra.name: extra
    for extra in (
        Extra("vision", "bitfold detect, evaluate and predict", ("PIL", "av", "matplotlib", "pillow_heif")),
        Extra(
            "train",
            "bitfold train, export_model and the config key 'network'",
            ("torch", "torchvision", "brevitas", "onnxoptimizer", "onnxscript", "pycocotools"),
        ),
        Extra("cluster", "bitfold sweep", ("dask", "distributed", "cryptography", "matplotlib")),
        Extra("notebooks", "the example notebooks", ("ipykernel", "nbclient", "matplotlib")),
    )
}


def describe_missing_extra(error: BaseException, preferred: str | None = None) -> str | None:
    """Return the message for a failed import of an optional package, or None if `error` is something else."""
    if not isinstance(error, ModuleNotFoundError):
        return None
    module = (error.name or "").partition(".")[0]
    names = [name for name, extra in EXTRAS.items() if module in extra.modules]
    if "vision" in names:
        names.append("train")  # which includes `vision`
    if not names:
        return None
    extra = EXTRAS[preferred if preferred and preferred in names else names[0]]
    return f"The package '{module}' is not installed. It is part of the extra '{extra.name}': {extra.install_command}"


@contextmanager
def explain_missing_extra(preferred: str | None = None) -> Iterator[None]:
    """Turn a failed import of an optional package in the block into a `BitfoldError` that names its extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        if message := describe_missing_extra(error, preferred):
            raise BitfoldError(message) from None
        raise
