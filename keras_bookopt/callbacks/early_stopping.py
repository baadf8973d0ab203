"""Early stopping (section 8.1.2 and algorithms 7.1 to 7.3)."""

import math
import warnings
from typing import Any, Literal

import keras
import numpy as np

from ..compat.models import all_metrics, direction_of, requested_metrics, uses_keras_method
from ..support import checks


class EarlyStopping(keras.callbacks.Callback):
    """Stops when the validation error stops falling, and restores the best epoch's model.

    Training minimises a surrogate such as the cross-entropy, which often rises on validation
    data while the error rate still falls. So by default this watches `val_accuracy` if there
    is one, breaking ties by `val_loss`, and otherwise `val_loss`.

    Unlike Keras's, it always restores the best weights, and with them the optimizer's state.

    Args:
        patience: How many validations without a new best end training.
        monitor: The name of the log to watch.
        mode: Whether lower ("min") or higher ("max") is better; by default the metric says.
        min_delta: The least change in `monitor` that counts.
        then: How `keras_bookopt.fit` goes on to use the validation rows too. "restart" trains
            from the initial weights for the best number of epochs (algorithm 7.2). "continue"
            goes on from the best weights until the former validation rows reach the former
            training loss (algorithm 7.3).
        max_extra_epochs: The cap on "continue", which may never get there. By default, the best
            number of epochs.

    Attributes:
        best_epoch: The epoch whose weights were restored, counted from 0 as Keras counts.

    Example:
        >>> stop = bookopt.callbacks.EarlyStopping(patience=3)
        >>> history = bookopt.fit(model, x, y, epochs=20, validation_split=0.2, callbacks=[stop],
        ...                       verbose=0)
        >>> stop.best_epoch in history.epoch
        True
    """

    def __init__(
        self,
        patience: int = 10,
        monitor: str | None = None,
        mode: Literal["auto", "min", "max"] = "auto",
        min_delta: float = 0.0,
        then: Literal["restart", "continue"] | None = None,
        max_extra_epochs: int | None = None,
    ) -> None:
        super().__init__()
        if mode not in ("auto", "min", "max"):
            raise ValueError(f"`mode` must be 'auto', 'min' or 'max', but mode={mode!r}.")
        if then not in (None, "restart", "continue"):
            raise ValueError(f"`then` must be 'restart' or 'continue', but then={then!r}.")
        if max_extra_epochs is not None and then != "continue":
            raise ValueError("`max_extra_epochs` goes with then='continue'.")
        self.patience = checks.integer("patience", patience, at_least=0)
        self.min_delta = checks.number("min_delta", min_delta, at_least=0)
        if max_extra_epochs is not None:
            max_extra_epochs = checks.integer("max_extra_epochs", max_extra_epochs, at_least=0)
        self.max_extra_epochs = max_extra_epochs
        self.monitor, self.mode, self.then = monitor, mode, then

    def on_train_begin(self, logs: Any = None) -> None:
        self._check_before_training()
        self.best_epoch: int | None = None
        self.best = [math.inf, math.inf]
        self.wait = 0
        self.best_weights: list[Any] = []
        self.initial_weights = self._snapshot() if self.then == "restart" else []

    def _check_before_training(self) -> None:
        # `keras_bookopt.fit` says whether it validates. Stock `fit` does not.
        validates = (self.params or {}).get("validates")
        if self.then and validates is None:
            raise ValueError("EarlyStopping(then=...) needs the data, so use `keras_bookopt.fit`.")
        name = self.monitor or "val_loss"
        if validates is False and name.startswith("val_"):
            raise ValueError(f"EarlyStopping watches '{name}', but there are no validation data.")
        # Where the step, or another callback, is the user's own, the logs may hold anything.
        if (self.params or {}).get("own_logs"):
            return
        if not isinstance(self.model, keras.Model):
            names = ["loss"]  # The callback is watching `minimize`.
        elif uses_keras_method(self.model, "test_step"):
            names = [m.name for m in all_metrics(self.model) if m.name != "compile_metrics"]
            for metric in requested_metrics(self.model):
                names.append(getattr(metric, "name", None) or getattr(metric, "__name__", metric))
        else:
            return
        # With several outputs, each name gets an output's name in front.
        if not any(name == known or name.endswith(f"_{known}") for known in names):
            self._refuse(
                name, [prefix + n for prefix in ("", "val_") for n in dict.fromkeys(names)]
            )

    def _refuse(self, name: str, known: list[str]) -> None:
        raise ValueError(f"EarlyStopping watches '{name}', but the logs are: {', '.join(known)}.")

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        score = self._score(logs)
        if score is None:
            return
        tied = score[0] == self.best[0] and not self.min_delta
        if score[0] < self.best[0] - self.min_delta or (tied and score < self.best):
            self.best, self.best_epoch, self.wait = score, epoch, 0
            self.best_weights = self._snapshot()
            return
        self.wait += 1
        if self.wait >= self.patience:
            self.model.stop_training = True

    def on_train_end(self, logs: Any = None) -> None:
        if self.best_weights:
            self.go_back_to(self.best_weights)
        elif logs:
            name = self.monitor or "val_loss"
            warnings.warn(f"EarlyStopping never saw a finite '{name}'.", stacklevel=2)

    def go_back_to(self, snapshot: list[Any]) -> None:
        """Assigns `best_weights` or `initial_weights` to the model and its optimizer."""
        variables = self._variables()
        if [tuple(v.shape) for v in variables] != list(map(np.shape, snapshot)):
            # A callback has compiled in another kind of optimizer, whose state is left alone.
            variables = self.model.variables
        for variable, value in zip(variables, snapshot, strict=False):
            variable.assign(value)

    def _snapshot(self) -> list[Any]:
        return [variable.numpy() for variable in self._variables()]

    def _variables(self) -> list[keras.Variable]:
        optimizer = self.model.optimizer
        return [*self.model.variables, *(optimizer.variables if optimizer else [])]

    def _score(self, logs: dict[str, float]) -> list[float] | None:
        """Returns the monitored value and the loss, lower being better. None if not logged."""
        accuracies = [n for n in logs if n.startswith("val_") and n.endswith(("accuracy", "_acc"))]
        name = self.monitor or min(accuracies, key=len, default="val_loss")
        if name not in logs:
            if not any(n.startswith("val_") for n in logs) and name.removeprefix("val_") in logs:
                return None
            self._refuse(name, list(logs))
        return [float(logs[name]) * self._sign(name), float(logs.get("val_loss", 0.0))]

    def _sign(self, name: str) -> int:
        if self.mode != "auto":
            return 1 if self.mode == "min" else -1
        if name.endswith(("accuracy", "_acc", "loss")):
            return 1 if name.endswith("loss") else -1
        for metric in all_metrics(self.model):
            direction = direction_of(metric)
            if metric.name == name.removeprefix("val_") and direction:
                return 1 if direction == "down" else -1
        raise ValueError(f"Is a lower or a higher '{name}' better? Give `mode` as 'min' or 'max'.")
