"""Compiles a generated driver, and compares its conversions with the golden model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from bitfold.builder.code_templates import render_templates
from bitfold.common import process
from bitfold.common.checks import Check, MismatchError, Reference, check_against_reference
from bitfold.common.files import write_files
from bitfold.runtime.driver.interface import Interface
from bitfold.runtime.host import Host

STEP, SUBJECT = "stitch", "the C driver's encoding and decoding"


def require_c_compiler() -> str:
    return process.find_program("cc", "Install a C compiler, or remove 'cpp_driver' from generate_outputs.")


@dataclass(frozen=True)
class GeneratedDriver:
    ip_name: str
    files: Mapping[str, str]
    host: Host
    interface: Interface

    def convert_frames(
        self,
        inputs: Sequence[np.ndarray],
        stream_outputs: Sequence[np.ndarray],
        compiler: Sequence[str],
        emulator: Sequence[str] = (),
    ) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Return the C code's bytes for the model's `inputs`, and its model outputs for the streams' integers.

        `compiler` and `emulator` are the starts of the commands that build and run the program.
        """
        name, interface = self.ip_name, self.interface
        ports = {"inputs": interface.inputs, "outputs": interface.outputs}
        files = render_templates(__package__, {"main.c": "check.c.j2"}, name=name, NAME=name.upper(), **ports)
        beats = [port.pack(values) for port, values in zip(interface.outputs, stream_outputs, strict=True)]
        data = {
            "inputs.bin": _interleave_frames(inputs, np.float32),
            "streams.bin": _interleave_frames(beats, np.uint8),
        }
        encoded_layout = np.dtype([("", np.uint8, (port.frame_beats, port.beat_bytes)) for port in interface.inputs])
        decoded_layout = np.dtype([("", port.dtype, tuple(port.shape)) for port in self.host.outputs], align=True)
        with TemporaryDirectory(prefix="bitfold-") as directory_name:
            directory = Path(directory_name)
            write_files(directory, {**self.files, **files, **data})
            command = [*compiler, "-std=c99", "-o", "check", "main.c", f"{name}_host.c", "-lm"]
            process.run_program("The C compiler", command, directory)
            process.run_program("The C driver's check", [*emulator, "./check"], directory)
            encoded = np.fromfile(directory / "encoded.bin", encoded_layout)
            decoded = np.fromfile(directory / "decoded.bin", decoded_layout)
        return _split_fields(encoded), _split_fields(decoded)

    def check_conversions(
        self, reference: Reference, stream_inputs: Sequence[np.ndarray], stream_outputs: Sequence[np.ndarray]
    ) -> Check:
        """`stream_inputs` and `stream_outputs` are the integers at the RTL's ports for the frames of `reference`."""
        encoded, decoded = self.convert_frames(reference.inputs, stream_outputs, [require_c_compiler(), "-O1"])
        for port, values, actual in zip(self.interface.inputs, stream_inputs, encoded, strict=True):
            if not np.array_equal(actual, port.pack(values)):
                raise MismatchError(STEP, port.name, "the C driver packs other bytes than the simulated RTL received")
        return check_against_reference(STEP, SUBJECT, reference, (), decoded)


def _interleave_frames(batches: Sequence[np.ndarray], dtype: type) -> bytes:
    """Return the bytes of a C array of structures, with a member for each batch."""
    return np.hstack([batch.reshape(len(batch), -1).astype(dtype) for batch in batches]).tobytes()


def _split_fields(records: np.ndarray) -> list[np.ndarray]:
    return [records[name] for name in records.dtype.names or ()]
