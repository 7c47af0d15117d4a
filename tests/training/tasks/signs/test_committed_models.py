"""The committed sign classifiers on real images that they were not trained on."""

import io
import shutil

import numpy as np
import pytest
from PIL import Image

from bitfold.builder.engines import open_engine
from bitfold.common.bundled_models import MODELS_DIRECTORY
from bitfold.training.evaluate import compute_scores
from bitfold.training.images import LabelledImages
from bitfold.training.sign_data import LABEL_SETS
from bitfold.training.tasks.signs import gtsdb


@pytest.fixture(scope="module")
def signs_and_tiles(shared_directory, tmp_path_factory):
    """A tenth of the test set."""
    with np.load(shared_directory / "data/gtsrb32_test.npz") as archive:
        sign_ids, mosaic = archive["labels"], np.array(Image.open(io.BytesIO(archive["mosaic"].tobytes())))
    images = np.concatenate(
        [np.split(strip, strip.shape[1] // 32, axis=1) for strip in np.split(mosaic, len(mosaic) // 32)]
    )
    directory = tmp_path_factory.mktemp("scenes")
    for split in ("train", "test"):
        shutil.unpack_archive(shared_directory / f"data/gtsdb_{split}.zip", directory)
        (directory / "gtsdb").rename(directory / split)
    tiles = gtsdb.sample_background_tiles(gtsdb.find_scenes(directory)[1][::3], 1000)
    return LabelledImages(images[: len(sign_ids) : 10].transpose(0, 3, 1, 2), sign_ids[::10]), tiles


@pytest.mark.parametrize(
    ("name", "classes", "published"),  # the thesis's in float, and CNV's
    [("signs_w1a1", 10, 0.9834), ("signs_w1a8", 10, 0.9834), ("signs2_w1a1", 2, 0.9886), ("signs43_w1a1", 43, 0.9693)],
)
def test_model_reaches_the_published_accuracy(name, classes, published, signs_and_tiles):
    (signs, tiles), labels = signs_and_tiles, LABEL_SETS[classes]
    test = labels.relabel(signs)
    if labels.has_background:
        test += LabelledImages(tiles, np.full(len(tiles), classes - 1))
    with open_engine(MODELS_DIRECTORY / f"{name}.onnx") as engine:
        predicted = compute_scores(engine, test.images, classes).argmax(axis=1).ravel()
    assert np.mean(predicted == test.labels) >= published
