"""Errors, argument checks, files, hashes, seeds, precision and memory: what every folder needs."""
