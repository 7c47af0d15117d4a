"""The task `images`: a classifier of the user's own classes, from a directory of images for each."""

import re
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import Field, field_validator, model_validator

from bitfold.networks import SIGN_WINDOW
from bitfold.networks.sign_structures import STRUCTURES
from bitfold.runtime.errors import BitfoldError
from bitfold.training.class_directories import load_class_directories, load_test_images
from bitfold.training.evaluate import evaluate_classifier
from bitfold.training.images import Splits
from bitfold.training.model import Model
from bitfold.training.source_models import BIT_WIDTH_KEYS, SourceModel, find_source_model
from bitfold.training.tasks.fire.recipes import FireRecipe
from bitfold.training.tasks.signs.recipes import WindowRecipe

if TYPE_CHECKING:
    from torch import nn

    from bitfold.training.run_directory import Run

FIRE_NETWORKS = ("reduced_sqnet", "reduced_sqnet_0125", "squeezenet", "squeezed_cnn")
DEFAULT_SIZE = (SIGN_WINDOW, SIGN_WINDOW)
MIN_SQUEEZENET_SIDE = 16  # for its three overlapping pools
Side = Annotated[int, Field(ge=4, le=1024)]


class Recipe(WindowRecipe):
    networks: ClassVar = (*STRUCTURES, *FIRE_NETWORKS)

    size: tuple[Side, Side] = DEFAULT_SIZE  # height and width

    @model_validator(mode="before")
    @classmethod
    def _inherit_from_source_model(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """A model file's weights fit only its own network and bit widths, so those become the defaults."""
        source = fields.get("start_from")
        if not (isinstance(source, str | Path) and (path := find_source_model(Path(source)))):
            return fields
        settings = SourceModel.read(path).settings
        inherited = {key: settings[key] for key in (*BIT_WIDTH_KEYS, "size") if key in settings}
        if (network := settings.get("network", settings.get("backbone"))) in cls.networks:
            inherited["network"] = network
        return inherited | fields

    @field_validator("size", mode="before")
    @classmethod
    def _parse_size(cls, size: Any) -> Any:
        sides = re.split(r"\s*[x,]\s*", str(size).lower()) if isinstance(size, int | str) else size
        if not isinstance(sides, list | tuple) or len(sides) not in (1, 2):
            raise ValueError("Give one side, or HEIGHTxWIDTH, such as 48x64")
        return sides[0], sides[-1]

    @model_validator(mode="after")
    def _validate_network_keys(self) -> Self:
        sign_keys = (self.normalisation, self.initialisation, self.keep_conv2, self.keep_affine)
        if self.network in FIRE_NETWORKS and sign_keys != ("batch", "pytorch", 1, 1):
            raise ValueError(f"{self.network} has no 'normalisation', 'initialisation' or 'keep_' keys. Remove them")
        if min(self.size) < SIGN_WINDOW and self.normalisation != "batch":
            raise ValueError(f"a side below {SIGN_WINDOW} needs 'normalisation' to be batch")
        if min(self.size) < MIN_SQUEEZENET_SIDE and self.network == "squeezenet":
            raise ValueError(f"squeezenet needs sides of {MIN_SQUEEZENET_SIDE} or more. Raise --size")
        return self


def train(recipe: Recipe, run: Run) -> None:
    from bitfold.training.augment import AUGMENTATIONS  # these import PyTorch
    from bitfold.training.classification import train_classifier

    data = run.load_data(partial(load_class_directories, recipe.get_directory(), recipe.size), recipe)
    run.console.print(
        "Network: {}, {}, for images {} high and {} wide".format(recipe.network, recipe.bits, *recipe.size)
    )
    train_classifier(partial(build_network, data), data, AUGMENTATIONS[recipe.augmentation], recipe, run)


def build_network(data: Splits, recipe: Recipe) -> nn.Module:
    """The size is that of `data`, since `recipe` may be a teacher's."""
    from bitfold.training.image_networks import adapt_reduced_sqnet, adapt_sign_network
    from bitfold.training.tasks.fire import classifier_training as fire_training
    from bitfold.training.tasks.signs.classifier_training import build_window_network

    size = data.training.images.shape[2:]
    if recipe.network not in FIRE_NETWORKS:
        return adapt_sign_network(build_window_network(data, recipe), size)
    fire_recipe = FireRecipe(**recipe.model_dump(include={"task", "network", *BIT_WIDTH_KEYS}))
    network = fire_training.build_network(fire_recipe, len(data.classes))
    needs_average = recipe.network.startswith("reduced_sqnet") and size != DEFAULT_SIZE
    return adapt_reduced_sqnet(network) if needs_average else network


def evaluate(recipe: Recipe, model: Model, output_directory: Path) -> None:
    """Evaluate any classifier of one RGB image."""
    root = recipe.get_directory()
    with model.open(None) as engine:
        shape = engine.inputs[0].shape
        if len(shape) != 3:
            raise BitfoldError(
                f"The model takes {list(shape)}, which is not an image. Give a classifier of RGB images."
            )
        test, classes = load_test_images(root, model, shape[1:])
        evaluate_classifier(model, engine, test.take_evenly(recipe.limit), classes, output_directory)
