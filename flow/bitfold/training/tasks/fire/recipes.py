"""The keys of the fire-module thesis's two tasks. training/README.md explains them."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from bitfold.networks import MAX_BITS
from bitfold.runtime.detector.yolo import STRIDE
from bitfold.training.cifar10 import IMAGE_SIDE
from bitfold.training.recipe import CASE_INSENSITIVE, Bits, ClassifierRecipe, Recipe

_Network = Literal["reduced_sqnet", "reduced_sqnet_0125", "squeezenet", "squeezed_cnn", "vgg16"]


class FireRecipe(ClassifierRecipe):
    network: Annotated[_Network, CASE_INSENSITIVE] = "reduced_sqnet"
    activation_bits: Bits = 4
    norm_images: int = Field(2048, ge=0)
    elu: bool = False
    dropout: float = Field(0, ge=0, lt=1)
    initialisation: Annotated[Literal["open_relus", "xavier"], CASE_INSENSITIVE] = "open_relus"
    augmentation: Annotated[Literal["mirror", "viewpoint", "thesis"], CASE_INSENSITIVE] = "mirror"
    sides: tuple[Annotated[int, Field(ge=IMAGE_SIDE // 2, le=IMAGE_SIDE)], ...] = Field((IMAGE_SIDE,), min_length=1)

    @property
    def name(self) -> str:
        return f"{self.network}{'_elu' * self.elu}_{self.bits}"

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        if self.elu and not self.network.startswith("reduced_sqnet"):
            raise ValueError("only ReducedSqNet has a form with ELUs. Remove 'elu'")
        if self.initialisation == "xavier" and 1 < self.weight_bits <= MAX_BITS:
            raise ValueError("Xavier's small weights would round to zero. Remove 'initialisation'")
        return self


class ObjectsRecipe(Recipe):
    head: Annotated[Literal["yolo", "faster_rcnn"], CASE_INSENSITIVE] = "yolo"
    backbone: Annotated[Literal["squeezenet", "squeezed_cnn"], CASE_INSENSITIVE] = "squeezenet"
    layout: Annotated[Literal["gtsdb", "voc", "kitti"], CASE_INSENSITIVE] = "gtsdb"
    activation_bits: Bits = 4
    batch_size: int = Field(8, ge=2)
    steps: int = Field(500, ge=1, le=1_000_000)
    crop_side: int | None = Field(None, ge=2 * STRIDE, le=1024, multiple_of=STRIDE)
    mosaic_tiles: int | None = Field(None, ge=1, le=8)  # crops along each side of a training image
    anchors: int = Field(3, ge=1, le=16)
    heads_learning_rate: float = Field(0.002, gt=0, le=1)
    limit: int | None = Field(None, ge=1, exclude=True)

    @property
    def name(self) -> str:
        return f"{self.head}_{self.backbone}_{self.layout}_{self.bits}"
