"""Hash-based splits and fingerprints."""

import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from bitfold.runtime.errors import BitfoldError
from bitfold.training.fingerprints import (
    FINGERPRINT,
    compute_fingerprint,
    decode_fingerprints,
    encode_fingerprints,
    find_copies,
)
from bitfold.training.splitting import Split, select_holdout


def compute_fingerprints(images, names):
    return np.array([compute_fingerprint(x, name) for x, name in zip(images, names, strict=True)], FINGERPRINT)


def encode_as_jpeg(image):
    Image.fromarray(image).save(file := io.BytesIO(), "JPEG")
    return np.asarray(Image.open(file))


@given(st.integers(0, 2**32))
def test_split_of_a_sample_is_independent_of_other_samples(seed):
    keys = np.array([f"{seed}/{index}" for index in range(400)])
    subset = np.random.default_rng(seed).permutation(400)[:200]
    is_held_out = select_holdout(keys, np.zeros(400), Split.TEST)
    assert 15 < is_held_out.sum() < 70
    assert np.array_equal(select_holdout(keys[subset], np.zeros(200), Split.TEST), is_held_out[subset])


@given(st.integers(3, 8), st.integers(0, 2**32), st.sampled_from([0.1, 0.9]))
def test_small_class_has_a_sample_in_every_split(count, seed, fraction):
    keys = np.array([f"{seed}/{index}" for index in range(count)])
    is_test = select_holdout(keys, np.zeros(count), Split.TEST, fraction)
    is_validation = select_holdout(keys[~is_test], np.zeros(count)[~is_test], Split.VALIDATION, fraction)
    assert is_test.any() and is_validation.any() and not is_validation.all()


def test_copies_match_by_pixels_or_by_name_and_texture():
    images = np.random.default_rng(0).integers(256, size=(40, 48, 40, 3), dtype=np.uint8)
    names = [str(index) for index in range(20)]
    reference = compute_fingerprints(images[:20], names)
    assert find_copies(compute_fingerprints(images[:20], ["renamed"] * 20), reference).all()
    assert find_copies(compute_fingerprints(map(encode_as_jpeg, images[:20]), names), reference).all()
    assert not find_copies(compute_fingerprints(images[20:], names), reference).any()


@pytest.mark.parametrize("slope", [0, 5])
def test_smooth_images_of_equal_name_are_not_copies(slope):
    ramp = np.broadcast_to(slope * np.arange(32)[:, None], (32, 32, 3))
    first, second = (compute_fingerprints([(ramp + level).astype(np.uint8)], ["0"]) for level in (10, 60))
    assert not find_copies(first, second).any()


def test_encoding_round_trips_and_truncation_is_refused():
    fingerprints = np.frombuffer(np.random.default_rng(0).bytes(9 * FINGERPRINT.itemsize), FINGERPRINT)
    text = encode_fingerprints(fingerprints)
    assert sorted(decode_fingerprints(text, "model").tolist()) == sorted(fingerprints.tolist())
    with pytest.raises(BitfoldError, match="model: the record of training samples is damaged"):
        decode_fingerprints(text[:40], "model")
