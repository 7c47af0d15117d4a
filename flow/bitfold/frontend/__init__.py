"""From a QONNX file to the dataflow graph, with the golden model that every step is checked against."""

from bitfold.frontend.golden import Golden
from bitfold.frontend.source import Source, load_source
from bitfold.frontend.source_verification import check_source, check_torch
from bitfold.frontend.stimuli import generate_stimuli
from bitfold.frontend.streamlined import Streamlined, check_streamlined, load_streamlined, lower, streamline

__all__ = [
    "Golden",
    "Source",
    "Streamlined",
    "check_source",
    "check_streamlined",
    "check_torch",
    "generate_stimuli",
    "load_source",
    "load_streamlined",
    "lower",
    "streamline",
]
