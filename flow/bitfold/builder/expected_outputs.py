"""Compares the golden model with the outputs that the user expects, as FINN's `verify_expected_output_npy` does."""

import numpy as np

from bitfold.builder.config import Config
from bitfold.common.checks import Check
from bitfold.common.user_files import read_array
from bitfold.frontend import Golden
from bitfold.runtime.errors import BitfoldError
from bitfold.simulation.accelerator import read_inputs


def check_expected_outputs(config: Config, golden: Golden) -> Check:
    """Every later step is checked against the golden model, so the result applies to those steps too."""
    paths = config.verify_expected_output_npy
    if len(paths) > len(golden.outputs):
        raise BitfoldError(f"verify_expected_output_npy has {len(paths)} files, more than the model has outputs.")
    inputs = read_inputs(config.verify_input_npy, golden.inputs, "verify_input_npy")
    for path, actual in zip(paths, golden.run(inputs), strict=False):
        expected = read_array(path)
        if expected.squeeze().shape != actual.squeeze().shape or expected.dtype.kind not in "buif":
            raise BitfoldError(
                f"verify_expected_output_npy {path} is {expected.dtype} {list(expected.shape)}, but the model returns "
                f"{actual.dtype} {list(actual.shape)} for verify_input_npy. Save the model's own output there."
            )
        expected = expected.reshape(actual.shape)
        differs = ~np.isclose(actual, expected, rtol=config.verification_rtol, atol=config.verification_atol)
        if differs.any():
            first = np.unravel_index(differs.argmax(), differs.shape)
            raise BitfoldError(
                f"The model itself does not match {path}: {differs.sum():,} of {differs.size:,} values differ, and in "
                f"frame {first[0]} it returns {actual[first]:g}, not {expected[first]:g}. Check that both files belong "
                "to this model and have its preprocessing, or raise verification_atol."
            )
    note = f"Within verification_atol {config.verification_atol:g} and verification_rtol {config.verification_rtol:g}."
    return Check("export", "the outputs in verify_expected_output_npy", "passed", len(inputs[0]), 0, note)
