"""The recipe keys of the sign networks. docs/training.md and training/README.md explain them."""

from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from bitfold.common.user_files import suggest_name
from bitfold.networks import FLOAT_BITS
from bitfold.networks.sign_structures import STRUCTURES
from bitfold.training.recipe import CASE_INSENSITIVE, ClassifierRecipe, Recipe
from bitfold.training.sign_data import LABEL_SETS


class WindowRecipe(ClassifierRecipe):
    """A classifier of 32x32 images, on any data."""

    networks: ClassVar[tuple[str, ...]] = tuple(STRUCTURES)

    network: Annotated[str, CASE_INSENSITIVE] = "60k"
    normalisation: Annotated[Literal["batch", "rescale", "shift"], CASE_INSENSITIVE] = "batch"
    initialisation: Annotated[Literal["pytorch", "thesis"], CASE_INSENSITIVE] = "pytorch"
    augmentation: Annotated[Literal["viewpoint", "mirrored", "thesis", "none"], CASE_INSENSITIVE] = "viewpoint"
    keep_conv2: float = Field(1, gt=0, le=1)
    keep_affine: float = Field(1, gt=0, le=1)

    @field_validator("network")
    @classmethod
    def _validate_structure(cls, name: str) -> str:
        if name not in cls.networks:
            raise ValueError(suggest_name(name, cls.networks))
        return name

    @model_validator(mode="after")
    def _validate_weight_bits(self) -> Self:
        uses_thesis_forms = self.normalisation != "batch" or self.initialisation == "thesis"
        if uses_thesis_forms and self.weight_bits not in (1, FLOAT_BITS):
            raise ValueError(
                f"weights of {self.weight_bits} bits need 'normalisation' to be batch and 'initialisation' to be "
                "pytorch. The thesis's forms are for binary and float weights"
            )
        return self


class SignsRecipe(WindowRecipe):
    gtsrb: Path | None = None
    gtsdb: Path | None = None
    belgiumts: Path | None = None
    classes: int = 10

    @property
    def name(self) -> str:
        return f"signs{'' if self.classes == 10 else self.classes}_{self.bits}"

    @field_validator("classes")
    @classmethod
    def _validate_label_set(cls, classes: int) -> int:
        if classes not in LABEL_SETS:
            raise ValueError("Give 10, 2 or 43")
        return classes


class SignDetectorRecipe(Recipe):
    gtsrb: Path | None = None
    gtsdb: Path | None = None
    limit: int | None = Field(None, ge=1, exclude=True)  # of test scenes
    windows: int = Field(300_000, ge=2)  # in each epoch
    mined_scenes: int = Field(64, ge=0)  # in each epoch
    drawn_signs: int = Field(0, ge=0, le=100_000)  # templates of signs in other styles, and of distractors
    clutter: bool = False  # whether to mine mosaics of the images in `data`, too

    @property
    def name(self) -> str:
        return self.task
