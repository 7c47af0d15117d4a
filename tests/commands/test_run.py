import numpy as np
import onnx
import pytest

from frontend.builder import Builder


@pytest.fixture
def run_arguments(zynq, tmp_path):
    """The command for the build with two inputs and two outputs, without --output."""
    arguments = ["run", zynq.directory]
    for index, batch in enumerate(zynq.inputs):
        np.save(tmp_path / f"input{index}.npy", batch)
        arguments += ["--input", tmp_path / f"input{index}.npy"]
    return arguments


def test_outputs_equal_the_models(project, zynq, run_arguments, tmp_path):
    paths = [tmp_path / "new directory" / "scores.npy", tmp_path / "signs"]
    assert project.run_command(*run_arguments, "--output", paths[0], "--output", paths[1]) is None
    for path, expected in zip(paths, zynq.outputs, strict=True):
        np.testing.assert_array_equal(np.load(path), expected)


def test_failed_write_names_its_path_and_replaces_no_output(project, run_arguments, tmp_path):
    (first := tmp_path / "scores.npy").write_text("earlier result")
    message = project.run_command(*run_arguments, "--output", first, "--output", first / "signs.npy")
    assert f"Cannot write {first / 'signs.npy'}" in message
    assert first.read_text() == "earlier result" and not list(tmp_path.glob(".partial-*"))


def test_output_may_be_neither_an_input_nor_repeated(project, run_arguments, tmp_path):
    assert "overwrite the input" in project.run_command(*run_arguments, "--output", tmp_path / "input0.npy")
    assert "more than once" in project.run_command(*run_arguments, *["--output", tmp_path / "y.npy"] * 2)


def test_data_on_another_scale_is_refused(project, tmp_path):
    pixels, net = np.random.default_rng(0).integers(256, size=(20, 3, 2, 2)).astype(np.float32), Builder()
    output = net.add_conv(net.add_quant(net.add_input(pixels / 256), 8, 1 / 256, signed=False), np.ones((1, 3, 1, 1)))
    onnx.save(net.build_model(output), tmp_path / "unit_scale.onnx")
    assert project.build(model_path=str(tmp_path / "unit_scale.onnx")) is None
    arguments = ["run", project.output, "--input", tmp_path / "x.npy", "--output", tmp_path / "y.npy"]

    np.save(tmp_path / "x.npy", pixels)
    assert "first quantizer covers 0 to 0.99" in project.run_command(*arguments)
    assert not (tmp_path / "y.npy").exists()
    np.save(tmp_path / "x.npy", pixels / 256)
    assert project.run_command(*arguments) is None
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), net.samples[output])
