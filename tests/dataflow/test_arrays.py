"""The narrow types and tables of the executors, against Python's own integers."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from bitfold.dataflow.arrays import apply_per_channel, convolve, multiply_matrix, narrow_integer_type
from bitfold.dataflow.tensors import Window


@given(st.integers(0, 30), st.integers(0, 16), st.integers(0, 10**6))
def test_products_are_exact_at_any_width(input_bits, weight_bits, seed):
    random = np.random.default_rng(seed)
    x = random.integers(-(2**input_bits), 2**input_bits + 1, (2, 3, 2, 7))
    weights = random.integers(-(2**weight_bits), 2**weight_bits + 1, (7, 3))
    x[0, 0, 0] = np.sign(weights[:, 0]) * 2**input_bits  # the largest sum
    assert (multiply_matrix(narrow_integer_type(x), weights) == x.astype(object) @ weights.astype(object)).all()


@given(st.integers(-20_000, 20_000), st.sampled_from([1, 40, 30_000]), st.sampled_from([0, 5, 100_000]))
def test_lookup_table_equals_its_function(low, spread, pixel_count):
    x, factors = np.random.default_rng(0).integers(low, low + spread, (pixel_count, 3)), np.array([-70_000, 0, 3])
    assert (apply_per_channel(lambda x: x * factors, narrow_integer_type(x)) == x * factors).all()


@given(st.integers(0, 30), st.sampled_from([(4, 4), (4, 8), (2, 6)]), st.integers(0, 10**6))
def test_grouped_convolution_is_exact_at_any_width(input_bits, groups_and_filters, seed):
    random, (groups, filters) = np.random.default_rng(seed), groups_and_filters
    x = random.integers(-(2**input_bits), 2**input_bits + 1, (2, 2, 3, 4))
    weights = random.integers(-255, 256, (filters, 2, 2, 4 // groups))
    sums = convolve(narrow_integer_type(x), weights, Window((2, 2)), groups)
    for frame, _, column, index in np.ndindex(sums.shape):
        window = np.split(x[frame, :, column : column + 2], groups, -1)[index // (filters // groups)]
        assert sums[frame, 0, column, index] == (window.astype(object) * weights[index]).sum()
