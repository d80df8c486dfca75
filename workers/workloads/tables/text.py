"""Text tables, streamed in blocks: one pass counts the rows, and a second parses the rank's share of them."""

import csv
import gzip
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TextIO

import numpy as np

from workers.workloads.tables.layout import DELIMITERS, Layout, Line, find_layout, is_comment
from workers.workloads.tables.rows import parse_rows
from workers.workloads.tables.share import Floats, Hints, Share, TableError, share_of

# The layout is worked out cell by cell in Python, so a wide table shows it fewer lines.
_HEAD_LINES = 50
_HEAD_LINES_IF_WIDE = 10
_HEAD_CHARS = 1 << 15
_BLOCK_CHARS = 1 << 18
_EMPTY_ROW = "".join(DELIMITERS) + ' "\n\N{NO-BREAK SPACE}\x0c\x1a'


def read_text(path: Path, rank: int, world_size: int, hints: Hints) -> Share:
    try:
        with _open(path) as file:
            layout = find_layout(_read_head(file, hints.skip or 0), hints)
            total_rows = sum(len(lines) for lines, _ in _blocks(file, layout.skip))
            mine = share_of(total_rows, rank, world_size)
            return Share(_read_rows(file, layout, mine), mine.start, total_rows, layout.skip)
    except csv.Error as error:
        raise TableError(f"is not a table: {error}") from None


def _open(path: Path) -> TextIO:
    # Numbers are ASCII, so a header in a legacy encoding does no harm, and a replaced byte in a number is refused.
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, "rt", encoding="utf-8-sig", errors="replace")


def _read_head(file: TextIO, skip: int) -> list[Line]:
    head = []
    lines = chars = 0
    for number, text in enumerate(file, start=1):
        if not text.strip(_EMPTY_ROW):
            continue
        head.append(Line(number, text))
        if number > skip and not is_comment(head[-1]):
            lines, chars = lines + 1, chars + len(text)
        if lines >= (_HEAD_LINES if chars < _HEAD_CHARS else _HEAD_LINES_IF_WIDE):
            break
    return head


def _blocks(file: TextIO, skip: int) -> Iterator[tuple[list[str], range | list[int]]]:
    """The non-empty lines below the first `skip`, with their line numbers."""
    file.seek(0)
    read = sum(1 for _ in islice(iter(file.readline, ""), skip))
    while block := file.readlines(_BLOCK_CHARS):
        numbers = range(read + 1, read + 1 + len(block))
        read += len(block)
        lines = [text for text in block if text.strip(_EMPTY_ROW)]
        if len(lines) == len(block):
            yield lines, numbers
        else:
            yield lines, [number for number, text in zip(numbers, block, strict=True) if text.strip(_EMPTY_ROW)]


def _read_rows(file: TextIO, layout: Layout, mine: range) -> Floats:
    rows = np.empty((len(mine), len(layout.columns)))
    seen = filled = 0
    for lines, numbers in _blocks(file, layout.skip):
        wanted = slice(max(mine.start - seen, 0), mine.stop - seen)
        seen += len(lines)
        if part := lines[wanted]:
            rows[filled : filled + len(part)] = parse_rows(part, numbers[wanted], layout)
            filled += len(part)
        if filled == len(rows):
            return rows
    raise TableError("changed while it was being read")
