"""The compiled training loop, and what needs both a model and data."""
