"""Every private Keras or TensorFlow name that the package relies on.

`tox -e oldest` runs the tests that reach these on the oldest Keras that we declare.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
from keras.src.backend.common import global_state
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.trainers.data_adapters import array_data_adapter, array_slicing, get_data_adapter

from .backend.types import Tensor


class OptimizerInternals(keras.optimizers.Optimizer):
    """Public names for the state that `keras.optimizers.Optimizer` keeps to itself."""

    @property
    def calls(self) -> keras.Variable:
        """Counts calls of `apply`; `iterations` counts updates, which accumulation makes fewer."""
        return self._iterations

    @property
    def weights_in_training(self) -> list[Any]:
        return self._trainable_variables

    def position_of(self, weight: Any) -> int | None:
        return self._trainable_variables_indices.get(self._var_key(weight))

    def decays(self, weight: Any) -> bool:
        return bool(self.weight_decay) and self._use_weight_decay(weight)

    def accumulator_of(self, weight: Any) -> keras.Variable:
        return self._accumulated_gradients[self._get_variable_index(weight)]

    def trainable_pairs(self, gradients: Any, weights: Any) -> tuple[list[Tensor], list[Any]]:
        """Drops weights without a gradient, and serves those that float8 layers overwrite."""
        gradients, weights = self._filter_empty_gradients(gradients, weights)
        return self._overwrite_variables_directly_with_gradients(gradients, weights)

    def replace_rate_variable(self, value: float, dtype: str) -> None:
        """Keras makes the rate a `floatx` variable, whatever the dtype of the weights."""
        old = rate_setting(self)
        self._untrack_variable(old)
        self._learning_rate = keras.Variable(
            value, dtype=dtype, trainable=False, aggregation=old.aggregation, name=old.name
        )


def rate_setting(optimizer: keras.optimizers.Optimizer) -> Any:
    """The variable, schedule or function behind `optimizer.learning_rate`."""
    return getattr(optimizer, "inner_optimizer", optimizer)._learning_rate


def moving_averages(optimizer: keras.optimizers.Optimizer) -> list[tuple[Any, keras.Variable]]:
    """Each weight with its Polyak average; empty unless the optimizer keeps them."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    if not (optimizer is not None and optimizer.use_ema and optimizer.built):
        return []
    pairs = zip(
        optimizer._trainable_variables, optimizer._model_variables_moving_average, strict=True
    )
    return [(weight, average) for weight, average in pairs if average is not None]


def all_layers(model: keras.Layer) -> list[keras.Layer]:
    """The model and the layers in it at any depth, each once."""
    return model._flatten_layers()


def children(layer: keras.Layer) -> list[keras.Layer]:
    return layer._flatten_layers(include_self=False, recursive=False)


def seed_generators(layer: keras.Layer) -> list[keras.random.SeedGenerator]:
    """The layer's own generators, without those of the layers in it."""
    return layer._seed_generators


def compilation_of(model: keras.Model) -> object:
    """An object that each call of `model.compile` replaces."""
    return model._compile_config


def build_for_training(model: keras.Model, batch: Any) -> None:
    """Creates the variables of the model, its metrics and its optimizer from a batch's shapes."""
    model._symbolic_build(data_batch=batch)


def already_built(model: keras.Model) -> Any:
    """Spares stock `fit` its look at the first batch, fatal if that is uneven."""
    return overriding(model, "_maybe_symbolic_build", lambda **given: None)


def restored_epoch(model: keras.Model) -> int | None:
    """Where `keras.callbacks.BackupAndRestore` wants training to start."""
    return model._initial_epoch


def are_arrays(data: Any) -> bool:
    """Whether `Model.fit` would slice this nest by rows, as opposed to iterating over it."""
    return array_data_adapter.can_convert_arrays(data)


def split_off_validation(data: Any, fraction: float) -> tuple[Any, Any]:
    """The first rows and the last, as `Model.fit(validation_split=...)` divides them."""
    return array_slicing.train_validation_split(data, validation_split=fraction)


def data_adapter(x: Any, y: Any, sample_weight: Any, **options: Any) -> Any:
    """Keras's reader for anything that `Model.fit` takes. It checks the arguments too."""
    return get_data_adapter(x, y, sample_weight, **options)


def arrays_of(adapter: Any) -> Any:
    """An array adapter's `(x, y, sample_weight)`, cast and weighted as `Model.fit` would."""
    sliceables = array_slicing.convert_to_sliceable(adapter._inputs)

    def unwrapped(sliceable: Any) -> Any:
        if isinstance(sliceable, array_slicing.PandasSliceable):
            return sliceable.convert_to_numpy(sliceable.array)
        if isinstance(sliceable, array_slicing.ScipySparseSliceable):
            return sliceable.convert_to_tf_dataset_compatible(sliceable.array).sparse
        if isinstance(sliceable, array_slicing.TensorflowSparseSliceable):
            return sliceable.array.sparse
        return None if sliceable is None else sliceable.array

    return keras.tree.map_structure(unwrapped, sliceables)


def layers_fed_by(model: keras.Model, x: Any) -> list[tuple[keras.Layer, Tensor]]:
    """The layers that read an input of a functional or sequential model, each with that input."""
    inputs = getattr(model, "_functional", None) or model
    inputs = getattr(inputs, "inputs", None) or []
    if isinstance(x, dict) and all(i.name in x for i in inputs):
        x = [x[i.name] for i in inputs]
    values = keras.tree.flatten(x)
    if len(values) != len(inputs):
        return []
    return [
        (node.operation, value)
        for symbol, value in zip(inputs, values, strict=True)
        for node in symbol._keras_history.operation._outbound_nodes
        if node.operation in model.layers and value is not None
    ]


def operations_behind(output: keras.KerasTensor) -> list[keras.Operation]:
    """The layers and operations that lead to a symbolic tensor, each called once."""
    found = [output._keras_history.operation]
    seen = set(map(id, found))
    for operation in found:
        for tensor in operation._inbound_nodes[-1].input_tensors:
            if id(earlier := tensor._keras_history.operation) not in seen:
                seen.add(id(earlier))
                found.append(earlier)
    return found


def is_stock(model: keras.Model, method: str) -> bool:
    """Whether the model uses Keras's own method of that name."""
    return getattr(getattr(model, method), "__func__", None) is getattr(keras.Model, method)


def all_metrics(model: keras.Model) -> list[keras.Metric]:
    """With those inside the container that `compile` makes."""
    return [m for outer in model.metrics for m in (outer, *getattr(outer, "metrics", ()))]


def requested_metrics(model: keras.Model) -> list[Any]:
    """The names, functions and objects given to `compile` as metrics, built or not."""
    compiled = model._compile_metrics
    given = [compiled._user_metrics, compiled._user_weighted_metrics] if compiled else []
    return [metric for metric in keras.tree.flatten(given) if metric is not None]


def direction_of(metric: keras.Metric) -> str | None:
    """ "up" if higher is better and "down" if lower is, for the metrics of which Keras knows."""
    return getattr(metric, "_direction", None)


def loss_dtype(model: keras.Model) -> str | None:
    return model._compile_loss.dtype if model._compile_loss else None


def call(model: keras.Model, x: Any, training: bool) -> Any:
    return model(x, training=training) if model._call_has_training_arg else model(x)


def loss(
    model: keras.Model, x: Any, y: Any, prediction: Any, sample_weight: Any, training: bool
) -> Tensor:
    """`compute_loss`, whether or not the model's own takes `training`."""
    return model._compute_loss(x, y, prediction, sample_weight, training=training)


def loss_tracker(model: keras.Model) -> keras.Metric:
    return model._loss_tracker


def compiled_losses(model: keras.Model) -> list[tuple[tuple[Any, ...], keras.Loss, float | None]]:
    """Each output's path, loss and weight, once the model has been built for training."""
    return [(tuple(x.path), x.loss, x.loss_weights) for x in model._compile_loss._flat_losses]


def is_masked(tensor: Tensor) -> bool:
    return get_keras_mask(tensor) is not None


@contextlib.contextmanager
def deferring_variables() -> Iterator[None]:
    """Variables made inside get their memory at the end, and never if an error is raised."""
    with keras.StatelessScope():
        try:
            yield
        except BaseException:
            global_state.set_global_attribute("uninitialized_variables", [])
            raise


def loss_weights(model: keras.Model) -> Any:
    return model._compile_config.config.get("loss_weights")


def state_of(model: keras.Model) -> list[keras.Variable]:
    """Every variable of the model, its metrics and its optimizer, each once."""
    variables = [*model.variables, *model.trainable_weights, *model.metrics_variables]
    variables += model.optimizer.variables if model.optimizer else []
    return list({id(variable): variable for variable in variables}.values())


@contextlib.contextmanager
def overriding(item: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute for a while, unseen by Keras's tracking."""
    attributes = vars(item)
    earlier = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(earlier)


@contextlib.contextmanager
def holding(variables: Sequence[keras.Variable], values: Sequence[Any]) -> Iterator[None]:
    """Gives Keras's variables other contents for a while: tracers, or a replica's own copies."""
    with contextlib.ExitStack() as stack:
        for variable, value in zip(variables, values, strict=True):
            stack.enter_context(overriding(variable, "_value", value))
        yield


def contents_of(variables: Sequence[keras.Variable]) -> list[Any]:
    return [variable._value for variable in variables]


def replace_contents(variables: Sequence[keras.Variable], values: Sequence[Any]) -> None:
    """As `assign` on JAX, without its checks and casts."""
    for variable, value in zip(variables, values, strict=True):
        variable._value = value


@contextlib.contextmanager
def noting_variables() -> Iterator[list[keras.Variable]]:
    """Lists the variables that are read or assigned inside, and undoes the assignments."""
    noted = {}
    variables: list[keras.Variable] = []
    owner = next(cls for cls in keras.Variable.__mro__ if "value" in vars(cls))
    read, assign = owner.value, owner.assign

    def noting(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(variable: keras.Variable, *arguments: Any) -> Any:
            if id(variable) not in noted:
                noted[id(variable)] = variable._value
                variables.append(variable)
            return function(variable, *arguments)

        return call

    owner.value, owner.assign = property(noting(read.fget)), noting(assign)
    try:
        yield variables
    finally:
        owner.value, owner.assign = read, assign
        for variable in variables:
            variable._value = noted[id(variable)]


@contextlib.contextmanager
def under_strategy(optimizer: keras.Optimizer | None, strategy: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for item in filter(None, [optimizer, getattr(optimizer, "inner_optimizer", None)]):
            stack.enter_context(overriding(item, "_distribution_strategy", strategy))
        yield


def with_moments(layer: keras.layers.BatchNormalization, moments: Callable[..., Any]) -> Any:
    """A context in which Keras's layer takes its statistics from `moments(inputs, mask)`."""
    return overriding(layer, "_moments", moments)


def carry_over(old: Tensor, new: Tensor, change: Callable[[Tensor], Tensor], logits: Any) -> None:
    """Gives `new` the mask and the logits of `old`, changed. `logits` are used if given."""
    if (mask := get_keras_mask(old)) is not None:
        set_keras_mask(new, change(keras.ops.cast(mask, "float32")) > 0)
    if hasattr(old, "_keras_logits"):
        new._keras_logits = change(old._keras_logits) if logits is None else logits


@contextlib.contextmanager
def without_strategy() -> Iterator[None]:
    """Hides the current `tf.distribute` strategy from this thread."""
    from tensorflow.python.distribute import distribute_lib

    distribute_lib._push_per_thread_mode(distribute_lib._get_default_replica_mode())
    try:
        yield
    finally:
        distribute_lib._pop_per_thread_mode()


def collective_timeout(strategy: Any) -> float:
    """The seconds given to a strategy in its `CommunicationOptions`, or 0."""
    options = getattr(strategy.extended, "_communication_options", None)
    return getattr(options, "timeout_seconds", 0) or 0


def replica_view(variable: Any) -> Any:
    """A TPU traces one program for all replicas, in which `handle` is each one's own copy."""
    from tensorflow.python.ops import resource_variable_ops

    return resource_variable_ops.BaseResourceVariable(
        trainable=variable.trainable,
        shape=variable.shape,
        dtype=variable.dtype,
        handle=variable.handle,
        unique_id=variable._unique_id,
        handle_name=variable.name.partition(":")[0],
        in_graph_mode=False,
    )
