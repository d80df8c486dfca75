"""A line's cells, and the number that a cell spells."""

import csv
import re
from dataclasses import dataclass

from workers.workloads.tables.share import Decimal

SPACES = " "
"""The delimiter that stands for any run of white space."""
COLONS = "::"
"""MovieLens' delimiter, which knows no quotes."""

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
_ANY_NUMBER = re.compile("|".join(pattern.pattern for pattern, _ in _SPELLINGS.values()))


@dataclass(frozen=True)
class Row:
    line: int
    cells: list[str]
    numeric: tuple[int, ...]
    """Positions of the numbers."""

    @property
    def is_words(self) -> bool:
        return not self.numeric and any(cell.lower() not in MISSING for cell in self.cells)

    @property
    def filled(self) -> int:
        """The width without trailing empty cells."""
        return next((width for width in range(len(self.cells), 0, -1) if self.cells[width - 1]), 0)


def split(line: str, delimiter: str) -> list[str]:
    """The cells of a line, without their quotes and padding."""
    if '"' not in line or delimiter == COLONS:
        cells = line.split(None if delimiter == SPACES else delimiter)
    elif delimiter == SPACES:
        cells = [quoted.replace('""', '"') or bare for quoted, bare in _QUOTED_OR_BARE.findall(line)]
    else:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return list(map(str.strip, cells))


def number(cell: str, decimal: Decimal | None) -> float | None:
    """The cell's value under this decimal mark, or None if it has none."""
    pattern, plain = _SPELLINGS[decimal]
    return float(cell.translate(plain)) if pattern.fullmatch(cell) else None


def is_number(cell: str) -> bool:
    """Whether the cell is a number under either decimal mark."""
    return _ANY_NUMBER.fullmatch(cell) is not None
