"""The interface through which the epoch loop trains a model or a function."""

import abc
from typing import Any

import keras
import numpy as np

from ..backend.types import Batch, Logs, Step, Strategy
from ..compat.layers import seed_generators
from ..compat.models import restored_epoch
from ..objective import Objective
from ..optimizers.second_order.driver import SecondOrderOptimizer
from ..support import seeds
from .sources import Source


class Task(abc.ABC):
    """Something to train: a step, the variables that it uses, and what identifies it.

    Attributes:
        subject: What callbacks get as `self.model`. It has `optimizer` and `stop_training`.
        strategy: Where the variables are.
    """

    subject: Any
    strategy: Strategy

    @property
    def optimizer(self) -> Any:
        """The present optimizer. A callback may replace it."""
        return self.subject.optimizer

    @property
    def second_order(self) -> SecondOrderOptimizer | None:
        """The optimizer, if it is one that chooses its own steps and decides when to stop."""
        return second_order_of(self.optimizer)

    @property
    def has_custom_steps(self) -> bool:
        """Whether the steps are the user's own, which may do and log anything."""
        return False

    @property
    def steps_per_execution(self) -> int:
        """How many steps lie between two calls of a callback's batch hook."""
        return 1

    @property
    def supports_xla(self) -> bool:
        return all(layer.supports_jit for layer in self.layers())

    @abc.abstractmethod
    def layers(self) -> list[keras.Layer]:
        """Returns the layers that the task is known to use, at any depth."""

    def compute_dtypes(self) -> set[str]:
        """Returns the dtypes that the task is known to compute in."""
        weights = self.subject.trainable_weights
        return {layer.compute_dtype for layer in self.layers()} | {w.dtype for w in weights}

    def seed_generators(self) -> list[keras.random.SeedGenerator]:
        return [generator for layer in self.layers() for generator in seed_generators(layer)]

    def seed_layers(self, seed: int) -> None:
        """Seeds the generators that have no seed. Their counters go on, so no mask comes twice."""
        for position, generator in enumerate(self.seed_generators()):
            if generator.get_config()["seed"] is None:
                counter = generator.state.numpy()[1]
                generator.state.assign(np.array([seeds.derive(seed, "masks", position), counter]))

    def restored_epoch(self) -> int | None:
        """Returns the epoch at which `BackupAndRestore` wants training to start."""
        return restored_epoch(self.subject)

    @abc.abstractmethod
    def build(self, training: Source) -> None:
        """Creates any variables that are missing, which spares a second trace of the step."""

    @abc.abstractmethod
    def train_step(self, training: Source) -> Step:
        """Returns the step that trains on one batch of this source."""

    def whole_epoch_step(self, train_step: Step) -> Step:
        """Returns a step that is an epoch, on `(training,)` or on `(training, validation)`."""
        return train_step

    def test_step(self) -> Step:
        """Returns the step that evaluates one batch."""
        raise NotImplementedError("This task has no validation.")

    @abc.abstractmethod
    def compiled_loops(self) -> dict[Any, Any]:
        """Returns where to keep traced loops. It is another dict once they have gone stale."""

    def is_stale(self) -> bool:
        """Tests quickly whether the user has asked for new traces since `compiled_loops`."""
        return False

    @abc.abstractmethod
    def variables(self) -> list[keras.Variable]:
        """Returns the variables that are known without tracing, with those of the optimizer."""

    def metric_variables(self) -> list[keras.Variable]:
        """Returns the variables that only accumulate the logs."""
        return []

    def reset_metrics(self) -> None:  # noqa: B027 (a function has none)
        """Starts the logs anew."""

    def epoch_logs(self, last_step: Logs) -> Logs:
        """Returns the logs of a pass over the data, given those of its last step."""
        return last_step

    @abc.abstractmethod
    def objective(self, batch: Batch) -> Objective | None:
        """Returns the training loss on a batch, unless it is hidden in the user's own step."""

    @abc.abstractmethod
    def settings(self) -> dict[str, Any]:
        """Describes what is trained, for a checkpoint. The keys are phrases such as "the loss"."""


def second_order_of(optimizer: Any) -> SecondOrderOptimizer | None:
    """Returns the optimizer if it is a second-order one."""
    if isinstance(getattr(optimizer, "inner_optimizer", None), SecondOrderOptimizer):
        raise ValueError("Second-order optimizers need float32 or float64, not loss scaling.")
    return optimizer if isinstance(optimizer, SecondOrderOptimizer) else None
