"""NumPy's .npy files. They are read in batches, as mapped pages would count against the rank's memory."""

import copy
from collections.abc import Iterator, Sequence
from pathlib import Path
from tokenize import TokenError
from typing import Any, Self

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from workers.workloads.tables.arrays import BATCH_VALUES, refuse_infinite, refuse_text_options, whole_ids
from workers.workloads.tables.columns import choose
from workers.workloads.tables.files import Stream, is_gzipped, open_stream
from workers.workloads.tables.share import Batch, Block, Hints, TableError

# Stored column by column, a batch takes a read for each column.
_LEAST_ROWS_IF_BY_COLUMN = 2048


class NpyShard:
    skipped_lines = 0

    def __init__(self, path: Path, hints: Hints, id_columns: int) -> None:
        refuse_text_options(hints)
        self._read_header(path)
        self._choice = choose(hints.columns, (), self._columns, range(self._columns), id_columns)
        self.width = len(self._choice.numbers)

    def sibling(self, path: Path) -> Self:
        other = copy.copy(self)
        other._read_header(path)
        if other._rows and other._columns != self._columns:
            raise TableError(f"has {other._columns} columns, but {self._path.name} has {self._columns}")
        return other

    def survey(self, span: range) -> list[Block]:
        return [Block(self._rows)] if span.start == 0 else []

    def read(self, blocks: Sequence[Block], wanted: range) -> Iterator[Batch]:
        choice, step = self._choice, max(BATCH_VALUES // self._columns, 1)
        if self._by_column:
            step = len(wanted) if is_gzipped(self._path) else max(step, _LEAST_ROWS_IF_BY_COLUMN)
        every_column = choice.numbers == tuple(range(self._columns))
        with open_stream(self._path) as file:
            for start in wanted[::step]:
                stored = self._read_rows(file, start, min(step, wanted.stop - start))
                numbers = np.asarray(stored if every_column else stored[:, choice.numbers], np.float64)
                refuse_infinite(numbers, start, choice.numbers, choice)
                yield Batch([whole_ids(stored[:, it], start, it, choice) for it in choice.ids], numbers)

    def _read_header(self, path: Path) -> None:
        with open_stream(path) as file:
            try:
                read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
                shape, self._by_column, self._dtype = read(file)
            except (ValueError, TokenError) as error:
                raise TableError(f"is a damaged .npy file: {error}") from None
            self._path, self._start_byte = path, file.tell()
        if self._dtype.kind not in "biuf" or len(shape) not in (1, 2) or 0 in shape[1:]:
            raise TableError(f"holds an array of {self._dtype} with shape {shape}, not rows of real numbers")
        self._rows, self._columns = shape[0], shape[1] if len(shape) == 2 else 1

    def _read_rows(self, file: Stream, start: int, count: int) -> NDArray[Any]:
        if self._by_column:
            return np.array([self._read(file, it * self._rows + start, count) for it in range(self._columns)]).T
        return self._read(file, start * self._columns, count * self._columns).reshape(count, -1)

    def _read(self, file: Stream, start: int, count: int) -> NDArray[Any]:
        file.seek(self._start_byte + start * self._dtype.itemsize)
        content = file.read(count * self._dtype.itemsize)
        if len(content) < count * self._dtype.itemsize:
            raise TableError(f"is cut off before the end of its {self._rows:,} rows")
        return np.frombuffer(content, self._dtype)
