"""Numbers as people and spreadsheets write them."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from . import words

_OTHER_MARK = {".": ",", ",": "."}
# The decimal mark that goes with each separator of cells. None stands for a workbook or Parquet.
_CUSTOMARY_MARK = {",": ".", ";": ",", "": ".", None: "."}
_SAMPLE_CELLS = 2000


def _pattern(decimal: str) -> str:
    thousands = f"[{_OTHER_MARK[decimal]} '\u2019]"
    grouped = rf"[1-9]\d{{0,2}}({thousands}\d{{2,3}})*{thousands}\d{{3}}"
    digits = rf"(({grouped}|\d+)([{decimal}]\d*)?|[{decimal}]\d+)(e[-+]?\d+)?"
    return rf"^[-+]?({digits}( ?%)?|inf|infinity)$"


def _undecorated(cells: pa.Array) -> pa.Array:
    """Returns the cells without currency signs, with any minus in front, and null where blank."""
    text = words.trimmed(pc.utf8_lower(cells))
    blank = pc.is_in(text, pa.array(words.BLANKS_AMONG_NUMBERS))
    text = pc.replace_substring_regex(text, r"^'| ?\p{Sc} ?", "")
    negative = r"^[\x{2212}\x{2013}](.+)$|^\((.+)\)$|^(.*\d)-$"  # A dash, (5) or 5-
    text = pc.replace_substring_regex(text, negative, r"-\1\2\3")
    return pc.if_else(blank, None, pc.replace_substring(text, "\u221e", "inf"))


def parse_plain(cells: pa.Array, decimal: str = ".") -> pa.Array | None:
    """Parses with Arrow alone, which is quick. Returns None unless every cell is plain or blank."""
    if words.may_contain(cells, _OTHER_MARK[decimal].encode(), b"("):
        return None
    if decimal == ",":
        cells = pc.replace_substring(cells, ",", ".")
    if words.may_contain(cells, b" ", b"N", b"n"):
        cells = pc.ascii_trim_whitespace(cells)
        cells = pc.if_else(pc.is_in(pc.ascii_lower(cells), pa.array(words.BLANKS)), None, cells)
    try:
        return cells.cast(pa.float64())
    except pa.ArrowInvalid:
        return None


def parse(cells: pa.Array, decimal: str) -> tuple[pa.Array, int | None]:
    """Returns the values, null where blank, and the position of the first cell that is none."""
    if (values := parse_plain(cells, decimal)) is not None:
        return values, None
    text = _undecorated(cells)
    fits = pc.match_substring_regex(text, _pattern(decimal))
    digits = pc.replace_substring_regex(text, f"[{_OTHER_MARK[decimal]} '\u2019%]", "")
    values = pc.if_else(fits, pc.replace_substring(digits, ",", "."), None).cast(pa.float64())
    values = pc.if_else(pc.ends_with(text, "%"), pc.divide(values, 100), values)
    misfit = pc.index(fits, False).as_py()
    return values, None if misfit < 0 else misfit


def as_floats(typed: pa.Array) -> pa.Array:
    if pa.types.is_decimal(typed.type):
        typed = typed.cast(pa.string())  # Arrow's direct cast may miss the nearest float.
    return typed.cast(pa.float64(), safe=False)


def as_text(typed: pa.Array) -> pa.Array:
    """Writes typed numbers in their shortest form, as 3 and 1.5. NaN is a blank."""
    if not pa.types.is_floating(typed.type):
        return typed.cast(pa.string())
    values = as_floats(typed)
    is_whole = pc.and_(pc.equal(pc.trunc(values), values), pc.less(pc.abs(values), 2.0**63))
    as_integers = values.cast(pa.int64(), safe=False).cast(pa.string())
    text = pc.if_else(is_whole, as_integers, typed.cast(pa.string()))
    return pc.if_else(pc.is_nan(values), None, text)


def tally(cells: pa.Array) -> tuple[int, int]:
    """Counts the numbers, and the other text that is not blank, among the first cells."""
    text = _undecorated(cells.drop_null()[:_SAMPLE_CELLS])
    is_number = pc.match_substring_regex(text, f"{_pattern('.')}|{_pattern(',')}")
    return is_number.true_count, is_number.false_count


def infer_decimal_mark(
    columns: Sequence[pa.Array], separator: str | None, lenient: bool
) -> tuple[str | None, str | None]:
    """Returns the decimal mark, if there is one to tell, and a cell with two readings.

    A cell such as 12,5 proves the mark. Where all are like 1,234 and so prove nothing, the mark
    must be the customary one for the separator, and nothing may speak for thousands.
    """
    points = commas = 0
    doubtful, suggests_thousands = None, False
    for cells in columns:
        if abs(points - commas) > 1000 or not words.may_contain(cells, b".", b","):
            continue
        marked = cells.filter(pc.match_substring_regex(cells, r"[.,]\d"))
        text = _undecorated(marked[:_SAMPLE_CELLS])
        fits_point, fits_comma = (pc.match_substring_regex(text, _pattern(mark)) for mark in ".,")
        fits_both = text.filter(pc.and_(fits_point, fits_comma))
        points += fits_point.true_count - len(fits_both)
        commas += fits_comma.true_count - len(fits_both)
        if len(fits_both) and not (points or commas):
            doubtful = doubtful or fits_both[0].as_py()
            # With three decimals, 500 would be 500,000. With as few as needed, 1,800 would be 1,8.
            has_whole = pc.match_substring_regex(cells, r"^\D*[1-9]\d*\D*$").true_count
            if has_whole and pc.ends_with(fits_both, "0").true_count and not lenient:
                suggests_thousands = True
    if points or commas:
        return "." if points >= commas else ",", None
    mark = _CUSTOMARY_MARK.get(separator)
    if doubtful and mark and mark in doubtful and not suggests_thousands:
        return mark, doubtful
    return None, doubtful
