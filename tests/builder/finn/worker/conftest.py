import sys

import pytest


@pytest.fixture(autouse=True)
def finn_python(monkeypatch):
    """These tests already run in FINN's environment."""
    monkeypatch.setenv("BITFOLD_FINN_PYTHON", sys.executable)
