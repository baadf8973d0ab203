"""Helpers for the wording of messages."""

import re

# Control characters but the tab and the newline, marks that reorder text, and lone surrogates.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def count_of(count: int, noun: str) -> str:
    """Returns "1 epoch" or "2,000 epochs", for a noun whose plural ends in a plain s."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def printable(text: str) -> str:
    """Spells out the characters that a terminal would obey instead of showing them."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
