"""`bookopt self-check`: a few steps on the user's device, beside the same steps on the CPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import pydantic

from .. import backend, layers
from ..backend.process_settings import recipe_precision
from ..compat.models import set_loss_dtype
from ..recipe import components, document
from ..recipe.schema import Distribute
from ..support.errors import InputError
from ..support.words import count_of
from ..training.fit import fit
from .preparing import strategy_for

OPTIMIZERS = ("nesterov", "adam", "lbfgs", "levenberg_marquardt")

# A share of the distance that the weights moved. Accelerators multiply matrices in fewer bits.
TOLERANCE = 0.05


@dataclass(frozen=True)
class SelfCheck:
    """What `self_check` found.

    Args:
        device: What was compared with one CPU.
        gaps: Each optimizer's distance from the CPU's weights, as a share of how far they moved.
    """

    device: str
    gaps: dict[str, float]

    @property
    def passed(self) -> bool:
        return all(gap <= TOLERANCE for gap in self.gaps.values())

    def summary(self) -> str:
        lines = [f"  {name:<22}{gap:.1e}" for name, gap in self.gaps.items()]
        verdict = "agrees" if self.passed else "does NOT agree"
        return "\n".join([f"{self.device} {verdict} with one CPU, to within {TOLERANCE}:", *lines])


def self_check(distribute: str | None = None, optimizers: Sequence[str] = ()) -> SelfCheck:
    """Trains a small network on this machine's device and on one CPU, and compares the weights.

    The network is in float32, and has batch norm, dropout and a short last batch.

    Args:
        distribute: As in a recipe, such as "tpu" or "{mirrored: {devices: 2}}". By default, the
            device that Keras would use.
        optimizers: Their names, as in a recipe. By default two of first and two of second order.

    Example:
        >>> bookopt.self_check(optimizers=["sgd"]).passed
        True
    """
    section = None
    if distribute is not None:
        try:
            section = Distribute.model_validate(
                document.parse_argument(distribute, distribute).plain()
            )
        except pydantic.ValidationError:
            raise InputError(f"'{distribute}' is not mirrored, multi_worker or tpu.") from None
    chosen = {name: components.parse("optimizer", name, ()) for name in optimizers or OPTIMIZERS}
    strategy, gaps = strategy_for(section), {}
    with recipe_precision("float32"):
        for name, optimizer in chosen.items():
            with backend.devices.on_cpu():
                start, expected = _weights_before_and_after(optimizer)
            with backend.devices.scope(strategy):
                found = _weights_before_and_after(optimizer)[1]
            gaps[name] = float(np.linalg.norm(found - expected) / np.linalg.norm(expected - start))
    device = ", ".join(dict.fromkeys(backend.devices.accelerators())) or "The CPU"
    if section is not None:
        device += f" as {count_of(backend.devices.replicas(strategy), 'replica')}"
    return SelfCheck(device, gaps)


def _weights_before_and_after(optimizer: components.Component) -> tuple[np.ndarray, np.ndarray]:
    def weights() -> Any:
        return np.concatenate([weight.numpy().ravel() for weight in model.trainable_weights])

    rng = np.random.default_rng(0)
    x = rng.normal(size=(77, 4))
    model = keras.Sequential(
        [
            keras.Input((4,), dtype="float32"),
            keras.layers.Dense(6, "tanh"),
            layers.BatchNorm(),
            layers.Dropout(keep_prob=0.8),
            keras.layers.Dense(1),
        ]
    )
    for weight in model.trainable_weights:
        weight.assign(rng.normal(0, 0.5, weight.shape))
    model.compile(optimizer.build(), keras.losses.MeanSquaredError(dtype="float32"))
    set_loss_dtype(model, "float32")
    start = weights()
    fit(model, x, np.sin(x[:, :1]) + x[:, 1:2], batch_size=32, seed=0, verbose=0)
    return start, weights()
