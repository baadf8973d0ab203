"""Early stopping (section 8.1.2 and algorithm 7.1)."""

import math
from typing import Any, Literal

import keras

from .. import checks

_HIGHER_IS_BETTER = ("acc", "auc", "precision", "recall", "score", "iou", "similarity")


class EarlyStopping(keras.callbacks.Callback):
    """Stops when the true error stops falling, and returns the best epoch's model.

    Training minimises a surrogate such as the cross-entropy, which often rises on validation
    data while the error rate still falls. So by default this watches `val_accuracy` if there
    is one, breaking ties by `val_loss`, and otherwise `val_loss`.

    Unlike Keras's, it always restores the best weights, and with them the optimizer's state.

    Args:
        patience: How many validations without a new best end training.
        monitor: The name of the log to watch.
        mode: Whether lower ("min") or higher ("max") is better; by default the name decides.
        min_delta: The least change in `monitor` that counts.
    """

    def __init__(
        self,
        patience: int = 10,
        monitor: str | None = None,
        mode: Literal["auto", "min", "max"] = "auto",
        min_delta: float = 0.0,
    ) -> None:
        super().__init__()
        if mode not in ("auto", "min", "max"):
            raise ValueError(f"`mode` must be 'auto', 'min' or 'max', but mode={mode!r}.")
        self.patience = checks.integer("patience", patience, at_least=0)
        self.min_delta = checks.number("min_delta", min_delta, at_least=0)
        self.monitor, self.mode = monitor, mode

    def on_train_begin(self, logs: Any = None) -> None:
        self.best_epoch: int | None = None
        """Counted from 0, as Keras counts."""
        self._best = (math.inf, math.inf)
        self._waited = 0
        self._snapshot: list[Any] = []

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        score = self._score(logs)
        if score is None:
            return
        tied = score[0] == self._best[0] and not self.min_delta
        if score[0] < self._best[0] - self.min_delta or (tied and score < self._best):
            self._best, self.best_epoch, self._waited = score, epoch, 0
            self._snapshot = [variable.numpy() for variable in self._variables()]
            return
        self._waited += 1
        if self._waited >= self.patience:
            self.model.stop_training = True

    def on_train_end(self, logs: Any = None) -> None:
        if self._snapshot:
            for variable, value in zip(self._variables(), self._snapshot, strict=True):
                variable.assign(value)

    def _variables(self) -> list[keras.Variable]:
        optimizer = self.model.optimizer
        return [*self.model.variables, *(optimizer.variables if optimizer else [])]

    def _score(self, logs: dict[str, float]) -> tuple[float, float] | None:
        """Lower is better. None in an epoch without validation."""
        accuracies = [n for n in logs if n.startswith("val_") and n.endswith(("accuracy", "_acc"))]
        name = self.monitor or min(accuracies, key=len, default="val_loss")
        if name not in logs:
            validated = any(n.startswith("val_") for n in logs)
            if not validated and name.removeprefix("val_") in logs:
                return None
            raise ValueError(f"EarlyStopping watches '{name}', but the logs are {sorted(logs)}.")
        higher = self.mode == "max" or (
            self.mode == "auto" and "loss" not in name and any(w in name for w in _HIGHER_IS_BETTER)
        )
        return (-logs[name] if higher else logs[name], logs.get("val_loss", 0.0))
