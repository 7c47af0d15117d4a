"""`bitfold export`, and the RTMaps component on a mock of RTMaps's Python bridge."""

import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from bitfold.commands.cli import main
from bitfold.common.bundled_models import MODELS_DIRECTORY
from bitfold.networks.boundaries import clear_boundaries
from bitfold.networks.calibrate import calibrate_network
from bitfold.networks.export import export_qonnx
from bitfold.networks.fire import build_sequential
from bitfold.networks.layers import conv_block
from bitfold.networks.precision import Precision
from bitfold.runtime.errors import InputError

COMPONENT = Path(__file__).parents[2] / "rtmaps_component/run_model.py"
SHAPE = (1, 3, 16, 16)
IMAGE = np.random.default_rng(0).integers(0, 256, SHAPE, np.uint8)


def run_command(*arguments):
    """Return the error message, or None."""
    with pytest.raises(SystemExit) as exit_info:
        main([str(argument) for argument in arguments])
    return exit_info.value.code or None


def export_network(directory, precision, metadata=None):
    """Write a network with seven outputs, and return them for `IMAGE`."""
    torch.manual_seed(0)
    first = conv_block(3, 8, 3, precision, padding=1, pool=torch.nn.MaxPool2d(4), reads_pixels=True)
    last = conv_block(8, 7, 4, precision, activation=torch.nn.Identity())
    network = build_sequential(pixels=precision.pixels(), first=first, last=last)
    calibrate_network(network, [SHAPE])
    clear_boundaries(network)
    export_qonnx(network, [SHAPE], directory / "model.onnx", metadata)
    return network(torch.from_numpy(IMAGE).float()).detach().numpy()


@pytest.mark.parametrize("bits", [(1, 4), (32, 32), (1, 32), (3, 32), (32, 1), (32, 3)], ids=str)
def test_any_precision_exports_to_standard_operators(tmp_path, capsys, bits):
    expected = export_network(tmp_path, Precision(*bits), {"note": 1})
    assert run_command("export", tmp_path / "model.onnx", "--output", tmp_path / "plain.onnx") is None

    model = onnx.load(tmp_path / "plain.onnx")
    assert [entry.domain for entry in model.opset_import] == [""]
    assert [(entry.key, entry.value) for entry in model.metadata_props] == [("note", "1")]
    (scores,) = onnxruntime.InferenceSession(tmp_path / "plain.onnx").run(None, {"image": IMAGE.astype(np.float32)})
    np.testing.assert_allclose(scores, expected, atol=1e-4)
    assert ("golden" in capsys.readouterr().out) == (bits[0] < 32)


def test_export_at_another_size(tmp_path):
    shape, plain = [1, 3, 40, 48], tmp_path / "plain.onnx"
    assert (
        run_command("export", MODELS_DIRECTORY / "signs_w1a1.onnx", "--output", plain, "--input-shape", *shape) is None
    )
    assert onnxruntime.InferenceSession(plain).get_outputs()[0].shape[1:] == [10, 3, 5]


def test_failed_export_keeps_existing_files(tmp_path):
    model, previous = tmp_path / "model.onnx", tmp_path / "previous.onnx"
    model.write_text("not a model")
    previous.write_text("kept")

    assert "overwrite" in run_command("export", model, "--output", model)
    assert "not an ONNX file" in run_command("export", model, "--output", previous)
    assert {path.read_text() for path in tmp_path.iterdir()} == {"not a model", "kept"}


class BaseComponent:
    """The calls of the bridge that its public examples use."""

    def __init__(self):
        self.inputs, self.outputs, self.properties, self.written = {}, {}, {}, {}

    def add_input(self, name, _kind):
        self.inputs[name] = SimpleNamespace()

    def add_output(self, name, _kind, size=1):
        def write(data, timestamp):
            assert 0 < np.size(data) <= size
            self.written[name] = data, timestamp

        self.outputs[name] = SimpleNamespace(write=write)

    def add_property(self, name, default, subtype=None):
        self.properties[name] = SimpleNamespace(data=default)


@pytest.fixture
def run_component(monkeypatch, tmp_path):
    types = SimpleNamespace(**dict.fromkeys(["IPL_IMAGE", "INTEGER64", "FLOAT64", "FILE"]))
    monkeypatch.setitem(sys.modules, "rtmaps", SimpleNamespace(types=types))
    monkeypatch.setitem(sys.modules, "rtmaps.types", types)
    monkeypatch.setitem(sys.modules, "rtmaps.base_component", SimpleNamespace(BaseComponent=BaseComponent))

    def run(order, pixels):
        assert run_command("export", tmp_path / "model.onnx", "--output", tmp_path / "plain.onnx") is None
        component = runpy.run_path(COMPONENT)["rtmaps_python"]()
        component.Dynamic()
        component.properties["model"].data = str(tmp_path / "plain.onnx")
        component.Birth()
        image = SimpleNamespace(image_data=pixels, channel_seq=order)
        component.inputs["image"].ioelt = SimpleNamespace(data=image, ts=77)
        component.Core()
        component.Death()
        return component.written

    return run


def test_component_classifies(run_component, tmp_path):
    probabilities = torch.from_numpy(export_network(tmp_path, Precision(1, 4))).ravel().softmax(0).numpy()
    written = run_component("BGR", IMAGE[0, ::-1].transpose(1, 2, 0))

    assert written["count"] == (1, 77)
    np.testing.assert_allclose(
        written["objects"][0], [0, 0, 16, 16, probabilities.max(), probabilities.argmax()], rtol=1e-5
    )
    with pytest.raises(InputError, match="YUV"):
        run_component("YUV", IMAGE[0].transpose(1, 2, 0))


@pytest.mark.parametrize(("threshold", "count"), [(0, 1), (1, 0)])
def test_component_detects(run_component, tmp_path, threshold, count):
    description = {"kind": "yolo", "classes": ["a", "b"], "anchors": [[99, 99]], "threshold": threshold}
    export_network(tmp_path, Precision(1, 4), {"bitfold.detector": description})
    written = run_component("GRAY", IMAGE[0, 0])

    assert written["count"] == (count, 77)
    assert ("objects" in written) == bool(count)
