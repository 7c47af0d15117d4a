import pytest

from bitfold.commands.cli import main
from training import datasets


@pytest.fixture(scope="session")
def run_command():
    def run_main(*arguments):
        """Return the error message, or None."""
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        return exit_info.value.code or None

    return run_main


@pytest.fixture
def gtsrb_root(tmp_path):
    return datasets.write_gtsrb(tmp_path / "gtsrb")


@pytest.fixture
def gtsdb_root(tmp_path):
    return datasets.write_gtsdb(tmp_path / "gtsdb")


@pytest.fixture
def cifar_directory(tmp_path):
    return datasets.write_cifar10(tmp_path / "cifar")


@pytest.fixture
def voc_root(tmp_path):
    return datasets.write_voc(tmp_path / "VOCdevkit/VOC2012")


@pytest.fixture
def kitti_root(tmp_path):
    return datasets.write_kitti(tmp_path / "kitti")
