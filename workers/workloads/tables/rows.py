"""Turns lines of a known layout into numbers. No I/O.

NumPy's C parser takes the blocks that are plainly valid. Any other block is read cell by cell, which either copes with
a rarer spelling or finds what to tell the user.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from workers.workloads.tables.cells import MISSING, SPACES, is_number, number, split
from workers.workloads.tables.columns import advise_without
from workers.workloads.tables.layout import Layout
from workers.workloads.tables.share import Floats, TableError


def parse_rows(lines: Sequence[str], line_numbers: Sequence[int], layout: Layout) -> Floats:
    rows = _parse_plain(lines, layout)
    if rows is None:
        rows = np.array([_parse_row(text, line, layout) for text, line in zip(lines, line_numbers, strict=True)])
    return rows


def _parse_plain(lines: Sequence[str], layout: Layout) -> Floats | None:
    if layout.decimal == "comma":
        if layout.delimiter == "," or any("." in line for line in lines):
            return None
        lines = [line.replace(",", ".") for line in lines]
    # With `usecols` NumPy would let a ragged row through. A field for every cell makes it count them.
    chosen = set(layout.columns)
    fields = [(str(position), "f8" if position in chosen else "U1") for position in range(layout.width)]
    delimiter = None if layout.delimiter == SPACES else layout.delimiter
    try:
        records = np.loadtxt(lines, dtype=fields, delimiter=delimiter, comments=None, quotechar='"', ndmin=1)
    except ValueError:
        return None
    rows: Floats = structured_to_unstructured(records[[str(position) for position in layout.columns]])
    stray = any((records[str(position)] != "").any() for position in layout.presumed_empty)
    return rows if len(rows) == len(lines) and not stray and np.isfinite(rows).all() else None


def _parse_row(text: str, line: int, layout: Layout) -> list[float]:
    cells = split(text, layout.delimiter)
    if len(cells) < layout.least_width or any(cells[layout.width :]):
        raise _ragged(text, cells, line, layout)
    cells += [""] * (layout.width - len(cells))
    for position in sorted(layout.presumed_empty):
        if cells[position]:
            raise TableError(
                f"line {line}, column {position}: {_shown(cells[position])} is in a column that starts out empty",
                advise_without(position, layout.columns),
            )
    values = []
    for position in layout.columns:
        value = number(cells[position], layout.decimal)
        if value is None or not math.isfinite(value):
            raise _bad_cell(cells, position, line, layout)
        values.append(value)
    return values


def _ragged(text: str, cells: Sequence[str], line: int, layout: Layout) -> TableError:
    if text.count('"') % 2:
        return TableError(f"line {line}, column {len(cells) - 1}: a quote is not closed on its line")
    return TableError(
        f"line {line}, column {min(len(cells), layout.width)}: the row {_shown(text.strip())} has {len(cells)} "
        f"{'cell' if len(cells) == 1 else 'cells'} where others have {layout.width}",
        f"if it is not data, pass --skip {line}" if line == layout.first_line else "mend or remove the line",
    )


def _bad_cell(cells: Sequence[str], position: int, line: int, layout: Layout) -> TableError:
    cell = cells[position]
    name = f" ({layout.names[position]})" if layout.names and layout.names[position] else ""
    where = f"line {line}, column {position}{name}"
    if is_number(cell) and number(cell, layout.decimal) is None:
        expected, found = ("comma", "point") if layout.decimal == "comma" else ("point", "comma")
        return TableError(
            f"{where}: {_shown(cell)} is not a number with a decimal {expected}",
            f"if the file has decimal {found}s, pass --decimal {found}",
        )
    if not cell:
        problem = "the cell is empty"
    elif cell.lower() in MISSING or is_number(cell):
        problem = f"{_shown(cell)} is not a finite number"
    else:
        problem = f"{_shown(cell)} is not a number"
    advice = [advise_without(position, [column for column in layout.columns if is_number(cells[column])])]
    if line == layout.first_line and not (layout.names and any(map(is_number, cells))):
        advice.append(f"if the line is a header, pass --skip {line}")
    return TableError(f"{where}: {problem}", "; ".join(filter(None, advice)))


def _shown(text: str) -> str:
    return repr(text if len(text) <= 40 else text[:37] + "...")
