import pickle
import sys
import tempfile
from pathlib import Path

import pytest

from bitfold.builder.finn import backend, handover, job


@pytest.fixture(autouse=True)
def no_vendor_tools(monkeypatch):
    monkeypatch.delenv("XILINX_VIVADO", raising=False)


@pytest.fixture(scope="session")
def worker_results():
    return {}


@pytest.fixture
def memoized_worker(monkeypatch, worker_results):
    """Starts the real worker once for each distinct job, since importing FINN takes several seconds."""

    def run_job(request):
        key = pickle.dumps(request)
        if key not in worker_results:
            worker_results[key] = job.run_job(request)
        return worker_results[key]

    monkeypatch.setattr(backend, "run_job", run_job)


@pytest.fixture
def call_file(tmp_path, monkeypatch, memoized_worker):
    """Installs fakes of FINN's command and the vendor tools. FINN's arguments are recorded in the returned file."""
    programs, scratch = tmp_path / "bin", tmp_path / "scratch"
    programs.mkdir()
    scratch.mkdir()
    fake_finn = Path(__file__).with_name("fake_finn.py").read_text()
    for name, text in {"finn": fake_finn, "vivado": "", "vitis_hls": ""}.items():
        (programs / name).write_text(f"#!{sys.executable}\n{text}")
        (programs / name).chmod(0o755)
    monkeypatch.setattr(handover, "find_finn_python", lambda: programs / "python")
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setenv("PATH", str(programs))
    monkeypatch.setenv("XILINX_VIVADO", "/tools/Vivado/2024.2")
    monkeypatch.setenv("FAKE_FINN_CALL_FILE", str(tmp_path / "call.json"))
    return tmp_path / "call.json"
