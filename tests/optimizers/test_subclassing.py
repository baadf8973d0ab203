"""What a subclass of one of our optimizers may override, and what every optimizer must state."""

import inspect

import keras
import numpy as np
import pytest
from helpers import FIRST_ORDER, SECOND_ORDER, regression
from keras import ops
from printed_rules import RULES, iterates

import keras_bookopt as bookopt
from keras_bookopt.optimizers import BFGS, SGD, Adam
from keras_bookopt.optimizers.second_order.line_search import LineSearchOptimizer


@pytest.mark.parametrize(
    "hook", ["update_step", "assign_sub", "learning_rate", "_clip_gradients", "_apply_weight_decay"]
)
@pytest.mark.parametrize(("base", "way_out"), [(Adam, "`rule`"), (BFGS, "`direction`")])
def test_overriding_a_hook_that_is_never_called_is_refused(base, way_out, hook):
    mixin = type("Mixin", (), {hook: lambda self, *arguments: None})
    with pytest.raises(TypeError, match=f"Mine overrides `{hook}`.*{way_out}"):
        type("Mine", (mixin, base), {})()


def test_replacing_a_hook_on_one_object_is_refused():
    optimizer = SGD()
    optimizer.update_step = lambda *arguments: None
    with pytest.raises(TypeError, match="overrides `update_step`"):
        optimizer.apply([ops.ones(())], [keras.Variable(0.0)])


@pytest.mark.parametrize("name", [name for name in RULES if "Nesterov" not in name])
def test_update_step_applies_the_rule_with_the_given_learning_rate(name):
    w, g = keras.Variable(np.ones(2), dtype="float64"), np.array([3.0, -0.5])
    optimizer = getattr(bookopt.optimizers, name)(clipvalue=0.1)
    optimizer.build([w])
    optimizer.update_step(ops.convert_to_tensor(g), w, 0.3)
    (expected,) = iterates(name, lambda _: g, np.ones(2), 1, learning_rate=0.3)
    np.testing.assert_allclose(w.numpy(), expected, rtol=1e-13)
    assert optimizer.iterations.numpy() == 0


def test_update_step_of_a_second_order_optimizer_names_the_way_out():
    with pytest.raises(ValueError, match="`update_step` gives it only gradients.*minimize"):
        BFGS().update_step(ops.ones(()), keras.Variable(0.0), 0.1)


def test_a_rule_must_return_a_tuple():
    class Careless(SGD):
        def rule(self, g, *, lr):
            return -lr * g

    with pytest.raises(TypeError, match="Careless.rule must return a tuple"):
        Careless().apply([ops.ones((1, 2))], [keras.Variable(np.zeros((1, 2), "float32"))])


def test_a_direction_is_all_that_a_second_order_optimizer_needs():
    class SteepestDescent(LineSearchOptimizer):
        def direction(self, context):
            return -context.start.g

    w = keras.Variable([3.0, -2.0])
    result = bookopt.minimize(
        lambda: ops.sum((w - 1) ** 2 * [1.0, 3.0]), [w], SteepestDescent(), jit_compile=False
    )
    assert result.status == "converged"
    np.testing.assert_allclose(w.numpy(), 1, atol=1e-5)


@pytest.mark.parametrize("kind", FIRST_ORDER + SECOND_ORDER)
def test_each_argument_is_in_the_signature_the_docstring_and_the_config(kind):
    arguments = set(inspect.signature(kind.__init__).parameters) - {"self", "kwargs"}
    common = set(keras.optimizers.Optimizer(0.1).get_config())
    assert set(kind().get_config()) - common == arguments - common
    assert [name for name in arguments if f"{name}: " not in kind.__doc__] == []


def test_each_first_order_optimizer_has_a_printed_rule():
    assert {kind.__name__ for kind in FIRST_ORDER} == set(RULES)


def test_stock_fit_builds_for_a_float64_layer_while_floatx_is_float32():
    x, y = (array.astype("float64") for array in regression(8))
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones", dtype="float64")
    model = keras.Sequential([keras.Input((4,), dtype="float64"), layer])
    model.compile(Adam(0.1), keras.losses.MeanSquaredError(dtype="float64"))
    model.fit(x, y, epochs=3, verbose=0)
    assert model.optimizer.learning_rate.numpy() == 0.1
    expected = iterates(
        "Adam", lambda w: x.T @ (x @ w - y) / 4, np.ones((4, 1)), 3, learning_rate=0.1
    )
    # Keras converts the data and the loss through floatx.
    np.testing.assert_allclose(layer.kernel.numpy(), expected[-1], rtol=1e-6)
