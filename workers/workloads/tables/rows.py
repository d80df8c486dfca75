"""Turns lines of a known layout into numbers and ids. No I/O.

Arrow's parser takes the blocks that are plainly valid. Any other block is read cell by cell, which either copes with a
rarer spelling or finds what to tell the user.
"""

import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from workers.workloads.tables.cells import COLONS, MISSING, SPACES, is_number, number, split
from workers.workloads.tables.layout import Layout
from workers.workloads.tables.lines import BLANK, squeeze, without_empty_rows
from workers.workloads.tables.share import Block, Floats, TableError

Batch = tuple[list[pa.Array], Floats]
"""The columns of ids, and the numbers."""


def parse_block(content: bytes, block: Block, first_line: int, layout: Layout) -> Batch:
    batch = _parse_plain(content if block.rows == block.lines else without_empty_rows(content), block.rows, layout)
    if batch is not None:
        return batch
    lines = enumerate(content.splitlines(), start=first_line)
    rows = [_parse_row(raw.decode(errors="replace"), line, layout) for line, raw in lines if raw.strip(BLANK)]
    if len(rows) != block.rows:
        raise TableError("changed while it was being read")
    ids, numbers = zip(*rows, strict=True)
    return [pa.array(column, pa.string()) for column in zip(*ids, strict=True)], np.array(numbers)


def is_row(text: str, layout: Layout) -> bool:
    try:
        _parse_row(text, 0, layout)
    except TableError:
        return False
    return True


def _parse_plain(content: bytes, rows: int, layout: Layout) -> Batch | None:
    choice, delimiter = layout.choice, layout.delimiter
    if delimiter == SPACES:
        squeezed = squeeze(content)
        if choice.ids and b'"' in content and squeezed != content:
            return None  # the spaces may be part of a quoted id
        content = squeezed
    elif delimiter == COLONS:
        content, delimiter = content.replace(COLONS.encode(), b"\x1f"), "\x1f"
    elif choice.ids and b'"' in content and f"{delimiter} ".encode() in content and b' "' in content:
        return None  # Arrow takes a quote after padding for part of the id
    types = {str(it): pa.string() for it in (*choice.ids, *layout.presumed_empty)}
    types |= dict.fromkeys(map(str, choice.numbers), pa.float64())
    is_ascii = bool(choice.ids) and content.isascii()
    try:
        table = csv.read_csv(
            pa.py_buffer(content),
            csv.ReadOptions(
                use_threads=False, block_size=len(content) + 1, column_names=[*map(str, range(layout.width))]
            ),
            csv.ParseOptions(delimiter=delimiter, quote_char=layout.delimiter != COLONS and '"'),
            csv.ConvertOptions(
                column_types=types,
                include_columns=[*types],
                null_values=[],
                check_utf8=not is_ascii,
                decimal_point="," if layout.decimal == "comma" else ".",
            ),
        )
    except pa.ArrowInvalid:
        return None
    if len(table) != rows:
        return None
    (records,) = table.combine_chunks().to_batches()
    texts = [records.column(index) for index in range(len(types) - len(choice.numbers))]
    if texts and (not is_ascii or any(it.encode() in content for it in " \t" if it != delimiter)):
        texts = list(map(pc.utf8_trim_whitespace, texts))
    filled = [np.count_nonzero(np.from_dlpack(pc.binary_length(column))) for column in texts]
    numbers = np.asarray(records.select(range(len(texts), len(types))).to_tensor(row_major=False))
    if filled != [rows] * len(choice.ids) + [0] * len(layout.presumed_empty) or not np.isfinite(numbers).all():
        return None
    return texts[: len(choice.ids)], numbers


def _parse_row(text: str, line: int, layout: Layout) -> tuple[list[str], list[float]]:
    choice, cells = layout.choice, split(text, layout.delimiter)
    if len(cells) < layout.least_width or any(cells[layout.width :]):
        raise _ragged(text, cells, line, layout)
    cells += [""] * (layout.width - len(cells))
    for position in layout.presumed_empty:
        if cells[position]:
            problem = f"{_shown(cells[position])} is in a column that starts out empty"
            raise choice.refusal(f"line {line}", position, problem)
    for position in choice.ids:
        if not cells[position]:
            raise TableError(f"line {line}, {choice.name(position)}: the cell is empty", "mend or remove the line")
        if "\N{REPLACEMENT CHARACTER}" in cells[position]:
            problem = f"{_shown(cells[position])} is not UTF-8 text"
            raise TableError(f"line {line}, {choice.name(position)}: {problem}", "save the file as CSV in UTF-8")
    values = []
    for position in choice.numbers:
        value = number(cells[position], layout.decimal)
        if value is None or not math.isfinite(value):
            raise _bad_cell(cells, position, line, layout)
        values.append(value)
    return [cells[position] for position in choice.ids], values


def _ragged(text: str, cells: Sequence[str], line: int, layout: Layout) -> TableError:
    if text.count('"') % 2:
        return TableError(f"line {line}, column {len(cells) - 1}: a quote is not closed on its line")
    return TableError(
        f"line {line}, column {min(len(cells), layout.width)}: the row {_shown(text.strip())} has {len(cells)} "
        f"{'cell' if len(cells) == 1 else 'cells'} where others have {layout.width}",
        f"if it is not data, pass --skip {line}" if line == layout.first_line else "mend or remove the line",
    )


def _bad_cell(cells: Sequence[str], position: int, line: int, layout: Layout) -> TableError:
    choice, cell = layout.choice, cells[position]
    where = f"line {line}, {choice.name(position)}"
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
    advice = [choice.advise(position, [column for column in choice.numbers if is_number(cells[column])])]
    if line == layout.first_line and not (choice.names and any(map(is_number, cells))):
        advice.append(f"if the line is a header, pass --skip {line}")
    return TableError(f"{where}: {problem}", "; ".join(filter(None, advice)))


def _shown(text: str) -> str:
    return repr(text if len(text) <= 40 else text[:37] + "...")
