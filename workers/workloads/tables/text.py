"""Text tables, streamed in blocks of whole lines."""

import codecs
import copy
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Self

from workers.workloads.tables.cells import split
from workers.workloads.tables.doubts import WHOLE_OR_DECIMAL_COMMA, refuse_total
from workers.workloads.tables.files import is_gzipped, open_stream
from workers.workloads.tables.layout import Line, find_layout, is_comment
from workers.workloads.tables.lines import BLANK, count_rows, finish_line, whole_lines
from workers.workloads.tables.rows import is_row, parse_block
from workers.workloads.tables.share import Block, Floats, Hints, IdChunks, TableError, overlap

# The layout is worked out cell by cell in Python, so a wide table shows it fewer lines.
_HEAD_LINES = 50
_HEAD_LINES_IF_WIDE = 10
_HEAD_LINES_IF_IN_DOUBT = 300
_HEAD_CHARS = 1 << 15
# Arrow spends some microseconds on each column of a block, so a wide table has larger blocks.
_LEAST_BLOCK_BYTES = 1 << 20
_BLOCK_BYTES_PER_COLUMN = 6 << 10
_MOST_BLOCK_BYTES = 8 << 20


class TextShard:
    def __init__(self, path: Path, hints: Hints, id_columns: int) -> None:
        head = _read_head(path, hints.skip or 0)
        self._path, self._hints, self._layout = path, hints, find_layout(head, hints, id_columns)
        self._first: Line | None = next(line for line in head if line.number == self._layout.first_line)
        self._preamble = {line.text for line in head if line.number < self._layout.first_line}
        self.width, self.skipped_lines = len(self._layout.choice.numbers), self._layout.skip
        self.names = self._layout.choice.chosen_names

    @staticmethod
    def shows_columns(path: Path) -> bool:
        return len(list(islice(_filled_lines(path), 2))) == 2

    def sibling(self, path: Path) -> Self:
        """It may repeat the header or, as `split` leaves it, have none. Either way, --skip must cost it no row."""
        first = next((line for line in _filled_lines(path) if line.text not in self._preamble), None)
        if first is None or is_row(first.text, self._layout):
            other = copy.copy(self)
            other._path, other._first = path, first
            other._layout = replace(self._layout, first_line=first.number if first else 0)
            return other
        mine = self._layout.choice
        # With a decimal mark of its own, one shard's 1.500 could be another's 1,500.
        hints = replace(self._hints, decimal=self._layout.decimal)
        other = type(self)(path, hints, len(mine.ids))
        theirs = other._layout.choice
        if len(theirs.positions) != len(mine.positions):
            raise TableError(f"has {len(theirs.positions)} columns, but {self._path.name} has {len(mine.positions)}")
        if mine.names and theirs.names:
            for own, their in zip(mine.positions, theirs.positions, strict=True):
                if mine.names[own] != theirs.names[their]:
                    raise TableError(
                        f"column {their} is {theirs.names[their]!r}, but {self._path.name} has {mine.names[own]!r}",
                        "if the shards order their columns differently, give --columns the names",
                    )
        return other

    def survey(self, span: range) -> list[Block]:
        if self._first is None:
            return []
        start_byte = self._first.start_byte
        if is_gzipped(self._path):
            span = range(0 if span.start else sys.maxsize)
        if span.stop <= start_byte:
            return []
        block_bytes = min(max(_BLOCK_BYTES_PER_COLUMN * self._layout.width, _LEAST_BLOCK_BYTES), _MOST_BLOCK_BYTES)
        with open_stream(self._path) as file:
            file.seek(max(span.start, start_byte))
            if span.start > start_byte:
                finish_line(file)  # the span before this one has it
            return [
                Block(*count_rows(block), file.tell() - len(block), file.tell())
                for block in whole_lines(file, block_bytes, span.stop)
            ]

    def read(self, blocks: Sequence[Block], wanted: range, numbers: Floats, ids: IdChunks) -> None:
        row, line, filled = 0, self._layout.first_line, 0
        rows = sum(block.rows for block in blocks)
        with open_stream(self._path) as file:
            for block in blocks:
                if mine := overlap(wanted, row, block.rows):
                    file.seek(block.start_byte)
                    content = file.read(block.stop_byte - block.start_byte)
                    if row + block.rows == rows:
                        self._check_last_row(content, line + block.lines - 1)
                    texts, values = parse_block(content, block, line, self._layout)
                    numbers[filled : filled + len(mine)] = values[mine.start : mine.stop]
                    for chunks, column in zip(ids, texts, strict=True):
                        chunks.append(column[mine.start : mine.stop])
                row, line, filled = row + block.rows, line + block.lines, filled + len(mine)

    def _check_last_row(self, content: bytes, last_line: int) -> None:
        start = max(map(content.rstrip(BLANK).rfind, b"\r\n")) + 1
        text, *empty = content[start:].splitlines() or [b""]
        refuse_total(last_line - len(empty), split(text.decode(errors="replace"), self._layout.delimiter))


def _filled_lines(path: Path) -> Iterator[Line]:
    with open_stream(path) as file:
        for number, raw in enumerate(iter(lambda: finish_line(file), b""), start=1):
            content = raw.removeprefix(codecs.BOM_UTF8)
            if content.strip(BLANK):
                # Numbers are ASCII, so a header in a legacy encoding does no harm. A replaced byte in a row is refused.
                yield Line(number, content.decode(errors="replace").rstrip("\r\n"), file.tell() - len(content))


def _read_head(path: Path, skip: int) -> list[Line]:
    head = []
    lines = chars = 0
    for line in _filled_lines(path):
        head.append(line)
        if line.number > skip and not is_comment(line):
            lines, chars = lines + 1, chars + len(line.text)
        enough = _HEAD_LINES_IF_IN_DOUBT if WHOLE_OR_DECIMAL_COMMA.fullmatch(line.text.strip()) else _HEAD_LINES
        if lines >= (enough if chars < _HEAD_CHARS else _HEAD_LINES_IF_WIDE):
            break
    return head
