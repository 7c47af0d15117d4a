"""The driver's fast paths return and refuse the same as the host's float program."""

import numpy as np
import pytest

from bitfold.runtime import host as model
from bitfold.runtime.driver.encoding import Encoder
from bitfold.runtime.driver.packing import Port

PIXELS = [("max", {"constant": 0}), ("min", {"constant": 255}), ("half_even", {})]
CASES = {
    "quantized pixels": (PIXELS, None, (0, 255)),
    "declared pixels": ([], (0, 255, 1), (0, 255)),
    "declared signed": ([], (-8, 7, 1), (-8, 7)),
    "declared narrower than the port": ([], (0, 7, 1), (0, 255)),
    "halved": ([("mul", {"constant": 0.5}), *PIXELS], None, (0, 255)),
    "one channel halved": ([("mul", {"constant": [[[1]], [[1]], [[0.5]]]}), *PIXELS], None, (0, 255)),
    "sign": ([("bipolar", {})], None, (-1, 1, 2)),
    "declared bipolar": ([], (-1, 1, 2), (-1, 1, 2)),
}


def create_host_and_port(operations, declared, levels):
    operations = [*operations, ("transpose", {"axes": [0, 2, 3, 1]})]
    steps = [model.Step(name, [f"v{k}"], f"v{k + 1}", options) for k, (name, options) in enumerate(operations)]
    before, after = model.Program(["v0"], steps, [steps[-1].output]), model.Program([], [], [])
    return model.Host([model.Port("x", (3, 2, 4), levels=declared)], [], before, after), Port(
        "x", (2, 4, 3), 3, *levels
    )


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        *((range(256), dtype) for dtype in (np.uint8, np.int64, np.float32, ">f8")),
        *(([-1, 1], dtype) for dtype in (np.int8, np.float32)),
        *(([1, outlier], np.float32) for outlier in (0, 0.5, 256, 257, -255, np.nan, np.inf)),
        (range(-8, 8), np.int8),
        ([True, False], bool),
        ([1, 2**40 + 1], np.int64),
        (["1"], str),
    ],
)
def test_fast_paths_match_the_host_program(case, values, dtype):
    host, port = create_host_and_port(*CASES[case])
    batch = np.random.default_rng(0).choice(values, (40, 3, 2, 4)).astype(dtype)

    def encode_or_get_error(encoder):
        try:
            return port.pack(encoder.encode([batch])[0]).tobytes()
        except model.InputError as error:
            return str(error)

    assert encode_or_get_error(Encoder(host, [port])) == encode_or_get_error(host)


def test_8_bit_images_in_stream_order_are_not_copied():
    host, port = create_host_and_port(*CASES["quantized pixels"])
    camera = np.zeros((5, 2, 4, 3), np.uint8)
    [codes] = Encoder(host, [port]).encode([camera.transpose(0, 3, 1, 2)])
    assert np.shares_memory(port.pack(codes), camera)


def test_batch_of_many_blocks_fills_its_rows_but_not_their_padding():
    host, port = create_host_and_port(*CASES["declared pixels"])
    batch = np.random.default_rng(0).integers(256, size=(12_000, 3, 2, 4), dtype=np.uint8)
    buffer = np.zeros((12_000, 32), np.uint8)
    Encoder(host, [port]).pack([batch], [buffer])
    np.testing.assert_array_equal(buffer, np.pad(batch.transpose(0, 2, 3, 1).reshape(-1, 24), [(0, 0), (0, 8)]))
