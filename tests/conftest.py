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


# With `--lowest-versions`, these files run whole, and of the others the tests marked `internals`.
ON_LOWEST_VERSIONS = (
    "test_fit.py",
    "test_fit_callbacks.py",
    "test_first_order_in_keras.py",
    "test_checkpoints.py",
    "test_cli.py",
    "test_tables.py",
    "test_recipe_reading.py",
)


def pytest_addoption(parser):
    parser.addoption(
        "--lowest-versions", action="store_true", help="Run what `tox -e oldest` does."
    )


def pytest_collection_modifyitems(config, items):
    if config.getoption("--lowest-versions"):
        items[:] = [
            item
            for item in items
            if item.path.name in ON_LOWEST_VERSIONS or item.get_closest_marker("internals")
        ]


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
