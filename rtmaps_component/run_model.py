"""An RTMaps component that runs a classifier or a detector on ONNX Runtime. It has not been run in RTMaps itself.

Give this file to a Python bridge component, whose Python must find `bitfold.runtime`. See README.md.
"""

import numpy as np
import rtmaps.types
from rtmaps.base_component import BaseComponent

from bitfold.runtime.boxes import Boxes
from bitfold.runtime.detector import DETECTOR_KEY, make_detector
from bitfold.runtime.errors import InputError
from bitfold.runtime.onnx_engine import OnnxEngine
from bitfold.runtime.pictures import resized

MAX_OBJECTS = 100
VALUES_PER_OBJECT = 6  # left, top, right, bottom, score and label
RGB_CHANNELS = {"RGB": [0, 1, 2], "RGBA": [0, 1, 2], "BGR": [2, 1, 0], "BGRA": [2, 1, 0], "GRAY": [0, 0, 0]}


class rtmaps_python(BaseComponent):
    """RTMaps looks for this name, and for those of the four methods."""

    def Dynamic(self) -> None:
        self.add_input("image", rtmaps.types.IPL_IMAGE)
        self.add_output("count", rtmaps.types.INTEGER64)
        self.add_output("objects", rtmaps.types.FLOAT64, MAX_OBJECTS * VALUES_PER_OBJECT)
        self.add_property("model", "", subtype=rtmaps.types.FILE)
        self.add_property("threads", 1)

    def Birth(self) -> None:
        engine = self._engine = OnnxEngine(self.properties["model"].data, threads=self.properties["threads"].data)
        if DETECTOR_KEY in engine.metadata:
            self._detect_objects = make_detector(lambda _: engine, engine.metadata)
        elif [(len(port.shape), port.shape[0]) for port in engine.inputs] == [(3, 3)]:
            self._detect_objects = self._classify_image
        else:
            raise InputError("The model does not take one RGB image. Set the property 'model' to one that does.")

    def Core(self) -> None:
        sample = self.inputs["image"].ioelt
        boxes = self._detect_objects(_convert_to_rgb(sample.data)).best_first()[:MAX_OBJECTS]
        if len(boxes):
            self.outputs["objects"].write(np.column_stack([boxes.edges, boxes.scores, boxes.labels]).ravel(), sample.ts)
        self.outputs["count"].write(len(boxes), sample.ts)

    def Death(self) -> None:
        self._detect_objects = self._engine = None

    def _classify_image(self, image: np.ndarray) -> Boxes:
        """One box, around the whole image."""
        frame = resized(image, *self._engine.inputs[0].shape[1:]).transpose(2, 0, 1)
        scores = self._engine.run([frame[None]])[0].ravel()
        probability = 1 / np.exp(scores - scores.max()).sum()
        return Boxes.of([[0, 0, image.shape[1], image.shape[0], probability, scores.argmax()]])


def _convert_to_rgb(image: "rtmaps.types.IplImage") -> np.ndarray:
    pixels, order = np.atleast_3d(image.image_data), image.channel_seq
    if order not in RGB_CHANNELS or pixels.dtype != np.uint8:
        raise InputError(f"The image is {order} in {pixels.dtype}. Convert it to 8-bit {', '.join(RGB_CHANNELS)}.")
    return pixels[..., RGB_CHANNELS[order]]
