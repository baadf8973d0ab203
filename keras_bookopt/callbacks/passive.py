"""The base of the callbacks that never change training."""

import keras


class PassiveCallback(keras.callbacks.Callback):
    """A callback that only reads the logs, and so may hear of steps and epochs late.

    It does not keep `fit` from running many steps, or many epochs, in one compiled call. When a
    run resumes, it is told again of the epochs that were finished before.
    """
