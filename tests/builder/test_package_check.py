"""A build runs the package's own copy of the runtime, so a fault that only the copy has stops the build."""

import pytest

from bitfold.api import BitfoldError, Compilation, Config
from bitfold.builder import deployment

OFF_BY_ONE = b"\nunpack = Port.unpack\nPort.unpack = lambda port, data: unpack(port, data) + 1\n"


@pytest.fixture(scope="module")
def compilation(zynq):
    return Compilation(Config.from_fields(zynq.fields))


def inject_fault(monkeypatch, module, suffix):
    """Append `suffix` to the packaged module, or remove the module if it is None."""
    files, name = deployment.read_runtime_files(), f"bitfold_runtime/{module}.py"
    source = files.pop(name)
    monkeypatch.setattr(deployment, "read_runtime_files", lambda: files | ({name: source + suffix} if suffix else {}))


@pytest.mark.parametrize(
    ("module", "suffix", "message"),
    [
        ("detector/yolo", None, "No module named 'bitfold_runtime.detector.yolo'"),
        ("server/protocol", b"def (", "SyntaxError.*protocol.py"),
        ("rgbd", b"import bitfold.runtime.errors", "No module named 'bitfold.runtime'"),
        ("driver/packing", OFF_BY_ONE, "'deploy' differs"),
    ],
    ids=["missing", "syntax error", "imports the compiler", "wrong result"],
)
def test_faulty_packaged_module_is_detected(compilation, monkeypatch, module, suffix, message):
    inject_fault(monkeypatch, module, suffix)
    with pytest.raises(BitfoldError, match=message):
        _ = deployment.Deployment(compilation).package


def test_missing_packaged_module_fails_the_build(zynq, monkeypatch, tmp_path):
    inject_fault(monkeypatch, "driver/dma", None)
    with pytest.raises(BitfoldError, match=r"No module named 'bitfold_runtime\.driver\.dma'"):
        zynq.build(tmp_path)
    assert not (tmp_path / "deploy").exists()
