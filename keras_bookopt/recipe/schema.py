"""The keys of a recipe. Components are checked against their constructors, in `components`."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

SOURCES = ("dataset", "arrays", "idx", "python")


def _not_a_truth_value(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("a number is needed here")
    return value


_Word = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
_Number = BeforeValidator(_not_a_truth_value)
_Listed = BeforeValidator(lambda v: [] if v is None else v if isinstance(v, list) else [v])

Count = Annotated[int, Field(ge=1, le=10**9), _Number]
Share = Annotated[float, Field(ge=0, lt=1), _Number]


def _component(kind: str) -> Any:
    """Marks a field for `json_schema`, which puts that kind's components there."""
    return Field(json_schema_extra={"component": kind})


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", use_attribute_docstrings=True, coerce_numbers_to_str=True
    )


class Data(Section):
    """One source of data, and how to split it."""

    dataset: Annotated[str, _Word] | None = None
    """One of scikit-learn's bundled sets, or of `keras.datasets`."""
    arrays: str | None = None
    """An .npz file with `x` and `y`."""
    idx: str | None = None
    """A folder of MNIST-format files."""
    python: str | None = None
    """file.py:name of a function that returns `(x, y)`."""
    validation: Share = 0.2
    """The share of the rows, test rows aside, to validate on."""
    test: Share = 0.0
    """The share of the rows to test on, if the source has no test rows of its own."""
    scale: bool = True
    """Whether to standardise the inputs with the statistics of the training rows."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if sum(getattr(self, name) is not None for name in SOURCES) != 1:
            raise ValueError(f"give exactly one of {', '.join(SOURCES)}")
        return self


class Residuals(Section):
    """A loss made of named residuals, in place of `task` and `data`."""

    python: str
    """file.py:name of a function from the model and the points to named residuals."""
    inputs: Count
    outputs: Count = 1
    weights: dict[str, Annotated[float, Field(ge=0), _Number]] = {}
    """The weight of each term's mean square; 1 unless given."""
    points: str | None = None
    """file.py:name of a function from a NumPy generator and the model to named arrays."""
    report: str | None = None
    """file.py:name of a function from the trained model to named metrics."""


class Phase(Section):
    """Some epochs with one optimizer."""

    optimizer: Annotated[Any, _component("optimizer")] = "adam"
    epochs: Count
    batch_size: Annotated[Count | Literal["full"] | None, _Word] = None
    """By default 32, or all the rows for a second-order optimizer."""
    resample_every: Count | None = None
    """Draw the points of `residuals` again after so many epochs."""
    shuffle: bool = True
    freeze: Annotated[list[str], _Listed] = []
    """The names of layers that do not learn in this phase."""
    early_stopping: Annotated[Any, _component("early_stopping")] = None
    reduce_lr_on_plateau: Annotated[Any, _component("reduce_lr_on_plateau")] = None


class Settings(Section):
    """A keras_bookopt recipe."""

    seed: Annotated[int, Field(ge=0), _Number] = 0
    task: Annotated[Literal["classification", "regression"] | None, _Word] = None
    """Adds the output layer and picks the loss."""
    dtype: Annotated[
        Literal["float32", "float64", "mixed_bfloat16", "mixed_float16"] | None, _Word
    ] = None
    """By default float32, or float64 if a phase is second order."""
    threads: Annotated[int, Field(ge=1, le=1024), _Number] | None = None
    """How many threads one operation may use. By default, one for each core."""
    data: Data | None = None
    residuals: Residuals | None = None
    model: Annotated[list[Annotated[Any, _component("layer")]], _Listed] = []
    """The hidden layers, or `python: file.py:name` for a whole model."""
    initialize: Annotated[list[Literal["unit_variance", "output_bias"]], _Listed] = []
    """Initial weights that depend on the data."""
    loss: Annotated[Any, _component("loss")] = None
    metrics: Annotated[list[Annotated[Any, _component("metric")]], _Listed] = []
    """Metrics besides the task's own."""
    train: Annotated[list[Phase], Field(min_length=1, max_length=100)]
    checkpoint_every: Annotated[float, Field(ge=0), _Number] | None = None
    """Seconds between checkpoints. By default 10, or more for a large model."""
    tensorboard: bool = False
    """Whether to log to the run folder's `tensorboard` too."""
