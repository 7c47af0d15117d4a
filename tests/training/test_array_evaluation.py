"""`bitfold evaluate` on arrays, and on several engines."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

from bitfold.training.fingerprints import compute_fingerprint, encode_fingerprints
from training.datasets import write_noise_classes
from training.linear_models import CLASSES, make_pixels, save_classifier

FRAMES, LABELS = make_pixels(40, 3, 6, 8), np.random.default_rng(1).integers(4, size=40)
NAMES = np.array(CLASSES)[LABELS]


@pytest.fixture(autouse=True)
def enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("bitfold.training.confusion.Confusion.create_plot_writers", lambda _: {})  # they are slow
    monkeypatch.setattr("bitfold.training.evaluate.VALUES_PER_RUN", 1000)  # so that there are several batches


@pytest.fixture
def evaluate_model(run_command):
    def run_evaluate(model, *arguments):
        assert run_command("evaluate", model, *arguments, "--output-dir", "out") is None
        return json.loads(Path("out/evaluation.json").read_text())

    return run_evaluate


def count_pairs(labels, predicted, class_count=4):
    pairs = list(zip(labels, predicted, strict=True))
    return [[pairs.count((row, column)) for column in range(class_count)] for row in range(class_count)]


@pytest.mark.parametrize(
    "labels",
    [LABELS, LABELS[:, None].astype(float), np.eye(4, dtype=bool)[LABELS], NAMES, np.char.upper(NAMES).astype(bytes)],
    ids=["indices", "float column", "one-hot", "names", "upper-case bytes"],
)
@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 2, 3, 1)], ids=["first", "last"])
def test_each_layout_and_label_form_gives_the_same_confusion(evaluate_model, labels, axes):
    predicted = save_classifier("m.onnx")(FRAMES).argmax(1)
    np.save("x.npy", FRAMES.transpose(axes)), np.save("y.npy", labels)
    result = evaluate_model("m.onnx", "--data", "x.npy", "--labels", "y.npy")
    assert result["test_confusion"] == count_pairs(LABELS, predicted) and result["classes"] == CLASSES


@pytest.mark.parametrize(
    ("arrays", "arguments"),
    [
        ({"arr_0": FRAMES, "arr_1": LABELS}, ["d.npz"]),
        ({"images": FRAMES, "ids": LABELS[::-1], "labels": LABELS, "notes": np.array([{}])}, ["d.npz"]),
        ({"x_train": FRAMES[::-1], "y_train": LABELS[::-1] // 2, "x_test": FRAMES, "y_test": LABELS}, ["d.npz"]),
        ({"a": FRAMES[::-1], "b": FRAMES, "c": LABELS[::-1], "d": LABELS}, ["d.npz:b", "--labels", "d.npz:d"]),
    ],
)
def test_archive_keys_are_found_or_given(evaluate_model, arrays, arguments):
    predicted = save_classifier("m.onnx")(FRAMES).argmax(1)
    np.savez("d.npz", **arrays)
    assert evaluate_model("m.onnx", "--data", *arguments)["test_confusion"] == count_pairs(LABELS, predicted)


def test_ambiguous_layout_is_refused_until_channels_is_given(run_command, evaluate_model):
    frames = make_pixels(40, 3, 3, 3)
    expected = count_pairs(LABELS, save_classifier("m.onnx", (3, 3, 3))(frames).argmax(1))
    np.savez("first.npz", frames, LABELS), np.savez("last.npz", frames.transpose(0, 2, 3, 1), LABELS)
    assert "Give --channels first or --channels last" in run_command("evaluate", "m.onnx", "--data", "last.npz")
    for name in ("first", "last"):
        assert evaluate_model("m.onnx", "--data", f"{name}.npz", "--channels", name)["test_confusion"] == expected


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"y": LABELS + 1}, "is 4, but class indices are the integers 0 to 3"),
        ({"y": LABELS / 2}, "class indices are the integers"),
        ({"y": LABELS[1:]}, "there are 40 frames"),
        ({"y": np.eye(5)[LABELS]}, "each label has 5 values"),
        ({"y": np.eye(4)[LABELS] * 0.9}, "not one 1 among zeros"),
        ({"y": np.char.add(NAMES, "s")}, "is not one of the model's classes. Did you mean"),
        ({"y": NAMES.astype(object)}, "pickled objects, never read"),
        ({"ids": LABELS}, "which array of d.npz holds the labels"),
        ({"y": LABELS, "x": FRAMES / 255}, "first quantizer covers 0 to 255"),
        ({"y": LABELS, "x": FRAMES[:, :2]}, "takes frames of [3, 6, 8] or [6, 8, 3]"),
    ],
)
def test_invalid_data_is_refused(run_command, arrays, message):
    save_classifier("m.onnx")
    np.savez("d.npz", **{"x": FRAMES} | arrays)
    assert message in run_command("evaluate", "m.onnx", "--data", "d.npz")
    assert not Path("runs").exists()


def test_names_need_classes_and_numbered_classes_need_names(run_command, evaluate_model):
    predicted = save_classifier("m.onnx", classes=None)(FRAMES).argmax(1)
    np.savez("names.npz", FRAMES, NAMES), np.savez("indices.npz", FRAMES, LABELS)
    assert "Give --classes" in run_command("evaluate", "m.onnx", "--data", "names.npz")
    result = evaluate_model("m.onnx", "--data", "names.npz", "--classes", ",".join(CLASSES))
    assert result["test_confusion"] == count_pairs(LABELS, predicted)
    assert "an index or a name" in run_command("evaluate", "m.onnx", "--data", "indices.npz", "--classes", "0,1,10,2")


def test_class_index_and_binary_outputs(run_command, evaluate_model):
    scores = save_classifier("m.onnx", tail=lambda net, x: net.add_node("ArgMax", x, axis=1), classes=None)(FRAMES)
    np.savez("d.npz", FRAMES, LABELS)
    assert evaluate_model("m.onnx", "--data", "d.npz")["test_confusion"] == count_pairs(LABELS, scores.argmax(1))

    def add_sum(builder, x):
        return builder.add_node("MatMul", builder.add_sign(x), builder.add_sign(np.ones((4, 1))))

    np.savez("d.npz", FRAMES, LABELS % 2)
    save_classifier("m.onnx", tail=lambda builder, x: builder.add_sign(add_sum(builder, x)), classes=None)
    expected = count_pairs(LABELS % 2, (scores >= 0).sum(1) >= 2, 2)
    assert evaluate_model("m.onnx", "--data", "d.npz")["test_confusion"] == expected
    save_classifier("m.onnx", tail=add_sum, classes=None)
    assert "not a binary decision" in run_command("evaluate", "m.onnx", "--data", "d.npz")


def test_training_images_are_skipped_and_limit_applies_to_the_rest(evaluate_model):
    seen = encode_fingerprints(np.array([compute_fingerprint(x.transpose(1, 2, 0), "name") for x in FRAMES[:30]]))
    predicted = save_classifier("m.onnx", metadata={"bitfold.training_samples": seen})(FRAMES).argmax(1)
    np.savez("d.npz", FRAMES.astype(np.float32), LABELS)
    assert evaluate_model("m.onnx", "--data", "d.npz")["test_confusion"] == count_pairs(LABELS[30:], predicted[30:])
    np.savez("unit.npz", FRAMES / 255, LABELS)
    assert evaluate_model("m.onnx", "--data", "unit.npz", "--input-scale", 255)["test_images"] == 10
    assert evaluate_model("m.onnx", "--data", "d.npz", "--limit", 2)["test_confusion"] == count_pairs(
        LABELS[30::9], predicted[30::9]
    )


def test_engines_are_compared_and_a_planted_fault_fails(zynq, evaluate_model, run_command, capsys):
    labels = zynq.outputs[0][:10].argmax(1)
    np.savez("d.npz", x0=zynq.inputs[0][:10], x1=zynq.inputs[1][:10], y=labels)
    result = evaluate_model(zynq.directory, "--data", "d.npz", "--on", "golden,RTL", "--on", "simulated-board")
    expected = {"test_accuracy": 1, "differing_frames": 0}
    assert result["engines"] == dict.fromkeys(["golden", "rtl", "simulated-board"], expected)
    assert max(map(len, capsys.readouterr().out.splitlines()[:-1])) <= 80

    model = onnx.load(shutil.copytree(zynq.directory / "models", Path("build/models")) / "golden.onnx")
    output = model.graph.output[0].name
    next(node for node in model.graph.node if output in node.output).output[0] = "correct"
    model.graph.node.append(onnx.helper.make_node("Neg", ["correct"], [output]))
    onnx.save(model, "build/models/golden.onnx")
    message = run_command("evaluate", "build", "--data", "d.npz", "--on", "golden,onnx", "--output-dir", "out")
    assert "onnx differ from those of golden on 10 of 10 frames" in message
    assert json.loads(Path("out/evaluation.json").read_text())["engines"]["onnx"]["test_accuracy"] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["m.onnx", "--data", "data", "--labels", "y.npy"], "--labels needs a .npy or .npz file"),
        (["m.onnx", "--data", "x.npy", "--recipe", "signs"], "--recipe does not apply to arrays"),
        (["m.onnx", "--data", "data", "--on", "rlt"], "Did you mean 'rtl'"),
        (["sign_detector", "--gtsdb", "data", "--on", "golden,onnx"], "compared for classifiers"),
    ],
)
def test_options_that_do_not_apply_are_refused(run_command, arguments, message):
    save_classifier("m.onnx"), write_noise_classes(Path("data"), 1)
    assert message in run_command("evaluate", *arguments)
