"""The base of the callbacks that never change training."""

import keras


class PassiveCallback(keras.callbacks.Callback):
    """A callback that only reads the logs, and so may hear of steps and epochs late.

    It does not keep `fit` from running many steps, or many epochs, in one compiled call. When a
    run resumes, it is told again of the epochs that were finished before.

    Example:
        >>> class PrintLoss(bookopt.callbacks.PassiveCallback):
        ...     def on_epoch_end(self, epoch, logs=None):
        ...         print("epoch", epoch, "has", *logs)
        >>> history = bookopt.fit(model, x, y, callbacks=[PrintLoss()], verbose=0)
        epoch 0 has loss
    """
