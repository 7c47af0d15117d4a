"""Host-side detection: opens a model as a detector, and evaluates it. The detectors are in `runtime`."""

from bitfold.detection.opening import DEFAULT_DETECTOR, open_detector

__all__ = ["DEFAULT_DETECTOR", "open_detector"]
