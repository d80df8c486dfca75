"""Text tables, streamed in blocks of whole lines."""

import codecs
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Self

from workers.workloads.tables.files import is_gzipped, open_stream
from workers.workloads.tables.layout import Layout, Line, find_layout, is_comment
from workers.workloads.tables.lines import BLANK, count_rows, finish_line, whole_lines
from workers.workloads.tables.rows import is_row, parse_block
from workers.workloads.tables.share import Batch, Block, Hints, TableError, overlap

# The layout is worked out cell by cell in Python, so a wide table shows it fewer lines.
_HEAD_LINES = 50
_HEAD_LINES_IF_WIDE = 10
_HEAD_CHARS = 1 << 15
# Arrow spends some microseconds on each column of a block, so a wide table has larger blocks.
_LEAST_BLOCK_BYTES = 1 << 19
_BLOCK_BYTES_PER_COLUMN = 1 << 12
_MOST_BLOCK_BYTES = 8 << 20


@dataclass(frozen=True)
class TextShard:
    path: Path
    hints: Hints
    layout: Layout
    first: Line | None
    """The first row, unless there is none."""
    preamble: frozenset[str]
    """The titles and the header, which other shards may repeat."""

    @classmethod
    def open(cls, path: Path, hints: Hints, id_columns: int) -> Self:
        head = _read_head(path, hints.skip or 0)
        layout = find_layout(head, hints, id_columns)
        first = next(line for line in head if line.number == layout.first_line)
        return cls(path, hints, layout, first, frozenset(it.text for it in head if it.number < first.number))

    @property
    def width(self) -> int:
        return len(self.layout.choice.numbers)

    @property
    def skipped_lines(self) -> int:
        return self.layout.skip

    def sibling(self, path: Path) -> Self:
        """It may repeat the header or, as `split` leaves it, have none. Either way, --skip must cost it no row."""
        first = next((line for line in _filled_lines(path) if line.text not in self.preamble), None)
        if first is None:
            return replace(self, path=path, first=None)
        if is_row(first.text, self.layout):
            return replace(self, path=path, first=first, layout=replace(self.layout, first_line=first.number))
        mine = self.layout.choice
        # With a decimal mark of its own, one shard's 1.500 could be another's 1,500.
        hints = replace(self.hints, decimal=self.layout.decimal)
        other = self.open(path, hints, len(mine.ids))
        theirs = other.layout.choice
        if len(theirs.positions) != len(mine.positions):
            raise TableError(f"has {len(theirs.positions)} columns, but {self.path.name} has {len(mine.positions)}")
        if mine.names and theirs.names:
            for own, their in zip(mine.positions, theirs.positions, strict=True):
                if mine.names[own] != theirs.names[their]:
                    raise TableError(
                        f"column {their} is {theirs.names[their]!r}, but in {self.path.name} it is {mine.names[own]!r}",
                        "if the shards order their columns differently, give --columns the names",
                    )
        return other

    def survey(self, span: range) -> list[Block]:
        if self.first is None:
            return []
        start_byte = self.first.start_byte
        if is_gzipped(self.path):
            span = range(0 if span.start else sys.maxsize)
        if span.stop <= start_byte:
            return []
        block_bytes = min(max(_BLOCK_BYTES_PER_COLUMN * self.layout.width, _LEAST_BLOCK_BYTES), _MOST_BLOCK_BYTES)
        with open_stream(self.path) as file:
            file.seek(max(span.start, start_byte))
            if span.start > start_byte:
                finish_line(file)  # the span before this one has it
            return [
                Block(*count_rows(block), file.tell() - len(block), file.tell())
                for block in whole_lines(file, block_bytes, span.stop)
            ]

    def read(self, blocks: Sequence[Block], wanted: range) -> Iterator[Batch]:
        row, line = 0, self.layout.first_line
        with open_stream(self.path) as file:
            for block in blocks:
                if overlap(wanted, row, block.rows):
                    file.seek(block.start_byte)
                    batch = parse_block(file.read(block.stop_byte - block.start_byte), block, line, self.layout)
                    yield batch.cut(row, wanted)
                row, line = row + block.rows, line + block.lines


def shows_layout(path: Path) -> bool:
    return len(list(islice(_filled_lines(path), 2))) == 2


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
        if lines >= (_HEAD_LINES if chars < _HEAD_CHARS else _HEAD_LINES_IF_WIDE):
            break
    return head
