"""A workload in plain JAX with optax. An epoch is one compiled scan, unless it has convolutions."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from workloads import Workload


def weights_of(layer, shape, rng):
    def glorot(*sizes):
        limit = np.sqrt(6 / (np.prod(sizes[:-2]) * sum(sizes[-2:])))
        return rng.uniform(-limit, limit, sizes)

    match layer:
        case ("dense", units):
            return [glorot(shape[0], units), np.zeros(units)]
        case ("conv", filters):
            return [glorot(3, 3, shape[2], filters), np.zeros(filters)]
        case ("batch_norm",):
            return [np.ones(shape[-1]), np.zeros(shape[-1])]
        case ("lstm", units):
            bias = np.repeat([0.0, 1, 0, 0], units)
            return [glorot(shape[1], 4 * units), glorot(units, 4 * units), bias]
        case ("embedding", rows, width):
            return [rng.uniform(-0.05, 0.05, (rows, width))]
    return []


def lstm(x, kernel, recurrent, bias):
    def step(state, z):
        i, f, g, o = jnp.split(z + state[0] @ recurrent, 4, axis=1)
        c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
        return (jax.nn.sigmoid(o) * jnp.tanh(c), c), None

    zero = jnp.zeros((len(x), len(recurrent)))
    return jax.lax.scan(step, (zero, zero), x.swapaxes(0, 1) @ kernel + bias)[0][0]


def apply(layer, w, x, key):
    """Batch norm keeps no moving averages here, which spares this side a little work."""
    match layer:
        case ("dense", _):
            return x @ w[0] + w[1]
        case ("conv", _):
            axes = ("NHWC", "HWIO", "NHWC")
            return (
                jax.lax.conv_general_dilated(x, w[0], (1, 1), "VALID", dimension_numbers=axes)
                + w[1]
            )
        case ("batch_norm",):
            return jax.nn.standardize(x, tuple(range(x.ndim - 1))) * w[0] + w[1]
        case ("dropout", keep):
            return jnp.where(jax.random.bernoulli(key, keep, x.shape), x / keep, 0)
        case ("pool",):
            return jax.lax.reduce_window(
                x, -jnp.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID"
            )
        case ("lstm", _):
            return lstm(x, *w)
        case ("embedding", *_):
            return w[0][x]
    return jax.nn.relu(x) if layer == ("relu",) else x.reshape(len(x), -1)


def trainer(workload: Workload) -> Callable[[int], float]:
    rng, layers, adam = np.random.default_rng(0), workload.layers(), optax.adam(1e-3)
    data = jax.tree.map(jnp.asarray, workload.data())
    weights = jax.tree.map(jnp.float32, [weights_of(*pair, rng) for pair in layers])
    state = weights, adam.init(weights), jax.random.key(0)

    def loss_of(weights, x, y, keys):
        for (layer, _), w, key in zip(layers, weights, keys, strict=True):
            x = apply(layer, w, x, key)
        if workload.classes:
            return optax.softmax_cross_entropy_with_integer_labels(x, y).mean()
        return jnp.mean((x - y) ** 2)

    def step(state, rows, data):
        weights, slots, key = state
        key, *keys = (
            jax.random.split(key, len(layers) + 1)
            if ("dropout", 0.5) in workload.hidden
            else [key] * (len(layers) + 1)
        )
        loss, gradients = jax.value_and_grad(loss_of)(weights, data[0][rows], data[1][rows], keys)
        changes, slots = adam.update(gradients, slots)
        return (optax.apply_updates(weights, changes), slots, key), loss

    one = jax.jit(step, donate_argnums=0)
    many = jax.jit(
        lambda s, table, d: jax.lax.scan(lambda s, r: step(s, r, d), s, table), donate_argnums=0
    )

    def train(epochs: int) -> float:
        nonlocal state
        for _ in range(epochs):
            table, losses = rng.permutation(workload.rows).reshape(workload.steps, -1), []
            if len(workload.shape) < 3:
                state, losses = many(state, table, data)
            for rows in table if len(workload.shape) == 3 else ():
                state, loss = one(state, rows, data)
                losses.append(loss)
        return float(np.mean(losses))

    return train
