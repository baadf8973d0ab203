"""Saves a training run as it goes, and decides whether a later call may resume it."""
