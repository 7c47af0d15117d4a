"""A trained model as the tasks see it: its metadata, and an engine that runs it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bitfold.runtime.classifier.inputs import RECIPE_KEY
from bitfold.runtime.detector import CLASSES_KEY, Detector, make_detector, parse_metadata
from bitfold.runtime.engine import Engine
from bitfold.runtime.errors import BitfoldError, InputError


@dataclass(frozen=True)
class Model:
    path: Path
    engine_name: str
    metadata: dict[str, str]
    # Takes an input shape for the golden model, or None. Hardware keeps the shape that it was built for.
    open: Callable[[Sequence[int] | None], AbstractContextManager[Engine]]
    # Takes a batch of pixels for each input, and raises `BitfoldError` if the model expects another scale.
    require_pixel_scale: Callable[[Sequence[np.ndarray]], None]
    # The same model on further engines, which `evaluate` compares with this one.
    comparisons: Sequence[Model] = ()

    @property
    def description(self) -> str:
        return f"{self.path} on {self.engine_name}"

    @property
    def recipe_settings(self) -> dict[str, Any]:
        """The settings of the model's training run, which may be none."""
        return self.parse_metadata(RECIPE_KEY, dict)

    @property
    def classes(self) -> list[str]:
        """The class names in the metadata, which may be none."""
        return [str(name) for name in self.parse_metadata(CLASSES_KEY, list)]

    def parse_metadata(self, key: str, kind: type) -> Any:
        """Return the JSON value of `key`, or an empty `kind` if the key is absent."""
        with self._prefix_errors():
            return parse_metadata(self.metadata, key, kind)

    @contextmanager
    def open_detector(self, **settings: Any) -> Iterator[Detector]:
        """Open the detector that the metadata describes. `settings` override those in the metadata."""
        with ExitStack() as engines:
            with self._prefix_errors():
                detector = make_detector(
                    lambda shape: engines.enter_context(self.open(shape)), self.metadata, **settings
                )
            yield detector

    @contextmanager
    def _prefix_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise BitfoldError(f"{self.description}: {error}") from None
