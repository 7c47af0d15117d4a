from random import Random

import numpy as np
import pytest

from bitfold.runtime.driver.packing import Port


@pytest.mark.parametrize(
    ("lanes", "levels", "pixel", "expected"),
    [
        (15, (-1, 1, 2), [1] * 14 + [-1], "ff3f"),
        (8, (-1, 1, 2), [1, -1, -1, -1, -1, -1, 1, -1, -1, 1], "4102"),
        (3, (-4, 3), [-1, -4, -2], "a701"),
        (3, (-2, 1), [-1, 1, -2, -1], "2703"),
        (1, (-8, 7), [-1, 7], "0f07"),
        (3, (0, 255), [1, 2, 255], "0102ff"),
        (2, (-2000, 2000), [-2, 0x123], "fe3f12"),
        (1, (-30_000, 30_000), [-2, 0x1234], "feff3412"),
        (2, (-9, 9, 6), [9, -3], "07"),
    ],
)
def test_packing_matches_literal_bytes(lanes, levels, pixel, expected):
    port, values = Port("x", (1, 1, len(pixel)), lanes, *levels), np.array(pixel).reshape(1, 1, 1, -1)
    assert port.pack(values).tobytes().hex() == expected
    np.testing.assert_array_equal(port.unpack(np.frombuffer(bytes.fromhex(expected), np.uint8)), values)


@pytest.mark.parametrize(
    ("fields", "pixel", "expected"),
    [
        ({"lanes": 1, "low": -900, "high": 900}, [-27, 27], "e5ff1b00"),
        ({"lanes": 1, "low": -900, "high": 900, "is_sign_extended": False}, [-27, 27], "e5071b00"),
        ({"lanes": 2, "low": -8, "high": 7, "element_bits": 5}, [-1, -8, -2], "1fff1e00"),
        ({"lanes": 2, "low": -99, "high": 99, "element_bits": 24}, [-2, 99], "feffff630000"),
        ({"lanes": 1, "low": -99, "high": 99, "element_bits": 64}, [-2], "feffffffffffffff"),
        ({"lanes": 1, "low": 0, "high": 15}, [15], "0f"),
        ({"lanes": 2, "low": -1, "high": 1, "step": 2, "element_bits": 8}, [1, -1], "0100"),
        ({"lanes": 3, "low": -3, "high": 252, "zero_point": 3}, [-3, 0, 252], "0003ff"),
        ({"lanes": 1, "low": -3, "high": 12, "zero_point": -5}, [-3, 12], "f807"),
    ],
)
def test_element_width_sign_extension_and_zero_point_match_literal_bytes(fields, pixel, expected):
    port = Port("x", (1, 1, len(pixel)), **{"is_sign_extended": True, **fields})
    values = np.array(pixel).reshape(1, 1, 1, -1)
    assert port.pack(values).tobytes().hex() == expected
    np.testing.assert_array_equal(port.unpack(np.frombuffer(bytes.fromhex(expected), np.uint8)), values)


def test_multi_pixel_beats_restart_at_each_row():
    port, values = Port("x", (2, 3, 2), 2, -4, 3, pixels=2), np.array([1, 2, 3, -1, -4, 0] * 2).reshape(1, 2, 3, 2)
    assert port.pack(values).tobytes().hex() == "d10e0400" * 2
    np.testing.assert_array_equal(port.unpack(port.pack(values)), values)


@pytest.mark.parametrize(
    "levels",
    [
        *((-1, 1, 2), (0, 1, 1), (-1, 0, 1), (-2, 1, 1), (0, 15, 1), (-128, 127, 1), (-99, 99, 2), (0, 99, 1)),
        *((0, 2**32 - 1, 1), (-(2**31), 2**31 - 1, 1), (-(2**40), 2**40, 1), (-(2**33), 2**33, 4)),  # beyond int32
    ],
    ids=str,
)
def test_random_layouts_match_integer_arithmetic(levels):
    random, (low, high, step) = Random(0), levels
    for _ in range(16):
        channels, lanes, frame_count = random.randint(1, 20), random.randint(1, 18), random.randint(0, 3)
        dtype = random.choice([np.int8, np.int64, np.float32]) if high < 128 else np.int64
        samples = [random.randrange(low, high + 1, step) for _ in range(frame_count * channels * 6)]
        values = np.array(samples, np.int64).reshape(frame_count, channels, 2, 3).transpose(0, 2, 3, 1)
        assert_packing(Port("x", (2, 3, channels), lanes, *levels), values, dtype)


def assert_packing(port, values, dtype):
    channels, lanes, low, step, expected = port.shape[2], port.lanes, port.low, port.step, b""
    for pixel in values.reshape(-1, channels).tolist():
        for start in range(0, channels, lanes):
            codes = [x % 2**port.bits if step == 1 else (x - low) // step for x in pixel[start : start + lanes]]
            expected += sum(x << k * port.bits for k, x in enumerate(codes)).to_bytes(port.beat_bytes, "little")
    assert port.pack(values.astype(dtype)).tobytes() == expected
    np.testing.assert_array_equal(port.unpack(np.frombuffer(expected, np.uint8)), values)
