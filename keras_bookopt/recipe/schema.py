"""The keys of a recipe. Components are checked against their constructors, in `components`."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from .document import standard_key

SOURCES = ("dataset", "table", "arrays", "idx", "python")
TABLE_KEYS = (
    "target",
    "id",
    "ignore",
    "categorical",
    "numbers",
    "dates",
    "order_by",
    "skip_blank_targets",
    "sheet",
    "decimal",
    "date_order",
    "latest_year",
    "encoding",
)
# The keys under `data` that name a column, a sheet or a file. In them, 1.10 and `no` are text.
NAME_KEYS = (
    "table",
    "arrays",
    "idx",
    "sheet",
    "target",
    "id",
    "ignore",
    "categorical",
    "numbers",
    "dates",
    "order_by",
)


def _refuse_boolean(value: Any) -> Any:
    """Stops pydantic from reading `yes` as the number 1."""
    if isinstance(value, bool):
        raise ValueError("a number is needed here")
    return value


def _lower_case(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _as_list(value: Any) -> list[Any]:
    """Lets a recipe leave out the brackets around a single item."""
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


_AnyCase = BeforeValidator(_lower_case)
_NotBoolean = BeforeValidator(_refuse_boolean)
_OneOrList = BeforeValidator(_as_list)

Count = Annotated[int, Field(ge=1, le=10**9), _NotBoolean]
Names = Annotated[list[str], _OneOrList]


def _share_or_file(value: Any) -> Any:
    """Accepts a share of the rows, such as 0.2 or 20%, or the name of a file."""
    if isinstance(value, str) and value.rstrip().endswith("%"):
        return float(value.rstrip(" %")) / 100
    if not isinstance(value, str) and not (type(value) in (int, float) and 0 <= value < 1):
        raise ValueError("give a share of at least 0 and less than 1, or a table's file")
    return value


HeldOut = Annotated[float | str, BeforeValidator(_share_or_file)]


def _component(kind: str) -> Any:
    """Marks a field that holds a component, so that `json_schema` can list the choices."""
    return Field(json_schema_extra={"component": kind})


class Section(BaseModel):
    """A mapping in a recipe. An unknown key is an error."""

    model_config = ConfigDict(
        extra="forbid", use_attribute_docstrings=True, coerce_numbers_to_str=True
    )


class Data(Section):
    """One source of data, and how to split it."""

    dataset: Annotated[str, _AnyCase] | None = None
    """The name of a data set that comes with scikit-learn or is in `keras.datasets`."""
    table: str | None = None
    """A CSV, TSV, Parquet or Excel file."""
    arrays: str | None = None
    """An .npz file with `x` and `y`."""
    idx: str | None = None
    """A folder of MNIST-format files."""
    python: str | None = None
    """file.py:name of a function that returns `(x, y)` or a `tf.data.Dataset`."""
    target: Names = []
    """The table's column to predict, or several."""
    id: str | None = None
    """The column that names each row. `predict` copies it. By default, one called id."""
    ignore: Names = []
    """Columns that the model does not see."""
    categorical: Names = []
    """Columns of codes or names. Each spelling is a category, and none is a number or a blank."""
    numbers: Names = []
    """Columns to use as numbers, although they look like a row counter or like dates."""
    dates: Names = []
    """Columns of dates. A bare number in them is a spreadsheet's count of days."""
    order_by: str | None = None
    """A column of dates or numbers. The rows with the highest are held out."""
    skip_blank_targets: bool = False
    """Whether to leave out rows without a target."""
    sheet: str | None = None
    """The workbook's sheet, if several have the columns."""
    decimal: Annotated[Literal["point", "comma"] | None, _AnyCase] = None
    """The decimal mark. By default it is inferred from the cells."""
    date_order: Annotated[Literal["dmy", "mdy", "ymd"] | None, _AnyCase] = None
    """How to read 01/02/03. By default it is inferred from the cells."""
    latest_year: Annotated[int, Field(ge=1000, le=9999), _NotBoolean] | None = None
    """The last year that two digits can stand for: with 2025, 1/1/40 is in 1940."""
    encoding: str | None = None
    """The encoding of a text table, such as cp1251. By default UTF-8, UTF-16 or Windows-1252."""
    split: Annotated[Literal["random", "ordered"] | None, _AnyCase] = None
    """`ordered` holds out the last rows, as a time series needs."""
    validation: HeldOut = 0.2
    """The share of the non-test rows to validate on. For a table, it may be another file."""
    test: HeldOut = 0.0
    """The share of the rows to test on. For a table, it may be another file."""
    scale: bool = True
    """Whether to standardise the inputs with the statistics of the training rows."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if sum(getattr(self, name) is not None for name in SOURCES) != 1:
            raise ValueError(f"give exactly one of {', '.join(SOURCES)}")
        if self.table is None:
            for name in TABLE_KEYS:
                if getattr(self, name):
                    raise ValueError(f"`{name}` goes with `table`")
            if isinstance(self.validation, str) or isinstance(self.test, str):
                raise ValueError("`validation` and `test` are shares such as 0.2")
        elif not self.target:
            raise ValueError("a table needs `target`, the column to predict")
        if self.order_by and self.split == "random":
            raise ValueError("`order_by` goes with `split: ordered`")
        self.split = self.split or ("ordered" if self.order_by else "random")
        return self


class Residuals(Section):
    """A loss made of named residuals, in place of `task` and `data`."""

    python: str
    """file.py:name of a function from the model and the points to named residuals."""
    inputs: Count
    outputs: Count = 1
    weights: dict[str, Annotated[float, Field(ge=0), _NotBoolean]] = {}
    """The weight of each term's mean square; 1 unless given."""
    points: str | None = None
    """file.py:name of a function from a NumPy generator and the model to named arrays."""
    report: str | None = None
    """file.py:name of a function from the trained model to named metrics."""


class PhaseSettings(Section):
    """One phase of training: a number of epochs with one optimizer."""

    optimizer: Annotated[Any, _component("optimizer")] = "adam"
    epochs: Count
    batch_size: Annotated[Count | Literal["full"] | None, _AnyCase] = None
    """By default 32, or all the rows for a second-order optimizer."""
    resample_every: Count | None = None
    """How many epochs pass before the points of `residuals` are drawn again."""
    shuffle: bool = True
    freeze: Names = []
    """The names of layers that do not learn in this phase."""
    log_curvature: bool = False
    """Whether to log the squared gradient norm g'g and the curvature g'Hg along the gradient."""
    early_stopping: Annotated[Any, _component("early_stopping")] = None
    reduce_lr_on_plateau: Annotated[Any, _component("reduce_lr_on_plateau")] = None


class Mirrored(Section):
    """Data-parallel training on several devices of one machine."""

    devices: Annotated[int, Field(ge=1, le=64), _NotBoolean] | list[str] | None = None
    """A count or a list of names; by default every GPU. With no GPU, a count splits the CPU."""


class MultiWorker(Section):
    """Data-parallel training on the machines that TF_CONFIG lists."""

    timeout: Annotated[float, Field(gt=0), _NotBoolean] = 90
    """Seconds to wait for the other workers to start."""


class Tpu(Section):
    """Data-parallel training on the cores of a TPU."""

    name: str = "local"
    """The TPU's name or address. `local` is the TPU attached to this machine."""


class Distribute(Section):
    """One strategy of `tf.distribute`."""

    mirrored: Mirrored | None = None
    multi_worker: MultiWorker | None = None
    tpu: Tpu | None = None

    @model_validator(mode="before")
    @classmethod
    def _has_one_strategy(cls, given: Any) -> Any:
        given = {standard_key(given): None} if isinstance(given, str) else given
        if not isinstance(given, dict) or len(given) != 1:
            raise ValueError(f"give one of {', '.join(cls.model_fields)}")
        return {name: {} if value is None else value for name, value in given.items()}


class Settings(Section):
    """A keras_bookopt recipe."""

    seed: Annotated[int, Field(ge=0), _NotBoolean] = 0
    task: Annotated[Literal["classification", "regression"] | None, _AnyCase] = None
    """The kind of problem. It decides the output layer and the default loss."""
    dtype: Annotated[
        Literal["float32", "float64", "mixed_bfloat16", "mixed_float16"] | None, _AnyCase
    ] = None
    """By default float32, or float64 if a phase is second order."""
    threads: Annotated[int, Field(ge=1, le=1024), _NotBoolean] | None = None
    """How many threads one operation may use. By default, one for each core."""
    distribute: Distribute | None = None
    data: Data | None = None
    residuals: Residuals | None = None
    model: Annotated[list[Annotated[Any, _component("layer")]], _OneOrList] = []
    """The hidden layers, or `python: file.py:name` for a whole model."""
    initialize: Annotated[list[Literal["unit_variance", "output_bias"]], _OneOrList] = []
    """Ways to set the initial weights from the training data."""
    loss: Annotated[Any, _component("loss")] = None
    metrics: Annotated[list[Annotated[Any, _component("metric")]], _OneOrList] = []
    """Metrics besides the task's own."""
    train: Annotated[list[PhaseSettings], Field(min_length=1, max_length=100)]
    sweep: dict[str, Any] | None = None
    """For `bookopt sweep`: lists of values by dotted key, `learning_rate` and `seed`."""
    checkpoint_every: Annotated[float, Field(ge=0), _NotBoolean] | None = None
    """Seconds between checkpoints. By default 10, or more for a large model."""
    tensorboard: bool = False
    """Whether to log to the run folder's `tensorboard` too."""
