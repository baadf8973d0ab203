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
OPPOSITES = [set(pair) for pair in zip(_TRUE, _FALSE, strict=True)]
TRUTH = dict.fromkeys(_TRUE, 1.0) | dict.fromkeys(_FALSE, 0.0)


def name_key(name: str) -> str:
    """Column names match whatever their case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFC", name).strip().lower())


def trimmed(cells: pa.Array) -> pa.Array:
    """Returns the cells with single spaces between words and none around them."""
    return pc.utf8_trim(pc.replace_substring_regex(cells, r"[\s\p{Z}]+", " "), " ")


def spellings(cells: pa.Array) -> pa.Array:
    """Returns the cells trimmed, and with each accented letter as one character."""
    cells = trimmed(cells)
    # Arrow has a function for this, but its result depends on Arrow's version.
    accented = pc.invert(pc.string_is_ascii(cells))
    composed = [unicodedata.normalize("NFC", cell) for cell in cells.filter(accented).to_pylist()]
    return pc.replace_with_mask(cells, accented, pa.array(composed, pa.string()))


def loose_keys(spelled: pa.Array, blanks: tuple[str, ...]) -> pa.Array:
    """Gives `Male` and `male` one key, and likewise 007, 7 and 7.0. A blank's key is empty."""
    keys = pc.replace_substring_regex(pc.utf8_lower(spelled), r"^(-?)0*(\d+)([.,]00?)?$", r"\1\2")
    return pc.if_else(pc.is_in(keys, pa.array(blanks)), "", keys)


def may_contain(cells: pa.Array, *pieces: bytes) -> bool:
    """A quick search of the array's whole buffer. Only the answer False is certain."""
    text = cells.buffers()[2].to_pybytes()
    return any(piece in text for piece in pieces)
