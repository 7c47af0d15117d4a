import numpy as np
import pytest

from bitfold.runtime import rgbd
from bitfold.runtime.errors import InputError
from runtime.portable.rgbd_reference import assert_matches_reference, fill_holes_naively


@pytest.mark.parametrize("size", [16, 48])
def test_random_frame_matches_the_reference(size):
    random = np.random.default_rng(0)
    depth = (random.integers(500, 4000, (30, 40)) * (random.random((30, 40)) < 0.7)).astype(np.uint16)
    assert_matches_reference(random.integers(256, size=(30, 40, 3), dtype=np.uint8), depth, size)


def test_pass_of_several_blocks_reads_only_the_previous_pass():
    random = np.random.default_rng(0)
    depth = random.integers(1, 4000, (70, 90)) * (random.random((70, 90)) < 0.1)
    assert (depth == 0).sum() > 2 * rgbd.BLOCK_HOLES
    assert np.array_equal(rgbd.fill_holes(depth.T), fill_holes_naively(depth.T))


@pytest.mark.parametrize("hole", [0, np.nan, np.inf, -np.inf, -1])
@pytest.mark.parametrize("dtype", ["<f4", ">f4", "f8"])
def test_every_kind_of_hole_is_filled_in_metres(hole, dtype):
    depth = np.array([[0.5, hole, 0.75, hole, hole, hole, hole, 2]], dtype)
    assert rgbd.fill_holes(depth).tolist() == [[0.5, 0.5, 0.75, 0.75, 0.75, 2, 2, 2]]


@pytest.mark.parametrize("value", [0, np.nan, 1234, 0.777])
def test_empty_and_flat_frames_are_dark_blue(value):
    _, encoded = rgbd.preprocess(np.zeros((37, 53, 3), np.uint8), np.full((37, 53), value), 16)
    assert np.unique(encoded.reshape(3, -1), axis=1).T.tolist() == [[0, 0, 128]]


def test_frame_without_holes_is_unchanged_and_spans_the_colour_map():
    depth = np.tile(np.array([700, 800, 900], np.uint16), (3, 1))
    assert np.array_equal(rgbd.fill_holes(depth), depth)
    near, middle, far = rgbd.encode_depth(depth, 3)[:, 0].T.tolist()
    assert (near, middle[1], far) == ([0, 0, 128], 255, [128, 0, 0])


@pytest.mark.parametrize(
    ("colour", "depth", "size", "message"),
    [
        (np.zeros((4, 4), np.uint8), np.ones((4, 4)), 4, "colour image"),
        (np.zeros((4, 4, 3)), np.ones((4, 4)), 4, "not float64"),
        (np.zeros((4, 4, 3), np.uint8), np.ones((4, 4, 3)), 4, "depth map"),
        (np.zeros((4, 4, 3), np.uint8), np.ones((0, 4)), 4, "depth map"),
        (np.zeros((4, 4, 3), np.uint8), np.ones((4, 4)), 0, "size"),
    ],
)
def test_invalid_images_are_refused_by_name(colour, depth, size, message):
    with pytest.raises(InputError, match=message):
        rgbd.preprocess(colour, depth, size)
