"""The commands, such as `train` and `predict`, and the run folder that they share."""
