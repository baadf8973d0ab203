import gc
import os
import signal

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import hypothesis
import keras
import pytest

import keras_bookopt as bookopt

if keras.config.backend() == "tensorflow":
    # Four logical CPUs for the tests of replicas. This must precede TensorFlow's first operation.
    bookopt.backend.devices.create_strategy("mirrored", devices=4)

# A shell's background job ignores Ctrl-C, and so would the processes that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)

hypothesis.settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=25, database=None
)
hypothesis.settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _fresh_keras():
    keras.utils.set_random_seed(0)
    yield
    keras.config.set_floatx("float32")
    keras.config.set_dtype_policy("float32")
    # Traced graphs are millions of objects, which each later collection would walk again.
    gc.freeze()


@pytest.fixture
def float64():
    bookopt.use_float64()


@pytest.fixture(scope="session")
def two_replicas():
    return bookopt.backend.devices.create_strategy("mirrored", devices=2)
