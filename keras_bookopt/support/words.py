"""Helpers for the wording of messages."""


def count_of(count: int, noun: str) -> str:
    """Returns "1 epoch" or "2,000 epochs", for a noun whose plural ends in a plain s."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
