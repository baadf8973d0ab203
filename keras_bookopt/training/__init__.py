"""The compiled training loop, and its two entry points for models: `fit` and `attach`."""
