"""Recovers the scales of weights whose quantizer was folded into a float constant."""

import numpy as np

MAX_WEIGHT = 255  # 8 bits, with any zero point
TOLERANCE = 2.0**-22  # the roundings of a weight and of its recovered scale


def infer_weight_scales(weights: np.ndarray) -> np.ndarray:
    """Return a scale for the tensor or for each filter, of which `weights` are small multiples, or 1 if none exists."""
    if np.array_equal(weights, np.rint(weights)) and np.abs(weights).max() <= MAX_WEIGHT:
        return np.ones(1, np.float32)
    shared, own = _find_scale(weights), [_find_scale(row) for row in weights]
    if not all(own):
        return np.ones(1, np.float32)
    scales = np.array(own, np.float32)
    # One scale lets later sums stay integers, so it is preferred unless it needs wider weights.
    own_bits = round(float((np.abs(weights).reshape(len(weights), -1).max(1) / scales).max())).bit_length()
    if shared and round(float(np.abs(weights).max()) / shared).bit_length() <= own_bits:
        return np.array([shared], np.float32)
    return scales


def _find_scale(weights: np.ndarray) -> float | None:
    """Return the largest scale that makes every weight an integer of at most `MAX_WEIGHT`."""
    magnitudes = np.unique(np.abs(weights[weights != 0])).astype(float)
    if not 0 < len(magnitudes) <= MAX_WEIGHT or not np.isfinite(magnitudes).all():
        return None if len(magnitudes) else 1.0
    scales = (magnitudes[-1] / np.arange(1, MAX_WEIGHT + 1)).astype(np.float32)[:, None]
    fits = (np.abs(np.rint(magnitudes / scales) * scales - magnitudes) <= TOLERANCE * magnitudes).all(1)
    return float(scales[fits.argmax(), 0]) if fits.any() else None
