"""Adam's steps on each workload, beside every peer. `run.py` runs this."""

import sys

import harness
import numpy as np
from harness import Race
from workloads import WORKLOADS

TARGETS = {"small": 1.5, "medium": 2}

# Tuned is `steps_per_execution` at an epoch, with oneDNN or with XLA.
PEERS = {
    "Keras on TensorFlow": {},
    "Keras on TensorFlow, tuned": harness.ONE_DNN,
    "Keras on TensorFlow, tuned with XLA": {},
    "Keras on JAX": {"KERAS_BACKEND": "jax"},
    "Keras on JAX, tuned": {"KERAS_BACKEND": "jax"},
    "PyTorch": {},
    "optax": {},
}


def trainer(name, side):
    workload = WORKLOADS[name]
    if side.startswith(("PyTorch", "optax")):
        return __import__("on_torch" if side == "PyTorch" else "on_optax").trainer(workload)
    import on_keras

    options = {"steps_per_execution": workload.steps} if "tuned" in side else {}
    options |= {"jit_compile": True} if "XLA" in side else {}
    ours = side.startswith("ours")
    model = on_keras.model_of(workload, on_keras.BOOKOPT if ours else on_keras.KERAS, **options)
    if side.startswith("Keras on TensorFlow, tuned"):
        return on_keras.trainer_on_ready_batches(workload, model)
    return on_keras.trainer(workload, model, ours)


def peak_operations_per_second():
    """Of NumPy or JAX, whichever is faster."""
    import jax.numpy as jnp

    arrays = [module.ones((2000, 2000), "float32") for module in (jnp, np) for _ in range(8)]
    return 2 * 2000**3 / min(harness.timed(lambda a: np.asarray(a @ a), a)[0] for a in arrays)


def races(rounds):
    peak = harness.in_new_process(__file__, "peak")["peak"]
    for name, workload in WORKLOADS.items():
        # XLA takes a second for each step of a convolution inside a loop.
        slow = ("Keras on JAX, tuned", "Keras on TensorFlow, tuned with XLA") * (name == "conv")
        sides = {"ours": {}} | {peer: env for peer, env in PEERS.items() if peer not in slow}
        sides |= {"ours, no oneDNN": {"TF_ENABLE_ONEDNN_OPTS": "0"}} if name == "conv" else {}
        runs = harness.in_turns(__file__, name, sides, rounds)
        harness.require_same_loss(runs, slack=0.02)
        floor, ours = workload.operations() / peak, runs.pop("ours")
        without = runs.pop("ours, no oneDNN", None)
        yield Race(f"Steps: {name}", ours, runs, TARGETS.get(name, 1.2), floor)
        if without:
            yield Race(f"Steps: {name}, oneDNN off", without, runs, 1.2, floor)
        if name not in TARGETS:
            yield Race(
                f"Steps: {name}, default `fit`",
                ours,
                {"Keras on TensorFlow": runs["Keras on TensorFlow"]},
                1.5,
            )


if __name__ == "__main__" and sys.argv[2] == "peak":
    harness.report(peak=peak_operations_per_second())
elif __name__ == "__main__":
    harness.report(**harness.step_times(trainer(*sys.argv[2:]), WORKLOADS[sys.argv[2]].steps))
