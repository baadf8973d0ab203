"""When two spellings of a column name, a category or a truth value are the same."""

import re
import unicodedata

import pyarrow as pa
import pyarrow.compute as pc

BLANKS = ("", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "\\n")
BLANKS_AMONG_NUMBERS = (
    *BLANKS,
    *("none", "n.a.", "-", "--", "\u2013", "\u2014", "?", ".", "#div/0!", "#value!", "#num!"),
)

_TRUE = ("true", "yes", "y", "t", "on", "wahr", "vrai")
_FALSE = ("false", "no", "n", "f", "off", "falsch", "faux")
PAIRS = [set(pair) for pair in zip(_TRUE, _FALSE, strict=True)]
TRUTH = dict.fromkeys(_TRUE, 1.0) | dict.fromkeys(_FALSE, 0.0)


def name_key(name: str) -> str:
    """Column names match whatever their case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFC", name).strip().lower())


def tidied(cells: pa.Array) -> pa.Array:
    """With single spaces between words and none around them."""
    spaced = pc.replace_substring_regex(cells, r"[\s\p{Z}]+", " ")
    return pc.utf8_trim(pc.utf8_normalize(spaced, "NFC"), " ")


def keys(cells: pa.Array, blanks: tuple[str, ...] = BLANKS) -> pa.Array:
    """What categories are compared by; empty for a blank. 007, 7 and 7.0 are one code."""
    lower = pc.utf8_lower(tidied(cells))
    lower = pc.replace_substring_regex(lower, r"^(-?)0*(\d+)([.,]00?)?$", r"\1\2")
    return pc.if_else(pc.is_in(lower, pa.array(blanks)), "", lower)


def holds(cells: pa.Array, *marks: bytes) -> bool:
    """A quick test for characters, which may also find them in cells that were sliced off."""
    text = cells.buffers()[2].to_pybytes()
    return any(mark in text for mark in marks)
