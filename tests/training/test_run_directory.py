import pytest
import torch

from bitfold.runtime.errors import BitfoldError
from bitfold.training.run_directory import Provenance, RunDirectory


class FileCreator:
    """Creates a file if it is ever unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_checkpoint_cannot_run_code(tmp_path):
    directory = RunDirectory(tmp_path)
    torch.save({"settings": {}, "state": FileCreator(tmp_path / "created")}, directory.checkpoint_path)
    with pytest.raises(BitfoldError, match="not a bitfold checkpoint"):
        directory.read_checkpoint()
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize("length", [0, 10, 600])
def test_truncated_checkpoint_is_refused(tmp_path, length):
    directory = RunDirectory(tmp_path)
    directory.save_checkpoint({"task": "test"}, {"weights": torch.zeros(100)}, Provenance())
    directory.checkpoint_path.write_bytes(directory.checkpoint_path.read_bytes()[:length])
    with pytest.raises(BitfoldError, match=r"checkpoint\.pt is damaged"):
        directory.read_checkpoint()
