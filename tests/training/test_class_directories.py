"""Reading and splitting a directory of images for each class."""

import shutil

import numpy as np
import pytest
from PIL import Image

from bitfold.runtime.errors import BitfoldError
from bitfold.training.class_directories import load_class_directories
from bitfold.training.fingerprints import find_copies
from training.datasets import write_image, write_noise_classes, write_text


def load_data(root):
    return load_class_directories(root, (32, 32))


def count_images(data):
    return len(data.training), len(data.validation), len(data.test)


def list_images_by_split(data):
    return [{image.tobytes() for image in split.images} for split in (data.training, data.validation, data.test)]


def write_tree(root, *directories):
    """Write five distinct images of the classes cat and dog into each directory, or directly into it with "/."."""
    for seed, directory in enumerate(directories):
        write_noise_classes(root / directory, 5, ["."] if directory.endswith("/.") else ["cat", "dog"], seed)
    return root


def test_flat_directory_is_split_three_ways(tmp_path):
    data = load_class_directories(write_noise_classes(tmp_path, 3, ["bus", "car", "train"]), (8, 6))
    assert data.classes == ["bus", "car", "train"]
    assert [split.labels.tolist() for split in (data.training, data.validation, data.test)] == [[0, 1, 2]] * 3
    assert np.unique((data.training + data.validation + data.test).images, axis=0).shape == (9, 3, 8, 6)


def test_adding_files_moves_no_image(tmp_path):
    before = list_images_by_split(load_data(write_noise_classes(tmp_path, 60)))
    after = list_images_by_split(load_data(write_noise_classes(tmp_path, 3, seed=1, prefix="0_")))
    assert all(old <= new for old, new in zip(before, after, strict=True))


@pytest.mark.parametrize("name", ["{}.bmp", "{}.jpg", "{}_crop.png", "copy of {}.png", "backup/{}.jpg"])
def test_copies_stay_in_the_split_of_their_original(tmp_path, name):
    before = load_data(write_noise_classes(tmp_path, 20))
    for path in sorted(tmp_path.glob("*/*.png")):
        copy = path.parent / name.format(path.stem)
        copy.parent.mkdir(exist_ok=True)
        image = Image.open(path)
        (image.crop((4, 4, 30, 30)) if "crop" in name else image).save(copy)
    after = load_data(tmp_path)
    assert count_images(after) == tuple(2 * count for count in count_images(before))
    assert all(old <= new for old, new in zip(*map(list_images_by_split, (before, after)), strict=True))


def test_copies_across_given_splits_count_once(tmp_path, capsys):
    write_tree(tmp_path, "train", "val", "test")
    shutil.copy(tmp_path / "train/cat/0.png", tmp_path / "test/cat/renamed.png")
    Image.open(tmp_path / "train/dog/1.png").save(tmp_path / "test/dog/1.jpg")
    shutil.copy(tmp_path / "train/dog/2.png", tmp_path / "val/dog/renamed.png")
    assert count_images(load_data(tmp_path)) == (8, 10, 12)
    assert "Skipped 3 samples that are copies" in capsys.readouterr().out


def test_test_directory_that_copies_the_training_directory_is_refused(tmp_path):
    shutil.copytree(write_noise_classes(tmp_path / "train", 5), tmp_path / "test")
    with pytest.raises(BitfoldError, match="copies of test images do not count"):
        load_data(tmp_path)


@pytest.mark.parametrize(
    ("directories", "counts"),
    [
        (["Train", "valid", "TEST"], (10, 10, 10)),
        (["training_set", "Validation Data", "test-set"], (10, 10, 10)),
        (["seg_train/seg_train", "seg_val", "seg_test/seg_test", "seg_pred/."], (10, 10, 10)),
        (["train2017", "val2017", "eval"], (10, 10, 10)),
        (["train", "val", "validation", "test"], (10, 20, 10)),
    ],
)
def test_split_names_are_recognized(tmp_path, directories, counts):
    data = load_data(write_tree(tmp_path, *directories))
    assert (data.classes, count_images(data)) == (["cat", "dog"], counts)


@pytest.mark.parametrize(
    ("directories", "message"),
    [
        (["bus", "car", "train"], "classes are ambiguous"),
        (["train", "test", "unseen"], "'unseen' beside it is not"),
        (["train", "val/."], "val is named like a split, but its images are not in class directories"),
        (["train/.", "test/."], "test is named like a split"),
        (["val", "test"], "no training directory"),
        (["a/train/.", "a/test/.", "b/train/.", "b/test/."], "holds the splits test, train"),
        (["cat/."], "2 or more classes"),
    ],
)
def test_ambiguous_layout_is_refused(tmp_path, directories, message):
    with pytest.raises(BitfoldError, match=message):
        load_data(write_tree(tmp_path, *directories))


def test_class_named_train_is_read_inside_a_training_directory(tmp_path):
    write_tree(tmp_path / "train", "bus", "car", "train")
    assert load_data(tmp_path).classes == ["bus", "car", "train"]


def test_class_named_like_part_of_a_split_is_a_class(tmp_path):
    assert load_data(write_tree(tmp_path, "test_tube", "train_station")).classes == ["test_tube", "train_station"]


@pytest.mark.parametrize(("count", "message"), [(0, "'eel' has no readable images"), (2, "'eel' has too few images")])
def test_empty_or_tiny_class_is_refused(tmp_path, count, message):
    write_noise_classes(write_noise_classes(tmp_path, 5), count, ["eel"], seed=1)
    with pytest.raises(BitfoldError, match=message):
        load_data(tmp_path)


def write_solid_classes(root, count):
    for name, colour in (("blue", (0, 0, 200)), ("red", (200, 0, 0))):
        for index in range(count):
            write_image(root / name / f"{index}.png", np.full((8, 8, 3), colour, np.uint8))
    return root


@pytest.mark.parametrize("is_legacy", [False, True])
def test_equal_solid_images_are_separate_samples(tmp_path, is_legacy):
    data = load_class_directories(write_solid_classes(tmp_path / "flat", 8), (32, 32), is_legacy)
    assert sum(count_images(data)) == 16
    assert set(data.test.labels) == {0, 1}
    assert not find_copies(data.test.fingerprints, data.seen_fingerprints).any()

    for name, count in (("train", 5), ("val", 2), ("test", 5)):
        write_solid_classes(tmp_path / "split" / name, count)
    assert count_images(load_class_directories(tmp_path / "split", (32, 32), is_legacy)) == (10, 4, 10)


def test_class_of_copies_of_one_photograph_is_refused(tmp_path):
    write_noise_classes(write_noise_classes(tmp_path, 5), 1, ["eel"], seed=1)
    for index in range(1, 6):
        shutil.copy(tmp_path / "eel/0.png", tmp_path / f"eel/{index}.png")
    with pytest.raises(BitfoldError, match="'eel' has too few images"):
        load_data(tmp_path)


def test_links_are_followed_and_skipped_files_are_counted(tmp_path, capsys):
    root, elsewhere = write_noise_classes(tmp_path / "data", 5), write_noise_classes(tmp_path / "more", 4, seed=1)
    (root / "cat/linked").symlink_to(elsewhere / "cat")
    (elsewhere / "cat/loop").symlink_to(root / "cat")
    (root / "dog/parent").symlink_to(tmp_path)
    for index, suffix in enumerate([".jfif", ".TIFF"]):
        Image.open(elsewhere / f"dog/{index}.png").save(root / f"dog/other{index}{suffix}")
    write_noise_classes(root / ".thumbnails", 2)
    for name in ("broken.jpg", "._0.png", "notes.txt", "scan.psd"):
        write_text(root / "dog" / name, "not an image")

    data = load_data(root)
    assert (data.classes, sum(count_images(data))) == (["cat", "dog"], 16)
    output = capsys.readouterr()
    assert "broken.jpg" in output.err
    for report in ("2 link", "2 hidden", "2 file(s) that are not of a known image type", "1 unreadable"):
        assert f"Skipped {report}" in output.out
