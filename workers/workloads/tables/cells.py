"""A line's cells, and the number that a cell spells."""

import csv
import re

from workers.workloads.tables.share import Decimal

SPACES = " "
"""The delimiter that stands for any run of white space."""

MISSING = frozenset(["", "?", "-", "na", "n/a", "#n/a", "nan", "-nan", "null", "none", "inf", "-inf", "infinity"])

_QUOTED_OR_BARE = re.compile(r'"((?:[^"]|"")*)"(?!\S)|(\S+)')
_GROUP_MARKS = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}\N{RIGHT SINGLE QUOTATION MARK}"


def _spelling(mark: str, group: str) -> tuple[re.Pattern[str], dict[int, str | None]]:
    whole = rf"(?:[1-9]\d{{0,2}}(?:[{group}{_GROUP_MARKS}]\d{{3}})+|\d+)"
    pattern = rf"[-+\N{{MINUS SIGN}}]?(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?"
    plain: dict[str, str | None] = {mark: ".", "\N{MINUS SIGN}": "-", **dict.fromkeys(group + _GROUP_MARKS)}
    return re.compile(pattern), str.maketrans(plain)


# While the decimal mark is unknown, a comma must not be taken for a thousands separator.
_SPELLINGS = {"point": _spelling(".", ","), "comma": _spelling(",", "."), None: _spelling(".", "")}


def split(line: str, delimiter: str) -> list[str]:
    """The cells of a line, without their quotes and padding."""
    if '"' not in line:
        cells = line.split(None if delimiter == SPACES else delimiter)
    elif delimiter == SPACES:
        cells = [quoted or bare for quoted, bare in _QUOTED_OR_BARE.findall(line)]
    else:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def number(cell: str, decimal: Decimal | None) -> float | None:
    """The cell's value under this decimal mark, or None if it has none."""
    pattern, plain = _SPELLINGS[decimal]
    return float(cell.translate(plain)) if pattern.fullmatch(cell) else None


def is_number(cell: str) -> bool:
    """Whether the cell is a number under either decimal mark."""
    return any(pattern.fullmatch(cell) for pattern, _ in _SPELLINGS.values())
