"""Time to a loss, compilation included, from the same weights in float64. `run.py` runs this.

The regression fits sin(3a) cos(4b) + a b on 2,000 points with a 2-32-32-1 tanh network. Poisson is
the shipped recipe's problem on a 2-20-20-1 one, until its relative L2 error is low enough.
"""

import runpy
import sys
import time
from pathlib import Path

import harness
import numpy as np
from harness import Race

MAX_STEPS = 50_000
PATIENCE = 40
CHECK_EVERY = 50
GLUED = "L-BFGS-B on a `tf.function`"

# A title, the problem, the goal, our optimizer, its peers and the target.
RACES = [
    (
        "Loss 1e-9 on the regression",
        "regression",
        1e-9,
        "SSBroyden",
        ["ssbroyden-optimistix", "optimistix LM"],
        4,
    ),
    (
        "Error 1e-5 on Poisson",
        "poisson",
        1e-5,
        "SSBroyden",
        ["ssbroyden-optimistix", "optimistix LM"],
        4,
    ),
    (
        "`LBFGS` to 1e-6",
        "regression",
        1e-6,
        "LBFGS",
        ["optax L-BFGS", "SciPy L-BFGS-B", "PyTorch L-BFGS"],
        1.5,
    ),
    (
        "`LevenbergMarquardt` to 1e-7",
        "regression",
        1e-7,
        "LevenbergMarquardt",
        ["optimistix LM", "SciPy TRF"],
        1.5,
    ),
    ("`LBFGS` to 1e-6, as Keras users do it", "regression", 1e-6, "LBFGS", [GLUED], 2),
]


class Problem:
    def __init__(self, name, goal):
        self.name, self.goal = name, goal
        rng = np.random.default_rng(0)
        self.width = width = 32 if name == "regression" else 20
        self.weights = []
        for shape in [(2, width), (width, width), (width, 1)]:
            self.weights += [
                rng.uniform(-1, 1, shape) * np.sqrt(6 / sum(shape)),
                np.zeros(shape[1]),
            ]
        self.x = (
            rng.uniform(-1, 1, (2000, 2)) if name == "regression" else rng.uniform(size=(1000, 2))
        )
        a, b = self.x[:, :1], self.x[:, 1:]
        self.y = (
            np.sin(3 * a) * np.cos(4 * b) + a * b
            if name == "regression"
            else -2 * np.pi**2 * exact(self.x)
        )
        along = np.linspace(0, 1, 50)
        sides = [np.c_[along, along * 0 + side] for side in (0, 1)]
        self.edge = np.concatenate(sides + [side[:, ::-1] for side in sides])
        self.grid = np.stack(np.meshgrid(along, along), axis=-1).reshape(-1, 2)

    def network(self, w, x, tanh=np.tanh):
        x = x if self.name == "regression" else 2 * x - 1
        return tanh(tanh(x @ w[0] + w[1]) @ w[2] + w[3]) @ w[4] + w[5]

    def score(self, w):
        """By NumPy, so that every side is judged alike."""
        w = [np.asarray(piece) for piece in w]
        if self.name == "regression":
            return float(np.mean((self.network(w, self.x) - self.y) ** 2))
        truth = exact(self.grid)
        return float(np.linalg.norm(self.network(w, self.grid) - truth) / np.linalg.norm(truth))

    def pieces(self, flat):
        ends = np.cumsum([w.size for w in self.weights])
        return [
            flat[end - w.size : end].reshape(w.shape)
            for w, end in zip(self.weights, ends, strict=True)
        ]

    def flat(self):
        return np.concatenate([w.ravel() for w in self.weights])


def exact(x):
    return np.sin(np.pi * x[:, :1]) * np.sin(np.pi * x[:, 1:])


def ours(p, name):
    import keras

    import keras_bookopt as bookopt
    from keras_bookopt.training.callback_needs import Resampler

    bookopt.use_float64()
    scaling = [keras.layers.Rescaling(2, -1)] * (p.name == "poisson")
    hidden = [keras.layers.Dense(p.width, "tanh") for _ in range(2)]
    model = keras.Sequential([keras.Input((2,)), *scaling, *hidden, keras.layers.Dense(1)])
    model.set_weights(p.weights)
    optimizer = getattr(bookopt.optimizers, name)
    if p.name == "regression":
        yield None
        model.compile(optimizer(target_loss=p.goal), "mse")
        bookopt.fit(model, p.x, p.y, epochs=MAX_STEPS, verbose=0)
        yield model.get_weights()
        return
    residuals = runpy.run_path(str(Path(__file__).parents[1] / "recipes/poisson.py"))["residuals"]
    points = [keras.ops.convert_to_tensor(array) for array in (p.x, p.y, p.edge)]

    def check(step):
        stopper.model.stop_training = p.score(model.get_weights()) <= p.goal

    stopper, options = Resampler(CHECK_EVERY, check), {"weights": {"boundary": 1000}}
    yield None
    bookopt.least_squares(
        lambda: residuals(model, *points),
        model.weights,
        optimizer(),
        MAX_STEPS,
        callbacks=[stopper],
        **options,
    )
    yield model.get_weights()


def jax_residuals(p):
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)

    def residuals(w, _=None):
        u = lambda x: p.network(w, x, jnp.tanh)  # noqa: E731
        if p.name == "regression":
            return (u(p.x) - p.y).ravel() / np.sqrt(len(p.x))

        def second(axis):
            along = np.broadcast_to(np.eye(2)[axis], p.x.shape)
            return jax.jvp(lambda x: jax.jvp(u, (x,), (along,))[1], (p.x,), (along,))[1]

        inside = (second(0) + second(1) - p.y) / np.sqrt(len(p.x))
        return jnp.concatenate([inside, u(p.edge) * np.sqrt(1000 / len(p.edge))]).ravel()

    return residuals, lambda w, _=None: jnp.sum(residuals(w) ** 2)


def on_optimistix(p, name):
    """Compiled stretches of steps, with the solver's state carried between them."""
    import equinox
    import jax
    import lineax
    import optimistix
    import ssbroyden_optimistix

    residuals, loss = jax_residuals(p)
    if name == "optimistix LM":
        solver = optimistix.LevenbergMarquardt(0.0, 0.0, linear_solver=lineax.QR())
        function, count = residuals, 1
    else:
        solver, function, count = ssbroyden_optimistix.SSBroyden(0.0, 0.0), loss, CHECK_EVERY
    w = jax.numpy.asarray(p.flat())
    yield None
    given = equinox.filter_closure_convert(
        lambda flat, _: (function(p.pieces(flat)), None), w, None
    )
    common = {"args": None, "options": {}, "tags": frozenset()}
    state = solver.init(given, w, f_struct=given.out_struct[0], aux_struct=None, **common)

    @equinox.filter_jit
    def advance(w, state):
        moving, fixed = equinox.partition(state, equinox.is_array)

        def step(_, carried):
            w, state, _ = solver.step(
                given, carried[0], state=equinox.combine(carried[1], fixed), **common
            )
            return w, equinox.filter(state, equinox.is_array)

        w, moving = jax.lax.fori_loop(0, count, step, (w, moving))
        return w, equinox.combine(moving, fixed)

    while True:
        w, state = advance(w, state)
        yield p.pieces(w)


def on_optax(p, name):
    import jax
    import optax

    loss = jax_residuals(p)[1]
    solver, of_flat = optax.lbfgs(memory_size=100), lambda flat: loss(p.pieces(flat))

    def step(_, carried):
        w, state = carried
        value, gradient = optax.value_and_grad_from_state(of_flat)(w, state=state)
        change, state = solver.update(
            gradient, state, w, value=value, grad=gradient, value_fn=of_flat
        )
        return w + change, state

    w = jax.numpy.asarray(p.flat())
    yield None
    carried = w, solver.init(w)
    advance = jax.jit(lambda carried: jax.lax.fori_loop(0, CHECK_EVERY, step, carried))
    while True:
        carried = advance(carried)
        yield p.pieces(carried[0])


def on_scipy(p, name):
    """With derivatives from JAX, which are quicker than TensorFlow's."""
    import jax
    import scipy.optimize

    residuals, loss = jax_residuals(p)

    def stop(intermediate_result):
        value = 2 * intermediate_result.cost if name == "SciPy TRF" else intermediate_result.fun
        if value <= p.goal or time.perf_counter() > deadline:
            raise StopIteration

    def of_row(flat, x):
        return p.network(p.pieces(flat), x, jax.numpy.tanh)[0] / np.sqrt(len(p.x))

    yield None
    deadline = time.perf_counter() + PATIENCE
    if name == "SciPy TRF":
        rows = jax.jit(lambda flat: jax.vmap(jax.grad(of_row), (None, 0))(flat, p.x))
        values, off = jax.jit(lambda flat: residuals(p.pieces(flat))), {"ftol": None, "gtol": None}
        found = scipy.optimize.least_squares(
            values, p.flat(), lambda w: np.array(rows(w)), xtol=1e-15, callback=stop, **off
        )
    else:
        both = jax.jit(jax.value_and_grad(lambda flat: loss(p.pieces(flat))))
        options = {"ftol": 0, "gtol": 0, "maxiter": MAX_STEPS, "maxfun": MAX_STEPS, "maxcor": 50}
        found = scipy.optimize.minimize(
            both, p.flat(), method="L-BFGS-B", jac=True, callback=stop, options=options
        )
    yield p.pieces(found.x)


def on_tf_function(p, name):
    """SciPy with its default of 10 stored steps, and its tolerances off."""
    import scipy.optimize
    import tensorflow as tf

    @tf.function
    def both(flat):
        with tf.GradientTape() as tape:
            tape.watch(flat)
            parts = zip(tf.split(flat, [w.size for w in p.weights]), p.weights, strict=True)
            w = [tf.reshape(part, like.shape) for part, like in parts]
            loss = tf.reduce_mean((p.network(w, tf.constant(p.x), tf.tanh) - p.y) ** 2)
        return loss, tape.gradient(loss, flat)

    def stop(intermediate_result):
        if intermediate_result.fun <= p.goal or time.perf_counter() > deadline:
            raise StopIteration

    yield None
    deadline = time.perf_counter() + PATIENCE
    options = {"ftol": 0, "gtol": 0, "maxiter": MAX_STEPS, "maxfun": MAX_STEPS}
    found = scipy.optimize.minimize(
        lambda flat: [t.numpy() for t in both(flat)],
        p.flat(),
        method="L-BFGS-B",
        jac=True,
        callback=stop,
        options=options,
    )
    yield p.pieces(found.x)


def on_torch(p, name):
    import torch

    w = [torch.tensor(piece, requires_grad=True) for piece in p.weights]
    x, y = torch.tensor(p.x), torch.tensor(p.y)
    solver = torch.optim.LBFGS(w, 1, CHECK_EVERY, None, 0, 0, 100, "strong_wolfe")

    def closure():
        solver.zero_grad()
        # PyTorch drops curvature below a fixed threshold, so the loss is scaled up.
        loss = 1e6 * torch.mean((p.network(w, x, torch.tanh) - y) ** 2)
        loss.backward()
        return loss

    yield None
    while True:
        solver.step(closure)
        yield [piece.detach() for piece in w]


def measure(problem, goal, side):
    """Each contestant yields once when it is set up, and then its weights as it goes."""
    p = Problem(problem, float(goal))
    runners = {
        "optimistix": on_optimistix,
        "optax": on_optax,
        "SciPy": on_scipy,
        "PyTorch": on_torch,
        GLUED: on_tf_function,
    }
    progress = next((run for word, run in runners.items() if word in side), ours)(p, side)
    next(progress)
    began = time.perf_counter()
    for weights in progress:
        seconds, score = time.perf_counter() - began, p.score(weights)
        if score <= p.goal or seconds > PATIENCE:
            break
    harness.report(seconds=[seconds], loss=score, unfinished=not score <= p.goal * 1.001)


def races(rounds):
    for title, problem, goal, own, peers, target in RACES:
        # One BLAS thread is SciPy's best for L-BFGS-B: more of them fight those of the gradient.
        sides = {
            side: {"OPENBLAS_NUM_THREADS": "1"} if "BFGS-B" in side else {}
            for side in (own, *peers)
        }
        runs = harness.in_turns(__file__, f"{problem} {goal}", sides, rounds)
        if any(run["unfinished"] for run in runs[own]):
            raise SystemExit(f"{own} did not reach the goal: {runs[own]}")
        yield Race(title, runs.pop(own), runs, target)


if __name__ == "__main__":
    measure(*sys.argv[2].split(), sys.argv[3])
