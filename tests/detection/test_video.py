from fractions import Fraction

import av
import numpy as np
import pytest

from bitfold.runtime.detector.video import read_video
from bitfold.runtime.errors import DriverError, InputError

FRAME_COUNT = 30
FRAMES = np.random.default_rng(0).integers(256, size=(FRAME_COUNT, 48, 64, 3), dtype=np.uint8)
# The file name, the video and audio codecs, and the muxer's options.
FORMATS = [
    ("index_first.mp4", "mpeg4", "aac", {"movflags": "faststart"}),
    ("index_last.mp4", "h264", "aac", {}),
    ("fragmented.mp4", "mpeg4", "aac", {"movflags": "empty_moov", "frag_duration": "200000"}),
    ("a.avi", "mpeg4", "mp2", {}),
    ("a.mkv", "h264", "aac", {}),
    ("live.mkv", "mpeg4", "aac", {"live": "1"}),
    ("a.wmv", "wmv2", "mp2", {}),
    ("a.mts", "h264", "mp2", {}),
]


def write_video(path, codec="mpeg4", options=None, audio_codec=None, variable_rate=False):
    with av.open(path, "w", options=options) as container:
        video = container.add_stream(codec, rate=25, width=64, height=48)
        audio = audio_codec and container.add_stream(audio_codec, rate=48000, layout="mono")
        for index, pixels in enumerate(FRAMES):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts, frame.time_base = index + variable_rate * (index**2 // 9), Fraction(1, 25)
            container.mux(video.encode(frame))
        container.mux(video.encode())
        if audio:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 3 * 48000), np.int16), "s16", "mono")
            silence.sample_rate, silence.pts = 48000, 0
            container.mux([*audio.encode(silence), *audio.encode()])
    return path


@pytest.mark.parametrize("variant", ["plain", "variable rate", "longer audio"])
@pytest.mark.parametrize(("name", "codec", "audio_codec", "options"), FORMATS)
def test_truncated_video_is_reported_and_whole_video_is_not(tmp_path, name, codec, audio_codec, options, variant):
    path = write_video(tmp_path / name, codec, options, variant == "longer audio" and audio_codec, "rate" in variant)
    assert len(list(read_video(path))) == FRAME_COUNT

    content = path.read_bytes()
    path.write_bytes(content[: len(content) * 2 // 3 | 1])
    with pytest.raises(InputError, match=f"{name}.* truncated"):
        list(read_video(path))


@pytest.mark.parametrize(("name", "codec", "audio_codec", "options"), [FORMATS[0], *FORMATS[3:5]])
def test_cut_between_packets_is_reported_and_trailing_data_is_not(tmp_path, name, codec, audio_codec, options):
    path = write_video(tmp_path / name, codec, options)
    with av.open(path) as container:
        packet_offset = [packet.pos for packet in container.demux()][20]
    content = path.read_bytes()
    path.write_bytes(content + b"A camera's own trailer")
    assert len(list(read_video(path))) == FRAME_COUNT

    path.write_bytes(content[:packet_offset])
    with pytest.raises(InputError, match="truncated"):
        list(read_video(path))


def test_detect_keeps_the_frames_of_a_truncated_video_and_fails(detect, tmp_path):
    content = write_video(tmp_path / "whole.avi").read_bytes()
    (tmp_path / "cut.avi").write_bytes(content[: len(content) * 2 // 3])
    error, results = detect(tmp_path / "cut.avi", tmp_path / "whole.avi", "--min-size", 30)
    assert "cut.avi is truncated" in error and len(results["problems"]) == 1
    assert FRAME_COUNT < len(results["pictures"]) < 2 * FRAME_COUNT
    assert len(list(read_video(tmp_path / "output/whole.boxes.mp4"))) == FRAME_COUNT


def test_encoder_failure_names_the_drawing_and_keeps_every_frames_boxes(detect, tmp_path):
    with av.open(tmp_path / "wide.mov", "w") as container:
        stream = container.add_stream("png", rate=10, width=20000, height=2, pix_fmt="rgb24")
        for _ in range(3):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.zeros((2, 20000, 3), np.uint8), "rgb24")))
    error, results = detect(tmp_path / "wide.mov")
    assert f"Cannot write {tmp_path}/output/wide.boxes.mp4" in error and len(results["pictures"]) == 3
    assert not list((tmp_path / "output").rglob("*.mp4"))


def test_engine_failure_inside_a_video_publishes_no_drawing(detect, tmp_path, monkeypatch):
    def read_until_failure(path):
        yield from list(read_video(path))[:5]
        raise DriverError("The board is gone.")

    monkeypatch.setattr("bitfold.runtime.detector.run.read_video", read_until_failure)
    error, results = detect(write_video(tmp_path / "a.avi"), "--min-size", 30)
    assert "The board is gone" in error and results is None
    assert [path.name for path in (tmp_path / "output").rglob("[!.]*")] == ["detections.partial.json"]


def test_display_rotation_is_applied(tmp_path):
    with av.open(tmp_path / "phone.mov", "w") as container:
        stream = container.add_stream("png", rate=10, width=48, height=64, pix_fmt="rgb24")
        stream.set_display_rotation(-90)  # clockwise, as a phone in portrait orientation writes it
        container.mux(stream.encode(av.VideoFrame.from_ndarray(np.rot90(FRAMES[0]).copy(), format="rgb24")))
        container.mux(stream.encode())
    ((_, frame),) = read_video(tmp_path / "phone.mov")
    np.testing.assert_array_equal(frame, FRAMES[0])
