"""Optimizers that evaluate the loss themselves: each pairs a direction with a step control."""
