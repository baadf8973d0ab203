"""Minimises a function of the user's own."""
