"""The model tools, on models with several outputs and on data that run out."""

import keras
import numpy as np
import pytest
from helpers import regression

import keras_bookopt as bookopt
from keras_bookopt.model_tools.mask_ensemble import EnsemblePrediction


def two_outputs():
    inputs = keras.Input((4,))
    dropped = bookopt.layers.Dropout(keep_prob=0.5)(inputs)
    return keras.Model(inputs, {"dropped": dropped, "doubled": 2 * inputs})


def test_an_ensemble_prediction_is_nested_as_the_outputs_are():
    x, _ = regression(10)
    prediction = bookopt.predict_ensemble(two_outputs(), x, samples=30, batch_size=4)
    assert isinstance(prediction, EnsemblePrediction)
    np.testing.assert_allclose(prediction.mean["doubled"], 2 * x)
    np.testing.assert_array_equal(prediction.std["doubled"], 0)
    # An input that is kept in a share p of the masks has the variance p (1 - p) x^2.
    kept = prediction.mean["dropped"] / x
    expected = np.sqrt(kept * (1 - kept)) * abs(x)
    np.testing.assert_allclose(prediction.std["dropped"], expected, rtol=1e-5)


def test_a_generator_is_refused_where_several_passes_are_needed():
    x, _ = regression(10)
    model = keras.Sequential([keras.Input((4,)), bookopt.layers.BatchNorm()])
    with pytest.raises(ValueError, match="can be read only once"):
        bookopt.recompute_batch_norm(model, ((x,) for _ in range(3)))
