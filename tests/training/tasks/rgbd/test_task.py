import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from bitfold.builder.engines import open_engine
from bitfold.networks.boundaries import clear_boundaries
from bitfold.networks.calibrate import calibrate_network
from bitfold.networks.dual_stream import DualStream
from bitfold.networks.export import export_qonnx
from bitfold.networks.precision import FLOAT, Precision
from bitfold.runtime.errors import BitfoldError
from bitfold.runtime.rgbd import preprocess
from bitfold.training.splitting import Split
from bitfold.training.tasks import load_recipe
from bitfold.training.tasks.rgbd.splits import split_frames
from bitfold.training.tasks.rgbd.task import STREAMS, augment_streams, load_splits
from bitfold.training.tasks.rgbd.washington import find_frames, fingerprint_frames, load_frames
from training.datasets import RGBD_CLASSES, make_rgbd_frame, write_rgbd

PROTOCOLS = ["random", "instance", "frames"]


@pytest.fixture
def root(tmp_path):
    return write_rgbd(tmp_path / "data/rgbd-dataset").parent


def load_images(root):
    return load_frames(find_frames(root), 16, STREAMS["rgbd"], True, root)


def assign_frames(root, protocol):
    """Return the training, validation and test frames."""
    frames = find_frames(root)
    splits = split_frames(frames, fingerprint_frames(frames), protocol, 0)
    return [[frames[index] for index in np.flatnonzero(splits == split)] for split in list(Split)[:3]]


def test_training_preprocessing_equals_the_robots(root):
    assert [frame.category for frame in find_frames(root)] == ["bump"] * 48 + ["soda_can"] * 48
    assert np.array_equal(load_images(root)[48 + 10], np.concatenate(preprocess(*make_rgbd_frame(1, [1, 0, 10]), 16)))


def test_other_names_and_extra_files_give_the_same_frames(root, capsys):
    expected = load_images(root)
    for path in root.glob("*/bump/*/*.png"):
        path.rename(path.with_name(path.name.replace("_crop", "").replace("crop", "").upper()))
    shutil.move(root / "rgbd-dataset/soda_can", root.parent / "elsewhere")
    (root / "rgbd-dataset/soda_can").symlink_to(root.parent / "elsewhere")
    for name in ("._BUMP_1_0_0_DEPTH.PNG", "._BUMP_1_0_0.PNG", "bump_1_0_0_loc.txt", "bump_1_0_99_crop.png"):
        (root / "rgbd-dataset/bump/bump_1" / name).write_text("")
    assert np.array_equal(load_images(root), expected)
    assert "bump_1_0_99_crop.png" in capsys.readouterr().out


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_every_frame_is_in_one_split(root, protocol):
    training, validation, test = parts = assign_frames(root, protocol)
    assert sorted(training + validation + test) == find_frames(root)
    assert all({frame.category for frame in part} == set(RGBD_CLASSES) for part in parts)
    if protocol == "instance":
        assert not {frame.instance for frame in test} & {frame.instance for frame in training + validation}
    elif protocol == "frames":
        assert [len(part) for part in parts] == [64, 8, 24]
        assert [{frame.number for frame in part} for part in parts[1:]] == [{8}, {9, 10, 11}]


@pytest.mark.parametrize("protocol", ["random", "instance"])
def test_removing_a_frame_moves_no_other_frame(root, protocol):
    training, validation, test = assign_frames(root, protocol)
    training[0].colour.unlink()
    assert assign_frames(root, protocol) == [training[1:], validation, test]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_uncropped_frame_stays_with_its_crop(root, protocol):
    expected = [[frame.key for frame in part for _ in range(2)] for part in assign_frames(root, protocol)]
    for path in sorted(root.rglob("*crop.png")):
        name = path.name.replace("_crop", "").replace("crop", "")
        Image.open(path).crop((-2, -2, 26, 22)).save(path.with_name(name))
    assert [[frame.key for frame in part] for part in assign_frames(root, protocol)] == expected


def test_given_splits_are_not_classes(tmp_path):
    write_rgbd(tmp_path / "Train", [1, 2]), write_rgbd(tmp_path / "test", [3])
    data = load_splits(load_recipe("rgbd_small", {"data": tmp_path})[1], tmp_path)
    assert (data.classes, len(data.training + data.validation), len(data.test)) == (RGBD_CLASSES, 96, 48)


def test_a_class_with_one_instance_is_not_tested(root, capsys):
    shutil.rmtree(root / "rgbd-dataset/bump/bump_2")
    assert {frame.category for frame in assign_frames(root, "instance")[2]} == {"soda_can"}
    assert "not tested: bump" in capsys.readouterr().err
    shutil.rmtree(root / "rgbd-dataset/soda_can/soda_can_2")
    with pytest.raises(BitfoldError, match="2 or more instance directories"):
        assign_frames(root, "instance")


def test_bad_data_is_named(root):
    depth = root / "rgbd-dataset/bump/bump_1/bump_1_0_0_depthcrop.png"
    depth.write_bytes(depth.read_bytes()[:60])
    with pytest.raises(BitfoldError, match=f"Cannot read .*{depth.name}"):
        load_images(root)
    Image.new("RGB", (4, 4)).save(depth)
    with pytest.raises(BitfoldError, match=f"{depth.name} is a colour or binary image"):
        load_images(root)
    with pytest.raises(BitfoldError, match="2 or more classes"):
        find_frames(depth.parent)
    (root / "rgbd-dataset/empty").mkdir()
    with pytest.raises(BitfoldError, match="holds no colour image"):
        find_frames(root / "rgbd-dataset/empty")
    with pytest.raises(BitfoldError, match="The class 'empty' has no readable images"):
        find_frames(root)


def test_both_streams_get_the_same_augmentation():
    images = torch.rand(4, 3, 8, 8).mul(255).round()
    colour, depth = augment_streams(torch.cat([images, images], dim=1), np.random.default_rng(0)).split(3, dim=1)
    assert torch.equal(colour, depth) and not torch.equal(colour, images)


VGG16_CONVOLUTIONS = 14_714_688 - 4_224  # torchvision's count, less the biases


@pytest.mark.parametrize(
    ("name", "weights"),
    [
        ("bds_tiny", 7_992_576),
        ("binary_vgg16", VGG16_CONVOLUTIONS + 512 * (7 * 7 * 512 + 512 + 51)),
        ("bds_vgg16", 2 * (VGG16_CONVOLUTIONS + 512 * (7 * 7 * 512 + 512 + 51))),
        ("ds_vgg16", 2 * (VGG16_CONVOLUTIONS + 512 * (7 * 7 * 512 + 512 + 51))),
    ],
)
def test_the_papers_recipes_have_vgg16s_layers(name, weights):
    recipe = load_recipe(name, {})[1]
    streams = STREAMS[recipe.streams]
    with torch.device("meta"):
        network = DualStream(FLOAT, recipe.channels, 51, recipe.size, recipe.hidden, streams)
        assert network(*torch.zeros(len(streams), 2, 3, recipe.size, recipe.size)).shape == (2, 51)
    assert sum(matrix.numel() for matrix in network.parameters() if matrix.ndim > 1) == weights


def test_a_full_binary_stream_exports_exactly(tmp_path):
    torch.manual_seed(0)
    network, shapes = DualStream(Precision(1, 1), 64, 5, 70, (32, 32), ["depth"]), [(1, 3, 70, 70)]
    calibrate_network(network, shapes)
    clear_boundaries(network)
    export_qonnx(network, shapes, tmp_path / "model.onnx")
    images = torch.rand(4, 3, 70, 70).mul(255).round()
    with open_engine(tmp_path / "model.onnx") as engine, torch.inference_mode():
        scores = engine.run([images.numpy()])[0]
        assert np.array_equal(scores, network(images)) and (scores != scores[0]).any()


@pytest.mark.parametrize("size", [16, 32])
def test_the_gradient_reaches_the_first_layer_of_each_binary_stream(size):
    torch.manual_seed(0)
    network = DualStream(Precision(1, 1), 8, 2, size)
    torch.nn.functional.cross_entropy(network(*torch.rand(2, 4, 3, size, size) * 255), torch.arange(4) % 2).backward()
    assert network.colour.conv1_1.conv.weight.grad.any() and network.depth.conv1_1.conv.weight.grad.any()


def test_run_learns_and_evaluation_repeats_its_test(root, run_command, tmp_path):
    def evaluate_model(*options):
        arguments = tmp_path / "run/rgbd_32x8_float.onnx", "--on", "onnx", "--data", root, "--output-dir", tmp_path
        assert run_command("evaluate", *arguments, *options) is None
        return json.loads((tmp_path / "evaluation.json").read_text())["test_confusion"]

    # In float, since thirteen binary layers need far more steps than a test can take.
    keys = ["size=32", "channels=8", "epochs=4", "batch_size=8", "norm_images=44", "split=instance"]
    options = [f"--set={key}" for key in (*keys, "weight_bits=32", "activation_bits=32")]
    assert run_command("train", "rgbd_small", "--data", root, "--run-dir", tmp_path / "run", *options) is None
    metrics = json.loads((tmp_path / "run/metrics.json").read_text())
    assert metrics["classes"] == RGBD_CLASSES and metrics["test_accuracy"] > 0.8
    # With fewer than 39 validation frames, the threshold is the lowest confidence among them.
    validation = load_splits(load_recipe("rgbd_small", {"data": root, "split": "instance"})[1], tmp_path).validation
    with open_engine(tmp_path / "run/rgbd_32x8_float.onnx", "onnx") as engine:
        confidences = torch.tensor(engine.run(np.split(validation.images, 2, axis=1))[0]).softmax(1).amax(1)
        threshold = float(engine.metadata["bitfold.rejection_threshold"])
    assert threshold == metrics["rejection_threshold"] == pytest.approx(confidences.min().item(), abs=1e-4)
    assert evaluate_model() == evaluate_model("--set", "split=none") == metrics["test_confusion"]
