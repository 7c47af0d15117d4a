"""The board's `predict`. The fake accelerator echoes its input, so a 1x1 image's three channels are its scores."""

import json

import numpy as np
import pytest
from PIL import Image

from bitfold.runtime import host
from bitfold.runtime.errors import BitfoldError
from bitfold.runtime.input_range import probe_input_ranges
from bitfold.runtime.predict import predict_files
from runtime.portable.fake_pynq import create_fake_pynq, write_package


def create_quantizer_steps(scale, low, high):
    operations = [
        ("div", {"constant": scale}),
        ("half_even", {}),
        ("max", {"constant": low}),
        ("min", {"constant": high}),
    ]
    return [host.Step(name, [f"t{k}"], f"t{k + 1}", options) for k, (name, options) in enumerate(operations)]


@pytest.fixture
def package(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_package(tmp_path, (3, 1, 1), 0, 255, {"bitfold.classes": json.dumps(["red", "green", "blue"])})
    Image.new("RGB", (20, 10), (10, 200, 199)).save("image.png")
    np.save("frames.npy", np.uint8([[[[30, 1, 2]]], [[[3, 4, 50]]]]))
    return tmp_path


def test_images_and_arrays_are_classified_around_a_missing_file(package, capsys):
    with pytest.raises(BitfoldError, match=r"absent\.png"):
        predict_files(package, ["image.png", "--top", "1", "absent.png", "frames.npy"], create_fake_pynq())
    expected = ["image.png: green (73.1%)", "frames.npy[0]: red (100.0%)", "frames.npy[1]: blue (100.0%)"]
    assert capsys.readouterr().out.splitlines() == expected


def test_unit_range_package_scales_images_and_refuses_unscaled_arrays(package, capsys):
    stored = host.Host.from_json((package / "host.json").read_text())
    steps = [*create_quantizer_steps(1 / 255, 0, 255), host.Step("transpose", ["t4"], "b", {"axes": [0, 2, 3, 1]})]
    programs = host.Host([host.Port("x", (3, 1, 1))], stored.outputs, host.Program(["t0"], steps, ["b"]), stored.after)
    (package / "host.json").write_text(programs.to_json())
    with pytest.raises(BitfoldError, match=r"frames\.npy: the data for input 'x' ranges from 1 to 50"):
        predict_files(package, ["image.png", "frames.npy", "--json"], create_fake_pynq())
    assert [entry["score"] for entry in json.loads(capsys.readouterr().out)["top"]] == [200, 199, 10]


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        (create_quantizer_steps(1, 0, 255), (0, 255)),
        (create_quantizer_steps(1 / 32, -128, 127), (-4, 127 / 32)),
        (create_quantizer_steps(1 / 3, 0, 3), (0, 1)),
        ([host.Step("add", ["t0"], "t1", {"constant": -0.5}), host.Step("bipolar", ["t1"], "t2", {})], (0, 1)),
    ],
)
def test_probed_range_is_the_quantizers(steps, expected):
    program = host.Program(["t0"], steps, [steps[-1].output])
    [actual] = probe_input_ranges(host.Host([host.Port("x", (2,))], [], program, program))
    np.testing.assert_allclose([actual.low, actual.high], expected, atol=0.02 * expected[1])
