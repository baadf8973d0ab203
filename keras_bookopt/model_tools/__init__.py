"""Passes over data that set a model's weights or statistics, or sample its predictions."""
