import keras
import numpy as np
import pytest
from helpers import assert_same_weights, classification, network, regression

import keras_bookopt as bookopt
from keras_bookopt.callbacks import EarlyStopping
from keras_bookopt.optimizers import Adam, Momentum

both_fits = pytest.mark.parametrize("fit", [bookopt.fit, keras.Model.fit])


class Scripted(keras.callbacks.Callback):
    """Puts given values in the logs, and notes the variables of each epoch."""

    def __init__(self, **logs):
        super().__init__()
        self.logs, self.seen = logs, {}

    def on_epoch_end(self, epoch, logs=None):
        logs |= {name: values[epoch] for name, values in self.logs.items()}
        self.seen[epoch] = state_of(self.model)


def state_of(model):
    return [v.numpy() for v in [*model.variables, *model.optimizer.variables]]


@both_fits
@pytest.mark.parametrize(
    ("logs", "best", "epochs_run"),
    [
        ({"val_loss": [np.nan, 2, 1]}, 2, 3),
        ({"val_loss": [3, 1, 2]}, 1, 3),
        ({"val_loss": [1, 2, 3, 0]}, 0, 3),
        ({"val_loss": [1, 3, 2, 4], "val_accuracy": [0.5, 0.9, 0.9, 0.9]}, 2, 4),
    ],
)
def test_the_best_epoch_is_returned_with_its_optimizer_state(fit, logs, best, epochs_run):
    model, script, stopping = network(Adam()), Scripted(**logs), EarlyStopping(patience=2)
    options = {"epochs": len(logs["val_loss"]), "validation_split": 0.2, "verbose": 0}
    history = fit(model, *regression(), callbacks=[script, stopping], **options)
    assert (stopping.best_epoch, len(history.epoch)) == (best, epochs_run)
    np.testing.assert_equal(state_of(model), script.seen[best])


def test_a_resume_after_the_best_epoch_carries_on(tmp_path):
    losses, seen = [3, 1, 2, 2, 2, 0], {}
    for epochs in (3, 6):
        model, script = network(Adam()), Scripted(val_loss=losses)
        history = bookopt.fit(
            model,
            *regression(),
            epochs=epochs,
            validation_split=0.2,
            callbacks=[script, EarlyStopping(3)],
            checkpoint_dir=tmp_path,
            verbose=0,
        )
        seen |= script.seen
    assert (history.status, history.history["val_loss"]) == ("early_stopped", losses[:5])
    np.testing.assert_equal(state_of(model), seen[1])


@both_fits
def test_an_unknown_name_is_an_error_before_training(fit):
    model = network(Adam(), metrics=["mae"])
    with pytest.raises(ValueError, match="'val_mea'.*val_loss.*val_mae"):
        fit(
            model, *regression(), validation_split=0.2, callbacks=[EarlyStopping(monitor="val_mea")]
        )
    assert model.optimizer.iterations.numpy() == 0


def test_missing_validation_is_an_error():
    with pytest.raises(ValueError, match="no validation data"):
        bookopt.fit(network(Adam()), *regression(), callbacks=[EarlyStopping()])


def test_the_metric_says_which_way_is_better():
    model = network(Adam(), metrics=[keras.metrics.R2Score(name="fit")])
    stopping = EarlyStopping(monitor="fit")
    bookopt.fit(
        model, *regression(), epochs=3, callbacks=[Scripted(fit=[0, 2, 1]), stopping], verbose=0
    )
    assert stopping.best_epoch == 1


def test_restart_trains_afresh_on_all_rows_for_the_best_number_of_epochs():
    (x, y), options = regression(), {"batch_size": 10, "shuffle": False, "verbose": 0}
    model, reference = network(Momentum()), network(Momentum())
    callbacks = [Scripted(val_loss=[3, 2, 1, 4, 5]), EarlyStopping(2, then="restart")]
    history = bookopt.fit(
        model, x, y, epochs=9, validation_split=0.2, callbacks=callbacks, **options
    )
    reference.fit(x, y, epochs=3, **options)
    assert_same_weights(model, reference)
    assert (history.status, history.epoch) == ("early_stopped", list(range(8)))


@pytest.mark.parametrize("cap", [2, 500])
def test_continue_goes_on_until_the_former_training_loss_or_the_cap(cap):
    (x, y), options = (
        classification(60),
        {"epochs": 30, "validation_split": 0.5, "seed": 0, "verbose": 0},
    )
    first, model = network(Adam(0.02), outputs=3), network(Adam(0.02), outputs=3)
    bookopt.fit(first, x, y, callbacks=[EarlyStopping(30)], **options)
    target = first.evaluate(x[:30], y[:30], verbose=0)
    stopping = EarlyStopping(30, then="continue", max_extra_epochs=cap)
    extra = bookopt.fit(model, x, y, callbacks=[stopping], **options).history["val_loss"][30:]
    assert min(extra[:-1]) > target
    assert len(extra) == 2 if cap == 2 else extra[-1] <= target
