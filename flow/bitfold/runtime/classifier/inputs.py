"""Converts image and array files to a classifier's inputs, with the resizing and scaling of its training."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .. import rgbd, rgbd_files
from ..detector import parse_metadata
from ..errors import InputError
from ..host import Port, validate_inputs
from ..input_range import PIXEL_MAX, InputRange, require_matching_range
from ..pictures import convert_to_grey, decode_image, resize_without_antialiasing, resized
from .array_files import ArrayFile, prefer_test_split
from .layouts import arrange_frames, get_channels_first_shape, is_channels_last, is_image_port, list_interpretations
from .scaling import Scaling, infer_image_scaling

RECIPE_KEY = "bitfold.recipe"  # of the model's metadata: the settings of its training run
GTSRB_TASKS = ("signs", "sign_detector")  # their loader resizes without antialiasing
SCALE_CHECK_FRAMES = 64


@dataclass(frozen=True)
class InputOptions:
    """The user's description of the data. `layout` is "first" or "last". None leaves each to be inferred."""

    layout: str | None = None
    scaling: Scaling | None = None


class InputConverter:
    """`ranges` has the range of each port's first quantizer, or None where that is unknown.

    `arrange_arrays` returns views of a file, and `convert_frames` turns any slice of those into the model's inputs, so
    that a large file is never converted whole.
    """

    def __init__(
        self,
        ports: Sequence[Port],
        metadata: Mapping[str, str],
        ranges: Sequence[InputRange | None],
        options: InputOptions,
    ) -> None:
        self._ports, self._ranges, self._options = ports, ranges, options
        self._recipe = parse_metadata(metadata, RECIPE_KEY, dict)
        self.is_rgbd = self._recipe.get("task") == "rgbd"

    def load_image(self, path: Path) -> list[np.ndarray]:
        """Return the model's inputs for an image file. An RGB-D model also reads the depth map beside it."""
        if self.is_rgbd:
            return validate_inputs(self._ports, [image[None] for image in self._load_rgbd_streams(path)])
        port = self._ports[0]
        if len(self._ports) > 1 or not is_image_port(port):
            shapes = " and ".join(str(list(x.shape)) for x in self._ports)
            raise InputError(f"The model takes {shapes}, not one RGB or grey image. Give .npy or .npz arrays.")
        scaling, image = self._select_image_scaling(), decode_image(path)
        if get_channels_first_shape(port)[0] == 1:
            image = convert_to_grey(image)[..., None]
        return self._convert_batches([image.transpose(2, 0, 1)[None]], scaling)

    def select_arrays(self, file: ArrayFile) -> list[str]:
        """Return the name of the array for each port: by key, by the port's name, by position, or by shape."""
        port_names = [port.name for port in self._ports]
        if file.keys and len(file.keys) != len(port_names):
            raise InputError(f"{file.path}: give one key for each input ({', '.join(port_names)}), not {file.keys}.")
        positional_names = [f"arr_{index}" for index in range(len(port_names))]
        for names in (file.keys, port_names, positional_names):
            if names and set(names) <= set(file.arrays):
                return names
        if len(port_names) == 1:
            fitting = [name for name, array in file.arrays.items() if list_interpretations(array, self._ports[0])]
            # If none fits, the largest array gets the message about its shape.
            largest = sorted(file.arrays, key=lambda name: file.arrays[name].size)[-1:]
            if len(names := prefer_test_split(fitting or largest)) == 1:
                return names
        inputs = " and ".join(f"'{port.name}' {list(port.shape)}" for port in self._ports)
        raise InputError(
            f"Cannot tell which arrays of {file.path} are for {inputs}. {file.describe_arrays()} "
            f"Name them, as in {file.path.with_suffix('.npz')}:{','.join(['KEY'] * len(port_names))}"
        )

    def arrange_arrays(self, file: ArrayFile) -> list[np.ndarray]:
        """Return a channels-first view for each port. Refuse data that is on another scale than the model's."""
        pairs = list(zip(self.select_arrays(file), self._ports, strict=True))
        try:
            batches = [arrange_frames(file.arrays[name], port, self._options.layout) for name, port in pairs]
            if len({len(batch) for batch in batches}) > 1:
                raise InputError(f"The inputs need equal numbers of frames, not {[len(x) for x in batches]}.")
            for port, input_range, batch in zip(self._ports, self._ranges, batches, strict=True):
                if scaling := self._options.scaling:
                    batch = scaling.scale_frames(batch[:: -(-len(batch) // SCALE_CHECK_FRAMES)])
                require_matching_range(port, input_range, batch, _describe_scale_remedy)
        except InputError as error:
            raise InputError(f"{file.path}: {error}") from None
        return batches

    def convert_frames(self, batches: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return the model's inputs for frames of `arrange_arrays`. Arrays are scaled only if the options say so."""
        return self._convert_batches(batches, self._options.scaling or Scaling())

    def _convert_batches(self, batches: Sequence[np.ndarray], scaling: Scaling) -> list[np.ndarray]:
        inputs = []
        for port, batch in zip(self._ports, batches, strict=True):
            shape = get_channels_first_shape(port)
            if batch.shape[1:] != shape:
                batch = np.stack([self._resize_image(image, *shape[1:]) for image in batch])
            batch = scaling.scale_frames(batch)
            inputs.append(np.moveaxis(batch, 1, -1) if is_channels_last(port) else batch)
        return validate_inputs(self._ports, inputs)

    def _resize_image(self, image: np.ndarray, height: int, width: int) -> np.ndarray:
        """Resize uint8 [C, H, W] with the filter of the model's training task."""
        if self._recipe.get("task") in GTSRB_TASKS:
            return resize_without_antialiasing(image, height, width)
        if self.is_rgbd:
            return rgbd.encode_colour(image.transpose(1, 2, 0), height)
        if len(image) == 1:
            return resized(image[0], height, width)[None]
        return resized(image.transpose(1, 2, 0), height, width).transpose(2, 0, 1)

    def _select_image_scaling(self) -> Scaling:
        """Check the scaling on the whole range of pixel values, since one dark image shows nothing about its scale."""
        port, input_range = self._ports[0], self._ranges[0]
        scaling = self._options.scaling or (Scaling() if self._recipe else infer_image_scaling(port, input_range))
        ramp = np.arange(PIXEL_MAX + 1)[:, None].repeat(get_channels_first_shape(port)[0], axis=1)
        require_matching_range(port, input_range, scaling.scale_frames(ramp), _describe_scale_remedy)
        return scaling

    def _load_rgbd_streams(self, path: Path) -> list[np.ndarray]:
        streams = rgbd_files.STREAMS.get(str(self._recipe.get("streams")), rgbd_files.STREAMS["rgbd"])
        size, fill_holes = self._ports[0].shape[-1], bool(self._recipe.get("fill_holes", True))
        return [
            rgbd_files.encode_stream(
                stream, path if stream == "colour" else rgbd_files.find_depth(path), size, fill_holes
            )
            for stream in streams
        ]


def _describe_scale_remedy(port: Port, sample: np.ndarray, is_too_large: bool) -> str:
    example = "1/255 if it was trained on 0 to 1" if is_too_large else "255 for data of 0 to 1, or 1 for image files"
    return f"Give the --input-scale that converts the data to the model's range: {example}."
