"""Numbers as people and spreadsheets write them."""

import contextlib

import pyarrow as pa
import pyarrow.compute as pc

from . import words

OTHER_MARK = {".": ",", ",": "."}


def _pattern(decimal: str) -> str:
    thousands = f"[{OTHER_MARK[decimal]} '\u2019]"
    grouped = rf"[1-9]\d{{0,2}}({thousands}\d{{2,3}})*{thousands}\d{{3}}"
    digits = rf"(({grouped}|\d+)([{decimal}]\d*)?|[{decimal}]\d+)(e[-+]?\d+)?"
    return rf"^[-+]?({digits}( ?%)?|inf|infinity)$"


def _bare(cells: pa.Array) -> pa.Array:
    """Without currency signs, with a plain minus in front, and null where blank."""
    text = words.tidied(pc.utf8_lower(cells))
    blank = pc.is_in(text, pa.array(words.BLANKS_AMONG_NUMBERS))
    for pattern, replacement in (
        (r"^'| ?\p{Sc} ?", ""),
        (r"^[\x{2212}\x{2013}](.+)$|^\((.+)\)$|^(.*\d)-$", r"-\1\2\3"),
        (r"\x{221e}", "inf"),
    ):
        text = pc.replace_substring_regex(text, pattern, replacement)
    return pc.if_else(blank, None, text)


def _plain(cells: pa.Array, decimal: str) -> pa.Array | None:
    """The quick way, for cells that hold nothing but digits, a sign and the decimal mark."""
    if words.holds(cells, OTHER_MARK[decimal].encode(), b"("):
        return None
    with contextlib.suppress(pa.ArrowInvalid):
        pointed = cells if decimal == "." else pc.replace_substring(cells, ",", ".")
        if words.holds(cells, b" ", b"N", b"n"):
            pointed = pc.ascii_trim_whitespace(pointed)
            blank = pc.is_in(pc.ascii_lower(pointed), pa.array(words.BLANKS))
            pointed = pc.if_else(blank, None, pointed)
        return pointed.cast(pa.float64())
    return None


def parse(cells: pa.Array, decimal: str) -> tuple[pa.Array, int | None]:
    """The values, null where blank, and the position of the first cell that is no number."""
    if (values := _plain(cells, decimal)) is not None:
        return values, None
    text = _bare(cells)
    fits = pc.match_substring_regex(text, _pattern(decimal))
    digits = pc.replace_substring_regex(text, f"[{OTHER_MARK[decimal]} '\u2019%]", "")
    values = pc.if_else(fits, pc.replace_substring(digits, ",", "."), None).cast(pa.float64())
    misfit = pc.index(fits, False).as_py()
    scaled = pc.if_else(pc.ends_with(text, "%"), pc.divide(values, 100), values)
    return scaled, None if misfit < 0 else misfit


def share(cells: pa.Array) -> float | None:
    """How many of the first cells that are not blank are numbers, by either mark."""
    text = _bare(cells.drop_null()[:2000]).drop_null()
    return pc.mean(pc.match_substring_regex(text, f"{_pattern('.')}|{_pattern(',')}")).as_py()


def evidence(cells: pa.Array) -> tuple[int, int, str | None]:
    """How many cells need a decimal point, how many a comma, and one that could have either."""
    if not words.holds(cells, b".", b","):
        return 0, 0, None
    text = _bare(cells.filter(pc.match_substring_regex(cells, r"[.,]\d"))[:2000])
    point, comma = (pc.match_substring_regex(text, _pattern(mark)) for mark in ".,")
    either = text.filter(pc.and_(point, comma))
    return (
        point.true_count - len(either),
        comma.true_count - len(either),
        either[0].as_py() if len(either) else None,
    )
