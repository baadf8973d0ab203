"""Callbacks, progress and Polyak averaging in `bookopt.fit`."""

import keras
import numpy as np
import pytest
from helpers import assert_same_weights, network, regression

import keras_bookopt as bookopt
from keras_bookopt.optimizers import SGD, Adam


def recorder():
    events = []
    callback = keras.callbacks.Callback()
    for hook in dir(callback):
        if hook.startswith(("on_train", "on_test", "on_epoch")):

            def record(*args, hook=hook, **kwargs):
                logs = [a for a in (*args, *kwargs.values()) if isinstance(a, dict)]
                index = [a for a in args if isinstance(a, int)]
                events.append((hook, index, {k: round(v, 4) for d in logs for k, v in d.items()}))

            setattr(callback, hook, record)
    return callback, events


@pytest.mark.parametrize("batch_size", [16, 64])
def test_callbacks_hear_what_keras_would_tell_them(batch_size):
    heard = []
    for fit in (bookopt.fit, keras.Model.fit):
        callback, events = recorder()
        options = {"validation_split": 0.4, "epochs": 2, "shuffle": False, "verbose": 0}
        fit(network(SGD()), *regression(), batch_size, callbacks=[callback], **options)
        heard.append(events)
    assert heard[0] == heard[1]


def test_a_callback_can_stop_training_mid_epoch():
    model = network(SGD())

    def stop(batch, logs):
        model.stop_training = batch == 2

    callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=stop)]
    history = bookopt.fit(model, *regression(), 5, epochs=3, callbacks=callbacks, verbose=0)
    assert (history.status, history.epoch) == ("early_stopped", [0])
    assert model.optimizer.iterations.numpy() == 3


def test_stock_callbacks_act_between_full_batch_epochs(tmp_path):
    model = network(SGD(0.1))
    callbacks = [
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: 0.1 * (epoch < 2)),
        keras.callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras"),
    ]
    history = bookopt.fit(model, *regression(8), epochs=3, callbacks=callbacks, verbose=0)
    np.testing.assert_allclose(history.history["learning_rate"], [0.1, 0.1, 0])
    assert_same_weights(model, keras.saving.load_model(tmp_path / "2.keras"), atol=0)


def test_a_schedule_with_a_plateau_callback_is_refused_before_training():
    model = network(Adam(bookopt.schedules.LinearDecay(0.1, 10)))
    with pytest.raises(ValueError, match="ReduceLROnPlateau.*LinearDecay"):
        bookopt.fit(model, *regression(), callbacks=[keras.callbacks.ReduceLROnPlateau()])
    assert model.optimizer.iterations.numpy() == 0


@pytest.mark.parametrize("batch_size", [10, 50])
def test_progress_shows_each_epoch(batch_size, capsys):
    bookopt.fit(network(SGD()), *regression(), batch_size, 2, validation_data=regression(5))
    shown = capsys.readouterr().out
    assert "Epoch 2/2" in shown
    assert shown.count("val_loss") == 2


@pytest.mark.parametrize("kind", [SGD, keras.optimizers.SGD])
def test_validation_sees_the_averaged_weights_that_are_returned(kind):
    ours, stock = (network(kind(0.1, use_ema=True, ema_momentum=0.9)) for _ in range(2))
    validation = regression(20, seed=1)
    options = {"batch_size": 10, "epochs": 3, "shuffle": False, "verbose": 0}
    history = bookopt.fit(ours, *regression(), validation_data=validation, **options)
    stock.fit(*regression(), **options)
    assert_same_weights(ours, stock)
    assert history.history["val_loss"][-1] == pytest.approx(ours.evaluate(*validation, verbose=0))


def test_a_callback_can_freeze_a_layer():
    model, kernels = network(SGD()), []

    def freeze(epoch, logs):
        kernels.append(model.layers[0].kernel.numpy())
        model.layers[0].trainable = False

    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=freeze)]
    bookopt.fit(model, *regression(), epochs=2, callbacks=callbacks, verbose=0)
    np.testing.assert_array_equal(*kernels)
