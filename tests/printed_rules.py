"""The first-order rules as their sources print them, in NumPy.

Each takes the gradient as a function of the weights, so that Nesterov's forms can look ahead,
and yields the weights after each update. `lr` and `a` are functions of t, which starts at 1.
"""

import itertools

import numpy as np


def sgd(grad, w, lr):
    for t in itertools.count(1):
        w = w - lr(t) * grad(w)
        yield w


def momentum(grad, w, lr, a):
    v = 0
    for t in itertools.count(1):
        v = a(t) * v - lr(t) * grad(w)
        w = w + v
        yield w


def averaged_momentum(grad, w, lr, a):
    v = 0
    for t in itertools.count(1):
        v = a(t) * v + (1 - a(t)) * grad(w)
        w = w - lr(t) * v
        yield w


def nesterov(grad, w, lr, a):
    v = 0
    for t in itertools.count(1):
        v = a(t) * v - lr(t) * grad(w + a(t) * v)
        w = w + v
        yield w


def adagrad(grad, w, lr, epsilon):
    r = 0
    for t in itertools.count(1):
        g = grad(w)
        r = r + g * g
        w = w - lr(t) / (epsilon + np.sqrt(r)) * g
        yield w


def rmsprop(grad, w, lr, rho, epsilon):
    r = 0
    for t in itertools.count(1):
        g = grad(w)
        r = rho * r + (1 - rho) * g * g
        w = w - lr(t) / np.sqrt(epsilon + r) * g
        yield w


def rmsprop_nesterov(grad, w, lr, a, rho, epsilon):
    r = v = 0
    for t in itertools.count(1):
        g = grad(w + a(t) * v)
        r = rho * r + (1 - rho) * g * g
        v = a(t) * v - lr(t) / np.sqrt(r + epsilon) * g
        w = w + v
        yield w


def adam(grad, w, lr, beta_1, beta_2, epsilon):
    s = r = 0
    for t in itertools.count(1):
        g = grad(w)
        s = beta_1 * s + (1 - beta_1) * g
        r = beta_2 * r + (1 - beta_2) * g * g
        w = w - lr(t) * (s / (1 - beta_1**t)) / (np.sqrt(r / (1 - beta_2**t)) + epsilon)
        yield w


def adamax(grad, w, lr, beta_1, beta_2, epsilon):
    s = u = 0
    for t in itertools.count(1):
        g = grad(w)
        s = beta_1 * s + (1 - beta_1) * g
        u = np.maximum(beta_2 * u, abs(g))
        w = w - lr(t) * s / ((1 - beta_1**t) * (u + epsilon))
        yield w


def nadam(grad, w, lr, beta_1, beta_2, epsilon):
    def m(t):
        return beta_1 * (1 - 0.5 * 0.96 ** (0.004 * t))

    def product(t):
        return np.prod([m(i) for i in range(1, t + 1)])

    s = r = 0
    for t in itertools.count(1):
        g = grad(w)
        s = beta_1 * s + (1 - beta_1) * g
        r = beta_2 * r + (1 - beta_2) * g * g
        ahead = m(t + 1) * s / (1 - product(t + 1)) + (1 - m(t)) * g / (1 - product(t))
        w = w - lr(t) * ahead / (np.sqrt(r / (1 - beta_2**t)) + epsilon)
        yield w


_ADAM = {"beta_1": 0.9, "beta_2": 0.999, "epsilon": 1e-8}

# Each class's rule and the defaults that it must have.
RULES = {
    "SGD": (sgd, {"learning_rate": 0.01}),
    "Momentum": (momentum, {"learning_rate": 0.01, "momentum": 0.9}),
    "AveragedMomentum": (averaged_momentum, {"learning_rate": 0.01, "momentum": 0.9}),
    "Nesterov": (nesterov, {"learning_rate": 0.01, "momentum": 0.9}),
    "AdaGrad": (adagrad, {"learning_rate": 0.01, "epsilon": 1e-7}),
    "RMSProp": (rmsprop, {"learning_rate": 0.001, "rho": 0.9, "epsilon": 1e-6}),
    "RMSPropNesterov": (
        rmsprop_nesterov,
        {"learning_rate": 0.001, "rho": 0.9, "momentum": 0.9, "epsilon": 1e-6},
    ),
    "Adam": (adam, {"learning_rate": 0.001, **_ADAM}),
    "Adamax": (adamax, {"learning_rate": 0.002, **_ADAM}),
    "Nadam": (nadam, {"learning_rate": 0.002, **_ADAM}),
}


def iterates(name, grad, w, steps, **settings):
    rule, defaults = RULES[name]
    settings = defaults | settings
    for key, symbol in (("learning_rate", "lr"), ("momentum", "a")):
        if key in settings:
            value = settings.pop(key)
            settings[symbol] = value if callable(value) else lambda t, value=value: value
    return np.array(list(itertools.islice(rule(grad, w, **settings), steps)))
