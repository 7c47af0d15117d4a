"""The checks can fail, name the first layer that differs, and are weak only for a constant network."""

from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest

from bitfold.common.checks import MismatchError
from bitfold.frontend import (
    Golden,
    check_source,
    check_streamlined,
    generate_stimuli,
    load_source,
    load_streamlined,
    streamline,
)
from bitfold.runtime.errors import BitfoldError
from frontend.builder import Builder
from frontend.pipeline import ROOT, compile_model, compile_samples, draw_integers


@pytest.fixture(scope="module")
def signs():
    return compile_model(ROOT / "models" / "signs_w1a1.onnx")


def edit_constant(model, name, change):
    model = onnx.ModelProto.FromString(model.SerializeToString())
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == name)
    values = onnx.numpy_helper.to_array(tensor).copy()
    values.flat[0] = change(values.flat[0])
    tensor.CopyFrom(onnx.numpy_helper.from_array(values, name))
    return model


@pytest.mark.parametrize(
    ("constant", "change"), [("conv3.weights", np.negative), ("act2.thresholds", lambda threshold: threshold + 8)]
)
def test_corrupted_streamlined_file_names_its_layer(signs, tmp_path, constant, change):
    onnx.save(edit_constant(signs.streamlined.model, constant, change), tmp_path / "file.onnx")
    with pytest.raises(MismatchError) as caught:
        check_streamlined(load_streamlined(tmp_path / "file.onnx"), signs.reference)
    assert (caught.value.stage, caught.value.layer) == ("streamline", constant.split(".")[0])


def test_corrupted_source_names_its_layer(signs):
    nodes = signs.source.original.graph.node
    third_conv = [node for node in nodes if node.op_type == "Conv"][2]
    weights = next(node for node in nodes if node.output[0] == third_conv.input[1]).input[0]
    source = replace(signs.source, original=edit_constant(signs.source.original, weights, np.negative))
    with pytest.raises(MismatchError) as caught:
        check_source(source, signs.reference)
    assert (caught.value.stage, caught.value.layer) == ("export", "act2")


def test_code_off_by_one_away_from_a_boundary_is_a_mismatch():
    net = Builder()
    compiled = compile_samples(
        net, net.add_quant(net.add_conv(net.add_input(draw_integers(2, 1, 3, 3), "INT4"), [[[[1]]]]), 6)
    )
    compiled.reference.layers["act0"][0, 0, 0, 0] += 1
    with pytest.raises(MismatchError, match=r"act0.*more than float error"):
        check_source(compiled.source, compiled.reference)


@pytest.mark.parametrize("last", ["Mul", "ArgMax"])
def test_wrong_output_is_a_mismatch(last):
    net = Builder()
    scores = net.add_node("MatMul", net.add_input([[1, 2, 3], [5, 2, 1]], "INT4"), net.add_quant(np.eye(3)))
    y = net.add_node("Mul", scores, 0.3) if last == "Mul" else net.add_node("ArgMax", scores, axis=1, keepdims=0)
    compiled = compile_samples(net, y)
    compiled.reference.outputs[y][1] += 0.001 if last == "Mul" else 1
    with pytest.raises(MismatchError, match=y):
        check_source(compiled.source, compiled.reference)
    with pytest.raises(MismatchError, match=y):
        check_streamlined(compiled.streamlined, compiled.reference)


def test_constant_outputs_make_checks_weak():
    net = Builder()
    sums = net.add_conv(net.add_input(draw_integers(4, 1, 2, 2), "INT4"), [[[[1]]]])
    assert {check.status for check in compile_samples(net, net.add_sign(net.add_node("Add", sums, 99))).checks} == {
        "weak"
    }


def build_decision(kind, bias):
    """Return the checks of a network whose second score, of magnitude up to 8 * 40, is offset by `bias`."""
    net = Builder()
    sums = net.add_node(
        "MatMul", net.add_input(draw_integers(8, 40), "INT4"), net.add_quant(np.outer(np.ones(40), [0, 1]))
    )
    scores = net.add_node("Add", sums, [1, bias])
    output = net.add_sign(scores) if kind == "sign" else net.add_node("ArgMax", scores, axis=1)
    compiled = compile_samples(net, output)
    assert (compiled.output == compiled.output[0]).all()
    return {check.status for check in compiled.checks}


@pytest.mark.parametrize("kind", ["sign", "arg_max"])
def test_rarely_changing_decision_is_weak_only_if_it_cannot_change(kind):
    assert build_decision(kind, bias=-250) == {"passed"}
    assert build_decision(kind, bias=-350) == {"weak"}


def test_constant_hidden_layer_makes_checks_weak():
    net = Builder()
    hidden = net.add_sign(
        net.add_node("Add", net.add_conv(net.add_input(draw_integers(4, 1, 2, 2), "INT4"), [[[[1]]]]), 99)
    )
    assert {check.status for check in compile_samples(net, net.add_sign(net.add_conv(hidden, [[[[1]]]]))).checks} == {
        "weak"
    }


def test_one_constant_output_among_several_is_not_weak():
    net = Builder()
    sums = net.add_conv(net.add_input(draw_integers(4, 1, 2, 2), "INT4"), [[[[1]]]])
    checks = compile_samples(net, net.add_sign(net.add_node("Add", sums, 99)), net.add_quant(sums, 3)).checks
    assert {check.status for check in checks} == {"passed"}


def test_file_with_a_fixed_batch_size_is_checked_on_any_number_of_frames():
    net = Builder()
    flat = net.add_node("Reshape", net.add_input(draw_integers(5, 2, 3), "INT4"), np.array([5, 6]))
    compiled = compile_model(net.build_model(net.add_node("MatMul", flat, net.add_quant(draw_integers(6, 2))), batch=5))
    assert (compiled.checks[0].status, compiled.checks[0].frames) == ("passed", 4)


def test_saved_files_load_again_and_do_not_change(signs, tmp_path):
    signs.source.save(tmp_path / "source.onnx")
    streamline(load_source(tmp_path / "source.onnx")).save(tmp_path / "streamlined.onnx")
    assert load_streamlined(tmp_path / "streamlined.onnx").model == signs.streamlined.model


def test_saved_golden_model_is_plain_onnx(signs, tmp_path):
    Golden(signs.source).save(tmp_path / "golden.onnx")
    onnx.checker.check_model(tmp_path / "golden.onnx", full_check=True)
    (scores,) = onnxruntime.InferenceSession(tmp_path / "golden.onnx").run(None, {"image": signs.reference.inputs[0]})
    assert (scores == signs.reference.outputs["scores"]).all()


def test_golden_model_takes_any_batch_and_refuses_other_shapes(signs):
    golden, (images,) = Golden(signs.source), signs.reference.inputs
    for frames in (0, 1, 11):
        assert np.array_equal(golden.run([images[:frames].astype(np.uint8)])[0], signs.output[:frames])
    with pytest.raises(BitfoldError, match=r"\[frames, 3, 32, 32\]"):
        golden.run([images[0]])


def test_stimuli_are_seeded_pixels_that_give_distinct_outputs(signs):
    (images,) = signs.reference.inputs
    assert (generate_stimuli(signs.source, 12, seed=0)[0] == images).all()
    assert (generate_stimuli(signs.source, 12, seed=1)[0] != images).any()
    assert np.unique(images).tolist() == list(range(256))
    assert len(np.unique(signs.output, axis=0)) > 6


@pytest.mark.parametrize(("offset", "status"), [(0.5, "weak"), (-0.5, "passed")])
def test_sign_that_no_sum_can_change_is_weak(offset, status):
    net = Builder()
    sums = net.add_node("MatMul", net.add_input(np.zeros((1, 8)), "UINT8"), net.add_sign(np.ones((8, 1))))
    compiled = compile_model(net.build_model(net.add_sign(net.add_node("Add", sums, offset))))
    assert {check.status for check in compiled.checks} == {status}
