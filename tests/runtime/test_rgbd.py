"""Preprocessing of real and generated frames. portable/test_rgbd.py has the examples."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from bitfold.runtime import rgbd
from runtime.portable.rgbd_reference import assert_matches_reference, fill_holes_naively, resize_with_pillow


@pytest.mark.parametrize("size", [32, 128])
def test_real_frames_match_the_reference(real_frames, size):
    assert np.mean([(depth == 0).mean() for _, depth in real_frames]) > 0.05
    for colour, depth in real_frames:
        assert_matches_reference(colour, depth, size)


@given(arrays(np.uint16, array_shapes(min_dims=2, max_dims=2, max_side=20), fill=st.just(np.uint16(0))))
def test_any_map_matches_the_reference(depth):
    original = depth.copy()
    filled = rgbd.fill_holes(depth)
    assert filled.dtype == depth.dtype and np.array_equal(filled, fill_holes_naively(depth))
    assert np.array_equal(depth, original)


@given(st.integers(1, 70), st.integers(1, 70), st.integers(1, 40))
def test_resizing_matches_pillow(rows, columns, size):
    plane = np.random.default_rng(0).integers(256, size=(rows, columns), dtype=np.uint8)
    assert np.allclose(rgbd.resize(plane, size), resize_with_pillow(plane, size), atol=1e-3)
