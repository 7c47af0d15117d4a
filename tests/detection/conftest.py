import json

import pytest

from bitfold.commands.cli import main
from detection import squares


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return squares.save_model(tmp_path_factory.mktemp("model") / "squares.onnx")


@pytest.fixture
def detect(tmp_path, model):
    """Runs the command, and returns its error message or None, and its JSON if it wrote any."""

    def run_detect(*arguments, model=model):
        results_path = tmp_path / "output/detections.json"
        results_path.unlink(missing_ok=True)
        with pytest.raises(SystemExit) as exit_info:
            main(
                [
                    "detect",
                    *map(str, [*arguments, "--output", results_path.parent, *(["--model", model] if model else [])]),
                ]
            )
        return exit_info.value.code or None, json.loads(results_path.read_text()) if results_path.exists() else None

    return run_detect
