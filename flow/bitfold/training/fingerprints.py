"""Fingerprints, which identify a sample after it has been renamed, moved or saved in another format.

Two samples are copies if their decoded pixels are identical, or if they have the same name and nearly the same
perceptual hash, as an image and its JPEG encoding do. The name restricts the approximate comparison to a few
candidates, so that images that merely look alike are not taken for copies.
"""

import zlib
from base64 import b64decode, b64encode
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

from bitfold.runtime.errors import BitfoldError

FINGERPRINTS_KEY = "bitfold.training_samples"  # in a model's metadata: its training and validation samples

_DIGEST_BYTES = 6
# A perceptual hash of 0 means that the sample has none, and matches only by digest.
FINGERPRINT = np.dtype([("digest", f"S{_DIGEST_BYTES}"), ("name_hash", "<u2"), ("perceptual_hash", "<u8")])
type Fingerprints = NDArray[np.void]
NO_FINGERPRINTS: Fingerprints = np.empty(0, FINGERPRINT)
MAX_FINGERPRINTS = 20_000_000

MAX_HAMMING_DISTANCE = 10  # between the perceptual hashes of copies; unrelated images differ in about 32 bits
_MIN_SET_BITS = 16  # an image with fewer has too little texture to be identified
_THUMBNAIL_SIDE = 32
# DCT frequencies 1 to 8. Frequency 0 is omitted, so brightness, gradients and stripes do not determine the hash.
_DCT_BASIS = np.cos(np.pi * np.outer(np.arange(1, 9), np.arange(_THUMBNAIL_SIDE) + 0.5) / _THUMBNAIL_SIDE)


def compute_fingerprint(image: np.ndarray, name: str | None = None, depth: np.ndarray | None = None) -> np.void:
    """Return the fingerprint of RGB values [H, W, 3], with the `depth` map of an RGB-D frame."""
    digest = blake2b(np.ascontiguousarray(image).data, digest_size=_DIGEST_BYTES)
    if depth is not None:
        digest.update(np.ascontiguousarray(depth, "<f4").data)
    hashes = (0, 0) if name is None else (zlib.crc32(name.encode(errors="replace")) & 0xFFFF, _hash_texture(image))
    return np.array([(digest.digest(), *hashes)], FINGERPRINT)[0]


def find_originals(samples: Fingerprints, reference: Fingerprints) -> NDArray[np.int64]:
    """Return, for each sample, the index of a copy of it in `reference`, or -1. Of several, an early one is chosen."""
    digests = reference["digest"].tolist()
    first_index = dict(zip(reversed(digests), reversed(range(len(digests))), strict=True))
    originals = np.array([first_index.get(digest, -1) for digest in samples["digest"].tolist()], np.int64)

    hashed = np.flatnonzero(reference["perceptual_hash"])
    hashed = hashed[np.argsort(reference["name_hash"][hashed], kind="stable")]
    name_hashes, hashes = reference["name_hash"][hashed], reference["perceptual_hash"][hashed]
    starts, ends = (np.searchsorted(name_hashes, samples["name_hash"], side) for side in ("left", "right"))
    for index in np.flatnonzero((ends > starts) & (samples["perceptual_hash"] != 0)):
        distances = np.bitwise_count(hashes[starts[index] : ends[index]] ^ samples["perceptual_hash"][index])
        if (is_near := distances <= MAX_HAMMING_DISTANCE).any():
            match = hashed[starts[index] + is_near.argmax()]
            originals[index] = match if originals[index] < 0 else min(match, originals[index])
    return originals


def find_copies(samples: Fingerprints, reference: Fingerprints) -> NDArray[np.bool_]:
    """Return a mask of the samples that have a copy in `reference`."""
    return find_originals(samples, reference) >= 0


def encode_fingerprints(fingerprints: Fingerprints) -> str:
    return b64encode(zlib.compress(np.unique(fingerprints).tobytes())).decode()


def decode_fingerprints(text: str, origin: object) -> Fingerprints:
    """Invert `encode_fingerprints`. `origin` names the model or checkpoint in the error message."""
    decompressor = zlib.decompressobj()
    try:
        data = decompressor.decompress(b64decode(text), MAX_FINGERPRINTS * FINGERPRINT.itemsize)
        if decompressor.eof:
            return np.frombuffer(data, FINGERPRINT)
    except ValueError, zlib.error:
        pass
    raise BitfoldError(
        f"{origin}: the record of training samples is damaged or has more than {MAX_FINGERPRINTS:,} entries. "
        "Run `bitfold train` again to export the model."
    )


def _hash_texture(image: np.ndarray) -> int:
    """Return the signs of 8x8 low-frequency DCT coefficients of the luma, or 0 for a tiny or flat image."""
    from PIL import Image

    if min(image.shape[:2]) < _THUMBNAIL_SIDE // 2:
        return 0
    thumbnail = Image.fromarray(image).convert("L").resize((_THUMBNAIL_SIDE,) * 2, Image.Resampling.BOX)
    bits = _DCT_BASIS @ np.asarray(thumbnail) @ _DCT_BASIS.T > 1e-6  # above the rounding error of a zero coefficient
    return int.from_bytes(np.packbits(bits).tobytes()) if bits.sum() >= _MIN_SET_BITS else 0
