"""Optimizers that need only the gradient: each is its slots and a rule."""
