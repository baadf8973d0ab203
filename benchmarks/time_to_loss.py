"""Time to a loss beside the fastest peers, compilation included: python benchmarks/time_to_loss.py

A 2-32-32-1 tanh network fits sin(3a) cos(4b) + a b on 2,000 points in float64. Each round has its
own seed, and all sides start from that seed's weights. The peers need the `benchmarks` extra.
"""

import argparse
import time

import harness
import numpy as np

RACES = [("SSBroyden", "ssbroyden_optimistix", 1e-9), ("LBFGS", "scipy_lbfgsb", 1e-6)]
MAX_STEPS = 50_000


def problem(seed):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (2000, 2))
    y = np.sin(3 * x[:, :1]) * np.cos(4 * x[:, 1:]) + x[:, :1] * x[:, 1:]
    weights = []
    for shape in [(2, 32), (32, 32), (32, 1)]:
        weights += [rng.uniform(-1, 1, shape) * np.sqrt(6 / sum(shape)), np.zeros(shape[1])]
    return x, y, weights


def keras_model(weights):
    import keras

    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")
    hidden = [keras.layers.Dense(32, "tanh") for _ in range(2)]
    model = keras.Sequential([keras.Input((2,)), *hidden, keras.layers.Dense(1)])
    model.set_weights(weights)
    return model


def ours(name, x, y, weights, target):
    import keras_bookopt as bookopt

    model = keras_model(weights)

    def solve():
        model.compile(getattr(bookopt.optimizers, name)(target_loss=target), "mse")
        losses = bookopt.fit(model, x, y, epochs=MAX_STEPS, verbose=0).history["loss"]
        return losses[-1], int(model.optimizer.evaluations.numpy())

    return solve


def ssbroyden_optimistix(x, y, weights, target):
    """One compiled call that ends at the target, which is the quickest way to run it."""
    import jax.numpy as jnp
    import optimistix
    import ssbroyden_optimistix as peer

    class UntilTarget(peer.SSBroyden):
        def terminate(self, fn, y, args, options, state, tags):
            return (state.f_info.f <= target) & ~state.first_step, optimistix.RESULTS.successful

    def loss(w, data):
        hidden = jnp.tanh(jnp.tanh(data[0] @ w[0] + w[1]) @ w[2] + w[3])
        return jnp.mean((hidden @ w[4] + w[5] - data[1]) ** 2)

    data, start = (jnp.array(x), jnp.array(y)), [jnp.array(w) for w in weights]

    def solve():
        solver = UntilTarget(rtol=0.0, atol=0.0)
        found = optimistix.minimise(loss, solver, start, data, max_steps=MAX_STEPS, throw=False)
        return float(found.state.f_info.f), int(found.stats["num_steps"])

    return solve


def scipy_lbfgsb(x, y, weights, target):
    """With SciPy's default of 10 stored steps, and its tolerances off."""
    import scipy.optimize
    import tensorflow as tf

    model = keras_model(weights)

    @tf.function
    def value_and_gradient(flat):
        for variable, piece in zip(
            model.weights, tf.split(flat, [w.size for w in weights]), strict=True
        ):
            variable.assign(tf.reshape(piece, variable.shape))
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x) - y) ** 2)
        return loss, tf.concat([tf.reshape(g, [-1]) for g in tape.gradient(loss, model.weights)], 0)

    def stop(intermediate_result):
        if intermediate_result.fun <= target:
            raise StopIteration

    def solve():
        found = scipy.optimize.minimize(
            lambda flat: [t.numpy() for t in value_and_gradient(flat)],
            np.concatenate([w.ravel() for w in weights]),
            method="L-BFGS-B",
            jac=True,
            callback=stop,
            options={"ftol": 0, "gtol": 0, "maxiter": MAX_STEPS, "maxfun": MAX_STEPS},
        )
        return float(found.fun), found.nfev

    return solve


def measure(name, target, seed):
    arguments = (*problem(int(seed)), float(target))
    peers = {peer.__name__: peer for peer in (ssbroyden_optimistix, scipy_lbfgsb)}
    solve = peers[name](*arguments) if name in peers else ours(name, *arguments)
    began = time.perf_counter()
    loss, evaluations = solve()
    seconds = time.perf_counter() - began
    if loss > float(target):
        raise SystemExit(f"{name} stopped at a loss of {loss:.2g}.")
    harness.report(seconds=seconds, evaluations=evaluations)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return measure(*options.measure)
    print("Pairs are peer / ours.\n")
    harness.print_header("Ours", "Peer", "Loss", "Sooner by", "Seconds", "Evaluations")
    for name, peer, target in RACES:
        # One BLAS thread is SciPy's best setting here: more of them fight TensorFlow's.
        rounds = [
            [
                harness.in_new_process(__file__, side, target, seed, OPENBLAS_NUM_THREADS="1")
                for side in (peer, name)
            ]
            for seed in range(options.rounds)
        ]
        sides = list(zip(*rounds, strict=True))
        pairs = harness.pairs(sides, {"seconds": ".1f", "evaluations": ",.0f"})
        harness.print_row(name, peer, target, harness.ratio(*sides, "seconds"), *pairs)


if __name__ == "__main__":
    main()
