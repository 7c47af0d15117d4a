"""Detects a truncated video file, which FFmpeg decodes up to the cut and then ends without an error.

Frame counts and durations cannot show it: they are estimates in a file with a variable frame rate or a longer audio
track. But these containers are sequences of chunks that declare their sizes, so a cut leaves a chunk that extends
past the end of the file.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Callable
from pathlib import Path

_HEADER_BYTES = 24  # the longest chunk header, which is ASF's
_TRANSPORT_PACKET_BYTES = (188, 192, 204)  # plain, with a timestamp (AVCHD), and with error correction
_ASF_DATA_GUID = bytes.fromhex("3626b2758e66cf11a6d900aa0062ce6c")
_MATROSKA_SEGMENT, _MATROSKA_CLUSTER = 0x18538067, 0x1F43B675
_MATROSKA_MEDIA_IDS = {_MATROSKA_SEGMENT, _MATROSKA_CLUSTER, 0xA0, 0xA3}  # with BlockGroup and SimpleBlock

# From a chunk's first bytes: the distance to the next chunk (0 if there is none), and whether the chunk holds media.
# Only media chunks count as cut, because cameras and taggers append data that is no chunk at all.
_ChunkParser = Callable[[bytes], "tuple[int, bool]"]


def is_truncated(path: Path, format_name: str) -> bool:
    """`format_name` is FFmpeg's name of the demuxer. A format that declares no sizes is never reported."""
    with path.open("rb") as file:
        file_size, offset = file.seek(0, os.SEEK_END), 0
        if format_name == "mpegts":
            return all(file_size % packet_bytes for packet_bytes in _TRANSPORT_PACKET_BYTES)
        parse_chunk = _CHUNK_PARSERS.get(format_name.split(",")[0])
        while parse_chunk and offset < file_size:
            file.seek(offset)
            size, holds_media = parse_chunk(file.read(_HEADER_BYTES).ljust(_HEADER_BYTES, b"\0"))
            if not size:
                break
            offset += size
            if holds_media and offset > file_size:
                return True
    return False


def _parse_mp4_box(header: bytes) -> tuple[int, bool]:
    size, box_type, large_size = struct.unpack_from(">I4sQ", header)
    return large_size if size == 1 else size, box_type in (b"mdat", b"moof", b"moov")


def _parse_riff_chunk(header: bytes) -> tuple[int, bool]:
    chunk_id, size = struct.unpack_from("<4sI", header)
    is_sized = chunk_id == b"RIFF" and size != 0xFFFFFFFF  # a muxer that cannot seek leaves this placeholder
    return (8 + size) * is_sized, True


def _parse_asf_object(header: bytes) -> tuple[int, bool]:
    guid, size = struct.unpack_from("<16sQ", header)
    return size, guid == _ASF_DATA_GUID


def _parse_ebml_element(header: bytes) -> tuple[int, bool]:
    # The ID and the size are variable-length integers, whose length is one more than their leading zero bits.
    id_bytes = 9 - header[0].bit_length()
    size_bytes = 9 - header[id_bytes].bit_length()
    if id_bytes > 4 or size_bytes > 8:
        return 0, False
    header_bytes, unknown_size = id_bytes + size_bytes, 2 ** (7 * size_bytes) - 1
    size = int.from_bytes(header[id_bytes:header_bytes], "big") & unknown_size
    holds_media = int.from_bytes(header[:id_bytes], "big") in _MATROSKA_MEDIA_IDS
    # A live recording leaves the size of its Segment or Clusters unknown: continue with their children.
    return header_bytes + (0 if size == unknown_size else size), holds_media


_CHUNK_PARSERS: dict[str, _ChunkParser] = {
    "mov": _parse_mp4_box,
    "avi": _parse_riff_chunk,
    "asf": _parse_asf_object,
    "matroska": _parse_ebml_element,
}
