from random import Random
from types import SimpleNamespace

import numpy as np
import pytest

from bitfold.runtime.errors import InputError
from bitfold.runtime.host import Port
from bitfold.runtime.robot import Crop, Pairer, millimetres, pixels, recognise

COLOUR, DEPTH = np.arange(72, dtype=np.uint8).reshape(4, 6, 3), np.arange(1, 25, dtype=np.uint16).reshape(4, 6)


def create_message(encoding, data, step, is_big_endian=False, width=1):
    return SimpleNamespace(
        encoding=encoding, data=bytes(data), step=step, is_bigendian=is_big_endian, height=2, width=width
    )


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (create_message("rgb8", [1, 2, 3, 0, 4, 5, 6, 0], 4), [[[1, 2, 3]], [[4, 5, 6]]]),
        (create_message("bgr8", [1, 2, 3, 4, 5, 6], 3), [[[3, 2, 1]], [[6, 5, 4]]]),
        (create_message("bgra8", [1, 2, 3, 9, 4, 5, 6, 9], 4), [[[3, 2, 1]], [[6, 5, 4]]]),
        (create_message("16UC1", [1, 2, 9, 3, 4, 9], 3), [[0x201], [0x403]]),
        (create_message("mono16", [1, 2, 3, 4], 2, is_big_endian=True), [[0x102], [0x304]]),
        (create_message("32FC1", [0x3F, 0xC0, 0, 0, 0x40, 0, 0, 0], 4, is_big_endian=True), [[1.5], [2]]),
    ],
)
def test_images_are_read_with_their_order_and_padding(message, expected):
    assert pixels(message).tolist() == expected


@pytest.mark.parametrize(
    "message",
    [
        create_message("yuv422", [0] * 4, 2),
        create_message("rgb8", [0] * 5, 3),
        create_message("rgb8", [0] * 6, 2),
        create_message("rgb8", [], 0, width=0),
    ],
)
def test_unreadable_images_are_refused(message):
    with pytest.raises(InputError, match=message.encoding):
        pixels(message)


def test_metres_convert_back_to_every_millimetre():
    depths = np.arange(2**16)
    assert np.array_equal(millimetres((depths / 1000).astype(np.float32)), depths)
    assert not millimetres(np.float32([np.nan, np.inf, -np.inf, -1, 66, 3e38])).any()


def test_crop_defaults_to_the_central_square():
    assert np.array_equal(Crop()(COLOUR, DEPTH)[0], COLOUR[:, 1:5])
    colour, depth = Crop(2, 0, 4, 2)(COLOUR, DEPTH[::2, ::2])
    assert np.array_equal(colour, COLOUR[:2, 2:]) and depth.tolist() == [[3, 5]]


@pytest.mark.parametrize(
    ("crop", "images", "reason"),
    [
        (Crop(x=3), (COLOUR, DEPTH), "exceeds the 6x4 image"),
        (Crop(width=-2), (COLOUR, DEPTH), "exceeds the 6x4 image"),
        (Crop(), (COLOUR, DEPTH[:, :4]), "aligned"),
        (Crop(), (DEPTH, COLOUR), "Check the topics"),
    ],
)
def test_invalid_crop_is_refused_with_the_reason(crop, images, reason):
    with pytest.raises(InputError, match=reason):
        crop(*images)


@pytest.mark.parametrize("seed", range(10))
def test_frames_in_both_streams_are_paired_in_any_arrival_order(seed):
    random = Random(seed)
    colours, depths = (set(random.sample(range(26), random.randint(0, 26))) for _ in range(2))
    queues, arrival_order = [sorted(colours), sorted(depths)], [0] * len(colours) + [1] * len(depths)
    random.shuffle(arrival_order)
    pairer, pairs = Pairer(0.016), []
    for stream in arrival_order:
        frame = queues[stream].pop(0)
        pairs.append(pairer.add(stream, frame / 30 + 0.01 * stream, ("cd"[stream], frame)))
    assert list(filter(None, pairs)) == [(("c", frame), ("d", frame)) for frame in sorted(colours & depths)]


def test_pairing_survives_time_jumping_back():
    pairer = Pairer(0)
    for stamp in range(1000, 1100):
        pairer.add(0, stamp, "before the loop")
    pairer.add(0, 1, "colour")
    assert pairer.add(1, 1, "depth") == ("colour", "depth")


def test_threshold_is_the_servers_unless_overridden():
    client = SimpleNamespace(inputs=[Port("x", (3, 1, 1))], classes=list("abc"), run=list, rejection_threshold=0.6)
    image = np.log([2, 1, 1]).reshape(3, 1, 1)
    result = recognise(client, image, image)
    assert (result["class"], result["label"], result["confidence"]) == (None, "unknown", pytest.approx(0.5))
    assert recognise(client, image, image, threshold=0.4)["label"] == "a"
    with pytest.raises(InputError, match="from 0 to 1, not 50"):
        recognise(client, image, image, threshold=50)


def test_single_stream_model_gets_the_selected_stream():
    client = SimpleNamespace(inputs=[Port("x", (3, 1, 1))], classes=[], run=lambda inputs: inputs, close=lambda: None)
    colour, depth = np.array([9, 0, 0]).reshape(3, 1, 1), np.array([0, 0, 7]).reshape(3, 1, 1)
    assert recognise(client, colour, depth) == {"class": 0, "label": "0", "scores": [9, 0, 0]}
    assert recognise(client, colour, depth, "depth")["class"] == 2
    with pytest.raises(InputError, match="Set size to 1"):
        recognise(client, np.zeros((3, 2, 2)), np.zeros((3, 2, 2)))
