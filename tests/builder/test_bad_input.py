"""Each invalid input gives a one-line error that names the cause."""

import json
import re

import numpy as np
import onnx
import pytest

from bitfold.api import load_config
from frontend.builder import Builder


def assert_one_line(message, pattern):
    assert re.fullmatch(f"error: .*{pattern}.*", message), message


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"model_path": "absent.onnx"}, "absent.onnx"),
        ({"targetfps": 30}, "config.json: the key 'targetfps' is unknown. Did you mean 'target_fps'"),
        ({"board": "Zedbord"}, "key 'board': 'Zedbord' is unknown. Did you mean 'ZedBoard'"),
        ({"board": None}, "give 'board'"),
        ({"fpga_part": "xczu9eg-ffvb1156-2-e"}, "'fpga_part' is not the ZedBoard's"),
        ({"network": "signs_w1a1"}, "either 'model_path'"),
        ({"target_fps": -1}, "key 'target_fps'.*positive"),
        ({"target_fps": True}, "key 'target_fps'"),
        ({"model_path": None, "network": "squeezed_cnn", "folding": "filter_element"}, "does not fit.*layer 'conv"),
        ({"input_scale": 0.5}, "'input_scale' needs 'input_datatype'"),
        ({"input_scale": 0, "input_datatype": "UINT8"}, "key 'input_scale'"),
        ({"input_lanes": [2, 0]}, "key 'input_lanes': it must be a positive integer, or a list"),
        ({"output_bits": True}, "key 'output_bits'"),
        ({"input_tlast": True, "backend": "finn_hls"}, "Remove 'input_tlast'"),
        ({"start_step": "lower"}, "needs .*source.onnx"),
        ({"verify_input_npy": "model.onnx"}, "model.onnx is not a whole .npy file"),
        ({"folding_config_file": "absent.json"}, "Cannot read .*absent.json"),
        ({"output_dir": "model.onnx"}, "model.onnx"),
    ],
)
def test_invalid_config_is_refused(project, fields, pattern):
    assert_one_line(project.build(**fields), pattern)


def test_truncated_model_is_refused(project):
    model = project.directory / "model.onnx"
    model.write_bytes(model.read_bytes()[:500])
    assert_one_line(project.build(), "model.onnx")


def test_float_model_and_unsupported_operator_are_refused(project):
    net = Builder()
    x = net.add_input(np.ones((1, 2, 4, 4)))
    onnx.save(net.build_model(net.add_node("Conv", x, np.full((2, 2, 1, 1), 0.3))), project.directory / "model.onnx")
    assert_one_line(project.build(), "no quantizer")
    x = net.add_conv(
        net.add_quant(net.add_node("LRN", net.add_conv(net.add_quant(x), np.ones((2, 2, 1, 1))), size=3)),
        np.ones((2, 2, 1, 1)),
    )
    onnx.save(net.build_model(x), project.directory / "model.onnx")
    assert_one_line(project.build(), "LRN")


def test_a_missing_verilator_is_reported_before_any_work(project, monkeypatch):
    monkeypatch.setattr("bitfold.common.process.SEARCH_PATH", str(project.directory))
    assert_one_line(project.build(), "'verilator' is not on the PATH. Install Verilator")
    assert not project.output.exists()


def test_run_refuses_invalid_arrays(built):
    images, scores = built.directory / "images.npy", built.directory / "scores.npy"
    for array, pattern in [
        (built.images[0], r"images.npy: .*shape \[frames, 3, 6, 6\]"),
        (built.images + 256, "only the integers 0 to 255"),
        (np.array([{}]), "not a whole .npy file of numbers"),
    ]:
        np.save(images, array)
        assert_one_line(built.run_command("run", built.output, "--input", images, "--output", scores), pattern)
    assert_one_line(built.run_command("run", built.directory, "--input", images, "--output", scores), "of a build")
    assert_one_line(
        built.run_command("run", built.output, "--input", images, "--output", images), "overwrite the input"
    )
    assert not scores.exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_config_ignores_letter_case_and_encoding(project, encoding):
    clean = load_config(project.configure(board="Pynq-Z1", target_fps=30, folding="auto"))
    typed = json.loads(project.configure(board="PYNQ Z1 ", folding="Auto").read_text()) | {"Target_FPS": "30"}
    (project.directory / "config.json").write_text(json.dumps(typed, indent=1).replace("\n", "\r\n"), encoding)
    assert load_config(project.directory / "config.json") == clean


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        ('{"board": "ZedBoard",\n}', "line 1, column 21.*trailing commas"),
        ('{"board": "ZedBoard", "Board": "ZCU102"}', "'Board' is given twice"),
        ("[]", "one JSON object"),
        ("[" * 100_000, "not a JSON file"),
    ],
    ids=["comma", "repeat", "list", "nesting"],
)
def test_invalid_json_is_refused(project, text, pattern):
    (project.directory / "config.json").write_text(text)
    assert_one_line(project.run_command("build", project.directory / "config.json"), f"config.json.*{pattern}")
