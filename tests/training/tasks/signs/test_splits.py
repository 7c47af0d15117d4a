"""Reading the benchmarks, and splitting them."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from bitfold.runtime.errors import BitfoldError
from bitfold.training import gtsrb
from bitfold.training.images import LabelledImages, resize_image
from bitfold.training.sign_data import LABEL_SETS, in_ten_classes
from bitfold.training.tasks.signs import gtsdb
from bitfold.training.tasks.signs.splits import load_sign_data, select_validation_tracks

TEST_IDS = [38, 1, 14, 14, 1, 38]


def edit_file(path, change):
    path.write_text(change(path.read_text()), encoding="utf-8", newline="")


def test_test_images_are_rgb_in_table_order(gtsrb_root):
    test = gtsrb.load_test_images(gtsrb_root)
    assert (test.images.shape, test.images.dtype) == ((6, 3, 32, 32), np.uint8)
    assert test.labels.tolist() == TEST_IDS
    assert test.images.mean(axis=(2, 3)).argmax(axis=1).tolist() == [2, 0, 1, 1, 0, 2]


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace(";", ", "),
        lambda text: text.replace(";", "\t").lower(),
        lambda text: "Test images, 2011\n\n" + text.replace("ClassId", "Class ID"),
        lambda text: text.replace(";38\n", ";38.0\n") + ";;;;;;;\n\n",
    ],
)
def test_tables_saved_by_spreadsheets(gtsrb_root, change):
    edit_file(gtsrb_root / "GT-final_test.csv", change)
    assert gtsrb.load_test_images(gtsrb_root).labels.tolist() == TEST_IDS


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (";ClassId", "", "line 1: the header must have one column named ClassId"),
        (";38\n", ";43\n", "line 2: ClassId is 43, outside 0 to 42"),
        (";38\n", ";3.5\n", "line 2: ClassId is '3.5'"),
        (";38\n", "\n", "line 2: it has 7 cells"),
        ("00001.ppm", "", "line 3: Filename is empty"),
        ("00001.ppm", "00000.ppm", "line 3: 00000.ppm is already listed on line 2"),
        ("00001.ppm", "00099.ppm", "line 3: there is no image .*00099.ppm"),
    ],
)
def test_bad_table_names_the_line(gtsrb_root, old, new, message):
    edit_file(gtsrb_root / "GT-final_test.csv", lambda text: text.replace(old, new))
    with pytest.raises(BitfoldError, match=f"GT-final_test.csv, {message}"):
        gtsrb.load_test_images(gtsrb_root)


def test_truncated_image(gtsrb_root):
    path = gtsrb_root / "GTSRB/Final_Test/Images/00002.ppm"
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(BitfoldError, match=r"Cannot read the image .*00002.ppm"):
        gtsrb.load_test_images(gtsrb_root)


def test_swapped_directories_name_the_archives(gtsrb_root, gtsdb_root):
    with pytest.raises(BitfoldError, match="GTSRB_Final_Training_Images"):
        gtsrb.load_training_images(gtsdb_root)
    with pytest.raises(BitfoldError, match="FullIJCNN2013"):
        gtsdb.find_scenes(gtsrb_root)


def test_official_and_kaggle_downloads_agree(shared_directory, tmp_path):
    contents = []
    for layout in ("official", "kaggle"):
        shutil.unpack_archive(shared_directory / f"data/gtsrb_sample_{layout}.zip", tmp_path / layout)
        signs, tracks = gtsrb.load_training_images(tmp_path / layout)
        both = signs + gtsrb.load_test_images(tmp_path / layout)
        contents.append((both.images, both.labels, tracks))
    assert len(contents[0][0]) == 24
    np.testing.assert_equal(*contents)


@pytest.mark.parametrize("shape", [(3, 25, 29), (3, 140, 97)])
def test_resize_is_pytorchs_bilinear(shape):
    image = np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)
    expected = torch.nn.functional.interpolate(torch.from_numpy(image)[None].double(), (32, 32), mode="bilinear")[0]
    np.testing.assert_allclose(resize_image(image, 32), expected, atol=0.501)


def test_background_is_every_tile_that_touches_no_sign(gtsdb_root):
    training, test = gtsdb.find_scenes(gtsdb_root)
    assert [[scene.number for scene in split] for split in (training, test)] == [[0, 1, 2, 599], [600]]
    tiles = gtsdb.sample_background_tiles(test, 100)
    assert tiles.shape == (8, 3, 32, 32)
    assert tiles.max() < 60


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "Signs;;;;;\nFilename;xmin;ymin;xmax;ymax;ClassId\n" + text,
        lambda text: text + text,
        lambda text: (
            "class,bottom,right,top,left,file\n" + "\n".join(",".join(x.split(";")[::-1]) for x in text.split())
        ),
    ],
)
def test_scene_tables_with_titles_headers_and_repeats(gtsdb_root, change):
    expected = gtsdb.find_scenes(gtsdb_root)
    edit_file(gtsdb_root / "FullIJCNN2013/gt.txt", change)
    assert gtsdb.find_scenes(gtsdb_root) == expected


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("", "lists no images"),  # otherwise every sign would be taken for background
        ("00000.ppm;40;31;25;33;14", "line 1: 40;31;25;33 is not a box"),
        ("00000.ppm;40;31;64;63;14", "lists a sign in the test scenes"),
        ("00007.ppm;40;31;64;63;14", "line 1: there is no scene 00007.ppm"),
    ],
)
def test_bad_scene_table(gtsdb_root, table, message):
    (gtsdb_root / "FullIJCNN2013/gt.txt").write_text(table)
    with pytest.raises(BitfoldError, match=message):
        gtsdb.find_scenes(gtsdb_root)


def test_classes_are_the_thesis_table():
    by_sign_id = "5555554551108671110000000000000042222222244"
    signs = LabelledImages(np.zeros((43, 3, 1, 1), np.uint8), np.arange(43))
    assert "".join(map(str, in_ten_classes(signs).labels)) == by_sign_id


def test_whole_tracks_are_held_out_of_each_sign():
    sign_ids = np.repeat([0] * 20 + [1] * 2 + [2], 30)
    tracks = np.repeat([*range(20), 0, 1, 0], 30)
    is_held_out = select_validation_tracks(sign_ids, tracks).reshape(-1, 30)
    assert (is_held_out == is_held_out[:, :1]).all()
    assert [is_held_out[20:22, 0].sum(), is_held_out[22, 0]] == [1, 0]
    assert 1 <= is_held_out[:20, 0].sum() <= 6


def test_training_sign_that_is_also_a_test_image_is_skipped(gtsrb_root):
    images = gtsrb_root / "GTSRB"
    shutil.copy(images / "Final_Training/Images/00038/00000_00000.ppm", images / "Final_Test/Images/00000.ppm")
    data = load_sign_data(gtsrb_root, None, LABEL_SETS[43])
    assert (len(data.training + data.validation), len(data.test)) == (71, 6)


def test_splits_are_disjoint(gtsrb_root, gtsdb_root):
    data = load_sign_data(gtsrb_root, gtsdb_root)
    assert [len(data.training), len(data.validation), len(data.test)] == [40 + 24, 32 + 8, 6 + 8]
    assert len(np.unique((data.training + data.validation + data.test).images, axis=0)) == 64 + 40 + 14


@pytest.mark.parametrize(
    ("classes", "test_labels"), [(2, [0] * 6 + [1] * 8), (10, [2, 5, 7, 7, 5, 2] + [9] * 8), (43, TEST_IDS)]
)
def test_label_sets(gtsrb_root, gtsdb_root, classes, test_labels):
    data = load_sign_data(gtsrb_root, gtsdb_root, LABEL_SETS[classes])
    assert (data.test.labels.tolist(), len(set(data.classes))) == (test_labels, classes)


@pytest.mark.parametrize(("classes", "crossing", "stop"), [(10, 3, 7), (2, 0, 0)])
def test_belgian_signs_join_by_class_and_are_held_out_by_pole(
    gtsrb_root, gtsdb_root, tmp_path, classes, crossing, stop
):
    for number in (21, 45, 56):  # stop, parking, pedestrian crossing
        (directory := tmp_path / f"belgium/Training/{number:05}").mkdir(parents=True)
        (directory / f"GT-{number:05}.csv").write_text("Filename;ClassId\n")
        for pole, camera in np.ndindex(3, 3):
            Image.new("RGB", (50, 61), (number, pole, 77)).save(directory / f"{pole:05}_{camera:05}.ppm")
    data = load_sign_data(gtsrb_root, gtsdb_root, LABEL_SETS[classes], tmp_path / "belgium")

    def list_belgian_signs(split):
        selected = split[(split.images[:, 2] == 77).all(axis=(1, 2))]
        return {(*image[:2, 0, 0], label) for image, label in zip(selected.images, selected.labels, strict=True)}

    training, validation = list_belgian_signs(data.training), list_belgian_signs(data.validation)
    assert (len(training), len(validation), list_belgian_signs(data.test)) == (4, 2, set())
    assert training | validation == {(21, pole, stop) for pole in range(3)} | {
        (56, pole, crossing) for pole in range(3)
    }
    with pytest.raises(BitfoldError, match="BelgiumTSC_Training"):
        load_sign_data(gtsrb_root, gtsdb_root, LABEL_SETS[classes], gtsrb_root / "GTSRB/Final_Training/Images")
