"""A build is skipped only while every file that it read or wrote is unchanged."""

import numpy as np
import onnx
import pytest

from bitfold.api import build, load_config
from bitfold.builder import fingerprints

FIELDS = {"stop_step": "fold", "folding_config_file": "mine.json", "verify_input_npy": "images.npy"}


def run_build(project, force=False, **fields):
    """Return whether any step ran."""
    steps = []
    report = build(load_config(project.configure(**FIELDS | fields)), steps.append, force)
    assert report | {"notes": 0} == project.report | {"notes": 0}
    assert ("Up to date" in str(report["notes"])) == (not steps)
    return bool(steps)


@pytest.fixture
def project(project):
    path = project.directory / "model.onnx"
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights", size_threshold=300)
    (project.directory / "mine.json").write_text("{}")
    np.save(project.directory / "images.npy", project.images[:3])
    assert run_build(project)
    return project


def test_only_a_changed_config_or_force_builds_again(project):
    assert not run_build(project) and run_build(project, force=True)
    assert run_build(project, target_fps=100) and not run_build(project, target_fps=100)
    assert run_build(project, verbose=True)


def test_a_resumed_build_is_never_up_to_date(project):
    assert run_build(project, start_step="fold") and run_build(project, start_step="fold") and run_build(project)


def negate_weights(project):
    (-np.fromfile(project.directory / "weights", np.float32)).tofile(project.directory / "weights")


@pytest.mark.parametrize(
    "change",
    [
        negate_weights,
        lambda project: (project.directory / "mine.json").write_text('{"MVAU_0": {"PE": 1}}'),
        lambda project: np.save(project.directory / "images.npy", project.images[3:6]),
        lambda project: (project.output / "folding.json").write_text("{}"),
        lambda project: (project.output / "report.html").unlink(),
    ],
    ids=["weights", "folding", "inputs", "edited output", "deleted output"],
)
def test_a_changed_file_builds_again(project, change):
    change(project)
    assert run_build(project) and not run_build(project)


def test_compiler_fingerprint_covers_the_whole_package():
    assert (fingerprints.SOURCE_DIRECTORY / "api.py").is_file()


def test_another_release_of_a_package_or_a_tool_builds_again(project, monkeypatch):
    (project.directory / "vivado").touch(0o755)
    monkeypatch.setattr(fingerprints, "SEARCH_PATH", str(project.directory))
    assert run_build(project)
    (project.directory / "numpy-9.dist-info").mkdir()
    monkeypatch.syspath_prepend(project.directory)
    monkeypatch.setattr(fingerprints, "get_compiler_fingerprint", fingerprints.get_compiler_fingerprint.__wrapped__)
    assert run_build(project)
