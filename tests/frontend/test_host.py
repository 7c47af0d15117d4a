import subprocess
import sys

import numpy as np
import pytest

from bitfold.runtime.errors import InputError
from bitfold.runtime.host import Host
from frontend.builder import Builder
from frontend.pipeline import ROOT, compile_samples, draw_integers, draw_signs

PIXELS, BITS = draw_integers(3, 2, 4, 4, low=0, high=255), draw_signs(3, 1, 4, 4)


@pytest.fixture(scope="module")
def compiled():
    net = Builder()
    parts = (
        net.add_input(PIXELS, "UINT8"),
        net.add_input(BITS, "BIPOLAR"),
        net.add_quant(net.add_input(PIXELS / 7), 4, 4),
    )
    x = net.add_node("Flatten", net.add_conv(net.add_node("Concat", *parts, axis=1), draw_integers(3, 5, 3, 3)))
    return compile_samples(net, net.add_node("Softmax", net.add_node("Div", x, 999)), net.add_node("ArgMax", x, axis=1))


def test_inputs_become_integers_in_nhwc(compiled):
    pixels, bits, codes = compiled.host.encode([PIXELS.astype(np.uint8), BITS.astype(np.int8), PIXELS / 7])
    assert pixels.dtype.kind == "i"
    assert (pixels == PIXELS.transpose(0, 2, 3, 1)).all()
    assert (bits == BITS.transpose(0, 2, 3, 1)).all()
    assert (codes == np.rint(PIXELS / 7 / 4).clip(max=7).transpose(0, 2, 3, 1)).all()


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([PIXELS, BITS], "one array for each input .*got 2"),
        (PIXELS, "not a bare array"),
        ([PIXELS[0], BITS, PIXELS], r"'x0' needs the shape \[frames, 2, 4, 4\], not \[2, 4, 4\]"),
        ([PIXELS * 0 + 256, BITS, PIXELS], "integers 0 to 255, but holds 256"),
        ([PIXELS * 0 + 0.5, BITS, PIXELS], "integers 0 to 255, but holds 0.5"),
        ([PIXELS, BITS * 0, PIXELS], "'x1' takes only -1 and 1"),
        ([PIXELS, BITS, PIXELS * np.nan], "'x2' holds NaN"),
        ([PIXELS, BITS, PIXELS.astype(str)], "real numbers"),
        ([PIXELS, BITS[:2], PIXELS], "equal numbers of frames"),
    ],
)
def test_invalid_arrays_are_rejected(compiled, inputs, message):
    with pytest.raises(InputError, match=message):
        compiled.host.encode(inputs)


def test_empty_batch_keeps_shapes_and_types(compiled):
    encoded = compiled.host.encode([PIXELS[:0], BITS[:0], PIXELS[:0]])
    assert [x.shape for x in encoded] == [(0, *tensor.shape) for tensor in compiled.graph.inputs]
    decoded = compiled.host.decode([np.zeros((0, *tensor.shape), int) for tensor in compiled.graph.outputs])
    assert [(x.shape, x.dtype) for x in decoded] == [((0, 12), np.float32), ((0, 1), np.int64)]


def test_json_round_trip_preserves_the_host(compiled):
    assert Host.from_json(compiled.host.to_json()) == compiled.host


def test_description_lists_each_host_node(compiled):
    assert compiled.host.describe() == [
        "Before the accelerator: div, max, min, half_even, for Quant 'quant0'",
        "After the accelerator: div, for Div 'div5'",
        "After the accelerator: softmax, for Softmax 'softmax6'",
        "After the accelerator: arg_max, for ArgMax 'argmax7'",
    ]


def test_host_imports_only_numpy():
    script = "import sys, runtime.host; assert not {'bitfold', 'onnx', 'scipy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT / "flow" / "bitfold", check=True)
