"""The settings of a run. A task adds its own keys in a subclass."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from bitfold.common.user_files import suggest_name
from bitfold.networks import FLOAT_BITS, MAX_BITS
from bitfold.runtime.errors import BitfoldError

if TYPE_CHECKING:
    from bitfold.networks.precision import Precision


SOURCE_RUN_KEYS = ("teacher", "start_from")  # the keys that name another run


def normalize_name(name: str) -> str:
    return name.strip().lower().replace("-", "_").replace(" ", "_")


def _validate_bit_width(bits: int) -> int:
    if bits not in (*range(1, MAX_BITS + 1), FLOAT_BITS):
        raise ValueError(f"Give 1 to {MAX_BITS} bits, or {FLOAT_BITS} for float")
    return bits


Bits = Annotated[int, AfterValidator(_validate_bit_width)]
Layers = Annotated[tuple[str, ...], BeforeValidator(lambda text: text.split(",") if isinstance(text, str) else text)]
UnitInterval = Annotated[float, Field(ge=0, le=1)]
# For a Literal of lower-case words, as in Annotated[Literal["one_cycle"], CASE_INSENSITIVE].
CASE_INSENSITIVE = BeforeValidator(lambda word: normalize_name(str(word)))


class Recipe(BaseModel):
    """A key of type Path may change when a run is resumed, if it leads to the same content. The others may not."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, str_strip_whitespace=True)

    task: str
    data: Path | None = None
    weight_bits: Bits = 1
    activation_bits: Bits = 1
    epochs: int = Field(48, ge=1, le=100_000)
    batch_size: int = Field(128, ge=2)
    learning_rate: float = Field(0.005, gt=0, le=1)
    seed: int = Field(0, ge=0, lt=2**32)
    optimizer: Annotated[Literal["adam", "rmsprop", "sgd", "muon"], CASE_INSENSITIVE] = "adam"
    schedule: Annotated[Literal["one_cycle", "constant", "step_size_control"], CASE_INSENSITIVE] = "one_cycle"
    weight_decay: UnitInterval = 0
    soft_start: UnitInterval = 0
    patience: int | None = Field(None, ge=1)
    start_from: Path | None = None
    fresh_layers: Layers = ()
    frozen_layers: Layers = ()

    @property
    def name(self) -> str:
        """The name of the exported file, and of the default run directory."""
        return f"{self.task}_{self.bits}"

    @property
    def bits(self) -> str:
        is_float = self.weight_bits == self.activation_bits == FLOAT_BITS
        return "float" if is_float else f"w{self.weight_bits}a{self.activation_bits}"

    @property
    def precision(self) -> Precision:
        from bitfold.networks.precision import Precision  # imports PyTorch

        return Precision(self.weight_bits, self.activation_bits)

    @property
    def settings(self) -> dict[str, Any]:
        """All keys but the paths, as JSON values."""
        return self.model_dump(mode="json", exclude=set(self.list_path_keys()))

    @property
    def source_runs(self) -> dict[str, Path]:
        return {key: path for key in SOURCE_RUN_KEYS if (path := getattr(self, key, None))}

    @classmethod
    def list_path_keys(cls) -> list[str]:
        return [key for key, field in cls.model_fields.items() if field.annotation in (Path, Path | None)]

    def get_directory(self, key: str = "data") -> Path:
        """Return the value of a path key that the task requires."""
        path = getattr(self, key)
        if path is None:
            raise BitfoldError(f"The task '{self.task}' needs {format_option_name(key)}, the directory of its data.")
        if not path.is_dir():
            raise BitfoldError(f"{format_option_name(key)} is {path}, which is not a directory. Check the path.")
        return path

    @field_validator("*", mode="before")
    @classmethod
    def _reject_boolean_as_number(cls, value: Any, info: Any) -> Any:
        if isinstance(value, bool) and cls.model_fields[info.field_name].annotation is not bool:
            raise ValueError("It cannot be true or false")
        return value

    @model_validator(mode="after")
    def _validate_step_control(self) -> Self:
        if self.optimizer == "muon" and (self.schedule == "step_size_control" or self.weight_decay):
            raise ValueError("muon sets the size of its steps and weights itself. Remove 'schedule' or 'weight_decay'")
        return self

    @classmethod
    def from_fields(cls, fields: dict[str, Any], options: dict[str, Any], origin: object) -> Self:
        """Validate `fields`, from the file `origin`, overridden by `options`, from the command line."""
        try:
            return cls.model_validate({key: value for key, value in (fields | options).items() if value is not None})
        except ValidationError as errors:
            error = min(errors.errors(), key=lambda error: error["type"] != "extra_forbidden")
        reason = str(error["ctx"]["error"] if error["type"] == "value_error" else error["msg"]).rstrip(".")
        if not error["loc"]:
            raise BitfoldError(f"{origin}: {reason}.")
        key = str(error["loc"][0])
        location = format_option_name(key) if key in options else f"{origin}: the key '{key}'"
        if error["type"] == "extra_forbidden":
            task = (fields | options)["task"]
            raise BitfoldError(f"{location} is unknown to the task '{task}'. {suggest_name(key, cls.model_fields)}")
        if error["type"] == "missing":
            raise BitfoldError(f"{location} is missing. Add it, or give --set {key}=VALUE.")
        raise BitfoldError(f"{location} is {error['input']!r}. {reason}.")


class ClassifierRecipe(Recipe):
    label_smoothing: UnitInterval = 0.05
    norm_images: int = Field(0, ge=0)
    teacher: Path | None = None
    teacher_epochs: int = Field(0, ge=0)
    distillation: UnitInterval = 0.9
    temperature: float = Field(2, gt=0)
    # Of the validation images. It is excluded from the settings, so a finished run can be exported at another rate.
    rejection_rate: float = Field(0, ge=0, le=0.5, exclude=True)
    limit: int | None = Field(None, ge=1, exclude=True)  # of test images; excluded, as it does not affect the weights


def format_option_name(key: str) -> str:
    """Return the command-line option that sets `key`."""
    paths = ("data", "gtsrb", "gtsdb", "belgiumts", "teacher", "start_from")
    numbers = ("weight_bits", "activation_bits", "epochs", "batch_size", "learning_rate", "seed", "limit", "size")
    return f"--{key.replace('_', '-')}" if key in paths + numbers else f"--set {key}"
