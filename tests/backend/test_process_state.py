"""A call changes nothing outside its arguments. These tests run on both backends."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
from helpers import network, python, regression

import keras_bookopt as bookopt
from keras_bookopt.compat import access

WATCHER = """
import inspect, json, os, sys, tempfile, warnings
import keras, numpy as np

def job(fit, optimizer, watch):
    class Watch(keras.layers.Layer):
        def call(self, x):
            watch()
            return keras.ops.tanh(x)
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3), Watch()])
    model.compile(optimizer, "mse")
    callback = keras.callbacks.LambdaCallback(on_epoch_end=lambda *given: watch())
    fit(model, np.ones((8, 2)), np.ones((8, 3)), 4, verbose=0, callbacks=[callback])

def state():
    found = {("environ", name): value for name, value in os.environ.items()}
    found["floatx", ""], found["warnings", ""] = keras.config.floatx(), warnings.showwarning
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in ("keras", "tensorflow", "jax") and inspect.ismodule(module):
            for key, value in list(vars(module).items()):
                if callable(value) and not key.startswith("__"):
                    found[name, key] = value
                if isinstance(value, type) and value.__module__ == name:
                    members = vars(value).items()
                    found |= {(name, key, k): v for k, v in members if hasattr(v, "__get__")}
    return found

# Keras and its backend set some things up at their own first use.
job(keras.Model.fit, keras.optimizers.Adam(), lambda: None)
before, changed = state(), set()

def watch():
    now = state()
    changed.update(str(key) for key in before if key in now and now[key] != before[key])
    changed.update(str(key) for key in now.keys() - before.keys() if key[0] == "environ")

import keras_bookopt as bookopt
loaded = sorted(name for name in sys.modules if name.startswith("keras_bookopt."))
watch()
for optimizer in (bookopt.optimizers.Adam(), bookopt.optimizers.LBFGS()):
    job(bookopt.fit, optimizer, watch)
watch()
print(json.dumps({"changed": sorted(changed), "loaded": loaded}))
"""


@pytest.fixture(scope="module")
def watched():
    done = python("-c", WATCHER)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_no_function_class_or_environment_variable_is_replaced(watched):
    assert watched["changed"] == []


def test_the_import_loads_only_what_models_and_fit_need(watched):
    folders = {name.split(".")[1] for name in watched["loaded"]}
    assert not folders & {"commands", "recipe", "data", "diagnostics"}
    assert {"optimizers", "layers", "training"} <= folders


def test_a_saved_model_loads_when_keras_has_moved_its_private_modules(tmp_path):
    model = network(bookopt.optimizers.Adam(), bookopt.layers.BatchNorm())
    model.save(tmp_path / "model.keras")
    script = """
import sys, keras, numpy as np
for name in [name for name in sys.modules if "data_adapters" in name or "masking" in name]:
    sys.modules[name] = None
import keras_bookopt as bookopt
model = keras.saving.load_model("model.keras")
print(model(np.ones((2, 4))).shape[1])
try:
    bookopt.fit(model, np.ones((2, 4)), np.ones(2))
except bookopt.UnsupportedVersionError as error:
    print(error)
"""
    width, message = python("-c", script, cwd=tmp_path).stdout.splitlines()
    assert width == "1"
    assert "private name `keras.src.trainers.data_adapters" in message


def test_a_private_attribute_that_has_gone_is_never_added_in_silence():
    layer = keras.layers.Dense(1)
    with pytest.raises(bookopt.UnsupportedVersionError, match="Dense._gone"):
        access.set_private(layer, "_gone", 1)
    with pytest.raises(bookopt.UnsupportedVersionError), access.overriding(layer, "_gone", 1):
        pass
    assert "_gone" not in vars(layer)


@pytest.mark.parametrize("optimizer", [bookopt.optimizers.SGD, bookopt.optimizers.LBFGS])
def test_another_thread_keeps_its_assignment_while_a_step_is_traced(optimizer):
    other = keras.Variable(0.0)

    class Interrupted(keras.layers.Layer):
        calls = 0

        def call(self, x):
            self.calls += 1
            thread = threading.Thread(target=lambda: other.assign(other.numpy() + 1))
            thread.start()
            thread.join()
            return x

    layer = Interrupted()
    bookopt.fit(network(optimizer(), layer), *regression(), verbose=0)
    assert other.numpy() == layer.calls > 0


def test_threads_train_side_by_side_with_the_bits_that_each_gets_alone():
    bookopt.backend.devices.enable_float64()

    def model_in(dtype):
        def dense(units, activation):
            start = keras.initializers.GlorotUniform(seed=units)
            return keras.layers.Dense(units, activation, kernel_initializer=start, dtype=dtype)

        noise = bookopt.layers.Dropout(keep_prob=0.8, seed=1, dtype=dtype)
        model = keras.Sequential(
            [keras.Input((4,), dtype=dtype), dense(8, "tanh"), noise, dense(1, None)]
        )
        model.compile(bookopt.optimizers.Adam(0.01), keras.losses.MeanSquaredError(dtype=dtype))
        bookopt.fit(model, *regression(), 8, 20, seed=0, verbose=0)
        return model.get_weights()

    def function_in(dtype):
        w = keras.Variable([0.5, 1.0], dtype=dtype)
        bookopt.minimize(lambda: keras.ops.sum((keras.ops.tanh(w) - 0.25) ** 2), [w], steps=4)
        return [w.numpy()]

    jobs = [(model_in, "float32"), (model_in, "float64"), (function_in, "float64")]
    with ThreadPoolExecutor(len(jobs)) as pool:
        together = list(pool.map(lambda job: job[0](job[1]), jobs))
    assert [weights[0].dtype for weights in together] == [dtype for _, dtype in jobs]
    np.testing.assert_equal(together, [function(dtype) for function, dtype in jobs])
