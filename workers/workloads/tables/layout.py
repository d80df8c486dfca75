"""Works out from a text table's first lines how it is laid out. No I/O.

Every rank sees the same first lines, so all reach the same answer. Where two readings are plausible the answer is a
refusal that names the option which settles it.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from workers.workloads.tables.cells import MISSING, SPACES, is_number, number, split
from workers.workloads.tables.columns import advise_without, choose_columns
from workers.workloads.tables.share import Decimal, Hints, TableError

# In order of preference, where two explain the lines equally well.
DELIMITERS = ("\t", ";", "|", ",")


@dataclass(frozen=True)
class Line:
    number: int
    text: str


@dataclass(frozen=True)
class Layout:
    delimiter: str
    decimal: Decimal | None
    skip: int
    """Lines above the first row."""
    first_line: int
    width: int
    """Cells in a row, as the file has them."""
    least_width: int
    """The same without the empty columns that spreadsheets export beside a table."""
    presumed_empty: frozenset[int]
    """Positions left out only because the first lines have nothing there. A value in one must not go unnoticed."""
    columns: tuple[int, ...]
    """Positions to read."""
    names: tuple[str, ...]


@dataclass(frozen=True)
class _Row:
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
        return max((position + 1 for position, cell in enumerate(self.cells) if cell), default=0)


def find_layout(head: Sequence[Line], hints: Hints) -> Layout:
    """`head` is the file's first non-empty lines, reaching past any that `hints` skips."""
    if any("\0" in line.text for line in head):
        raise TableError("is not UTF-8 text (it may be UTF-16, a workbook or an archive): save it as CSV in UTF-8")
    candidates = [line for line in head if line.number > (hints.skip or 0) and not is_comment(line)]
    delimiter = _find_delimiter(candidates, hints.decimal)
    rows = [_row(line, delimiter) for line in candidates]
    if not any(row.numeric for row in rows):
        raise TableError("has no rows of numbers" + (f" in lines 1 to {head[-1].number}" if head else ""))
    rows = rows if hints.skip is not None else rows[_count_preamble(rows) :]
    above = [line for line in head if line.number < rows[0].line]
    width = Counter(len(row.cells) for row in rows).most_common(1)[0][0]
    regular = [row for row in rows if len(row.cells) == width]
    header = _row(Line(above[-1].number, above[-1].text.lstrip("#")), delimiter) if above else None
    fits = header is not None and max(row.filled for row in regular) <= len(header.cells) and header.filled <= width
    names = tuple([*header.cells, *[""] * width][:width]) if header and fits else ()
    used = tuple(p for p in range(width) if (names and names[p]) or any(row.cells[p] for row in regular))
    columns = used if hints.columns is None else choose_columns(hints.columns, names, width)
    if hints.columns is None and header and header.filled > 1:
        _refuse_row_numbers(header, regular, used)
    if hints.skip is None:
        _refuse_numbered_header(regular, used, has_header=bool(names))
        if header and not fits and delimiter != SPACES and not is_comment(above[-1]):
            _refuse_misfit_header(header, width)
    return Layout(
        delimiter=delimiter,
        decimal=hints.decimal or _find_decimal(regular, columns, delimiter),
        skip=above[-1].number if above else 0,
        first_line=rows[0].line,
        width=width,
        least_width=used[-1] + 1,
        presumed_empty=frozenset(range(width) if hints.columns is None else ()).difference(used),
        columns=columns,
        names=names,
    )


def is_comment(line: Line) -> bool:
    # Spreadsheets write a failed formula as #N/A, #REF! and the like, and such a row must be refused, not skipped.
    return line.text.startswith("#") and not line.text.startswith(("#N/A", "#DIV/", "#NUM!", "#REF!", "#VALUE!"))


def _row(line: Line, delimiter: str) -> _Row:
    cells = split(line.text, delimiter)
    return _Row(line.number, cells, tuple(position for position, cell in enumerate(cells) if is_number(cell)))


def _find_delimiter(lines: Sequence[Line], decimal: Decimal | None) -> str:
    """The delimiter that leaves the most digits inside cells that are numbers."""

    def digits_explained(delimiter: str) -> int:
        numbers = "".join(cell for line in lines for cell in split(line.text, delimiter) if is_number(cell))
        return sum(map(numbers.count, "0123456789"))

    def separates(delimiter: str, line: Line) -> bool:
        # A stray tab after "100 200" must not turn it into one number with grouped digits.
        filled = [cell for cell in split(line.text, delimiter) if cell]
        return delimiter in line.text and (len(filled) > 1 or len(line.text.split()) == 1)

    # A title may hold a comma or a semicolon that no row has.
    rows = lines[len(lines) // 2 :]
    present = [delimiter for delimiter in DELIMITERS if any(separates(delimiter, row) for row in rows)]
    if decimal == "comma" and "," in present and not any('"' in row.text for row in rows):
        present.remove(",")
    return max([*present, SPACES], key=digits_explained) if present else SPACES


def _count_preamble(rows: Sequence[_Row]) -> int:
    """How many leading rows are titles and headers. One that may be a damaged row of data is left to be refused."""
    shapes = Counter((row.numeric, row.filled) for row in reversed(rows) if row.numeric)
    numeric, filled = shapes.most_common(1)[0][0]

    def is_title(row: _Row) -> bool:
        opens_with_words = 0 not in row.numeric and row.cells[0].lower() not in MISSING
        return row.is_words or (numeric[0] == 0 and opens_with_words and row.filled != filled)

    first_regular = next(index for index, row in enumerate(rows) if (row.numeric, row.filled) == (numeric, filled))
    count = 0
    for index, row in enumerate(rows[:first_regular]):
        if len(row.numeric) == row.filled:
            break
        if row.is_words or (index == count and is_title(row)):
            count = index + 1
    return count


def _refuse_row_numbers(header: _Row, rows: Sequence[_Row], used: Sequence[int]) -> None:
    """pandas and R save row numbers as a first column with no name. Clustered, they would swamp the data."""
    unnamed = not header.cells[0] or header.filled == len(used) - 1
    firsts = [row.cells[0] for row in rows]
    counts_up = len(rows) > 2 and any(firsts == [str(start + n) for n in range(len(rows))] for start in (0, 1))
    if counts_up and unnamed:
        raise TableError(f"line {header.line}, column 0: has no name and numbers the rows", advise_without(0, used))


def _refuse_numbered_header(rows: Sequence[_Row], used: Sequence[int], has_header: bool) -> None:
    """pandas names the columns of a plain array 0, 1, 2..., which reads as a row."""
    first, *rest = rows
    cells = [cell for cell in first.cells if cell]
    counts_up = len(cells) > 1 and cells == [str(n) for n in range(len(cells))]
    if counts_up and not has_header and rest and not any(row.cells[used[-1]].lstrip("-").isdigit() for row in rest):
        raise TableError(
            f"line {first.line} counts up from 0, so it may be a header or a row",
            f"pass --skip {first.line} for a header, or --skip {first.line - 1} for a row",
        )


def _refuse_misfit_header(header: _Row, width: int) -> None:
    """Unquoted decimal commas between commas show only as rows that are wider than their header."""
    if header.filled > 1:
        raise TableError(
            f"line {header.line} has {header.filled} names, but the rows below it have {width} cells",
            f"if it is a title, pass --skip {header.line}",
        )


def _find_decimal(rows: Sequence[_Row], columns: Sequence[int], delimiter: str) -> Decimal | None:
    """The mark shown by the first cell that can be read in only one way, as 1,5 can and 1,500 cannot."""
    doubt = None
    for row in rows:
        for position in columns:
            cell = row.cells[position]
            if "." not in cell and "," not in cell:
                continue
            as_point, as_comma = number(cell, "point"), number(cell, "comma")
            if (as_point is None) != (as_comma is None):
                return "comma" if as_point is None else "point"
            # Semicolons are the delimiter of the places that write 1.500 for fifteen hundred.
            if as_point is not None and ("," in cell or delimiter == ";"):
                doubt = doubt or f"line {row.line}, column {position}: {cell!r} may be {as_point:g} or {as_comma:g}"
    if doubt:
        raise TableError(doubt, "pass --decimal point or --decimal comma")
    return None
