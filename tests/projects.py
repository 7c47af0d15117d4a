import json

import numpy as np
import onnx
import pytest

from bitfold.commands.cli import main
from frontend.builder import Builder


@pytest.fixture(scope="session")
def net():
    """Two binary layers on a small RGB image. Its last tensor is the output, computed by qonnx's executor."""
    random, net = np.random.default_rng(0), Builder()
    x = net.add_input(random.integers(256, size=(40, 3, 6, 6)), "UINT8")
    x = net.add_node("Conv", x, net.add_sign(random.normal(size=(6, 3, 3, 3))))
    x = net.add_sign(net.add_batch_norm(x, 1, mean=net.samples[x].mean((0, 2, 3)).round() + 0.5))
    x = net.add_node("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
    net.add_node("Conv", x, net.add_sign(random.normal(size=(4, 6, 2, 2))))
    return net


class Project:
    """A user's directory, with a model and a config, and the command line."""

    def __init__(self, directory, net):
        self.directory, self.output = directory, directory / "out"
        self.images, self.scores = net.samples["x0"], net.samples[list(net.samples)[-1]]
        onnx.save(net.build_model(list(net.samples)[-1]), directory / "model.onnx")

    def run_command(self, *arguments):
        """Run `bitfold` in this process, and return its error message, or None."""
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        return exit_info.value.code or None

    def configure(self, **fields):
        defaults = {"model_path": "model.onnx", "board": "ZedBoard", "output_dir": "out", "stop_step": "stitch"}
        (self.directory / "config.json").write_text(json.dumps(defaults | fields))
        return self.directory / "config.json"

    def build(self, **fields):
        return self.run_command("build", self.configure(**fields))

    @property
    def report(self):
        return json.loads((self.output / "report.json").read_text())

    def read_outputs(self):
        return read_files(self.output)

    def negate_last_weights(self):
        """Replace the model with another of the same structure."""
        model = onnx.load(self.directory / "model.onnx")
        tensor = next(tensor for tensor in model.graph.initializer if list(tensor.dims) == [4, 6, 2, 2])
        tensor.CopyFrom(onnx.numpy_helper.from_array(-onnx.numpy_helper.to_array(tensor), tensor.name))
        onnx.save(model, self.directory / "model.onnx")


def read_files(directory):
    """Return the contents of every file under `directory`, by relative path."""
    paths = (path for path in directory.rglob("*") if path.is_file() and path.name != ".bitfold.lock")
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


@pytest.fixture
def project(tmp_path, net):
    (tmp_path / "my modèle").mkdir()
    return Project(tmp_path / "my modèle", net)


@pytest.fixture
def built(project):
    assert project.build() is None
    return project
