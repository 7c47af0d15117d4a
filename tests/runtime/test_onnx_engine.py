import numpy as np
import onnx
import pytest

from bitfold.builder.engines import EngineKind, open_engine
from bitfold.runtime.errors import DriverError
from bitfold.runtime.onnx_engine import OnnxEngine
from runtime.server_harness import ROOT, save_linear_model

QONNX_FILE = ROOT / "models/signs_w1a1.onnx"


@pytest.mark.parametrize("declared", ["frames", 1, 4])
@pytest.mark.parametrize("frames", [0, 1, 23])
def test_any_batch_size_runs_with_any_declared_size(tmp_path, declared, frames):
    model = save_linear_model(tmp_path / "model.onnx", (3, 32, 32), frames=declared)
    inputs = list(np.random.default_rng(0).integers(256, size=(2, frames, 3, 32, 32)))
    engine = OnnxEngine(tmp_path / "model.onnx")
    assert [port.shape for port in (*engine.inputs, *engine.outputs)] == [(3, 32, 32), (3, 32, 32), (5,)]
    assert np.array_equal(engine.run(inputs)[0], model(*inputs))


def test_dynamic_axes_take_the_input_shape(tmp_path):
    path = tmp_path / "model.onnx"
    save_linear_model(path, (3, 4))
    model = onnx.load(path)
    for value in model.graph.input:
        value.type.tensor_type.shape.dim[2].dim_param = "columns"
    onnx.save(model, path)
    assert OnnxEngine(path, (1, 3, 4)).inputs[0].shape == (3, 4)
    for shape, reason in [(None, "'a' has dynamic axes"), ((1, 2, 4), "takes frames of"), ((1, 3, 5), "does not run")]:
        with pytest.raises(DriverError, match=reason):
            OnnxEngine(path, shape)


def test_golden_file_of_a_build_stays_exact(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(40, 3, 32, 32))
    (tmp_path / "models").mkdir()
    with open_engine(QONNX_FILE) as golden:
        golden.save(tmp_path / "models/golden.onnx")
    with open_engine(tmp_path, EngineKind.ONNX) as engine:
        assert np.array_equal(engine.run([images])[0], golden.run([images])[0])


@pytest.mark.parametrize(
    ("path", "reason"),
    [(QONNX_FILE, "is QONNX"), (ROOT / "README.md", "cannot load"), (ROOT / "none", "no model file")],
)
def test_other_files_are_refused(path, reason, capfd):
    with pytest.raises(DriverError, match=reason):
        OnnxEngine(path)
    assert not capfd.readouterr().err
