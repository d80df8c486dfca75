"""NumPy's .npy files. They are read in batches, as mapped pages would count against the rank's memory."""

import copy
from collections.abc import Sequence
from pathlib import Path
from tokenize import TokenError
from typing import Any, Self

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from workers.workloads.tables.arrays import BATCH_VALUES, refuse_infinite, refuse_text_options, whole_ids
from workers.workloads.tables.columns import choose
from workers.workloads.tables.files import Stream, is_gzipped, open_stream
from workers.workloads.tables.share import Block, Floats, Hints, IdChunks, TableError

_MOST_GZIP_RATIO = 1032


class NpyShard:
    skipped_lines = 0
    names: tuple[str, ...] = ()

    def __init__(self, path: Path, hints: Hints, id_columns: int) -> None:
        refuse_text_options(hints)
        self._read_header(path)
        self._choice = choose(hints.columns, (), self._columns, range(self._columns), id_columns)
        self.width = len(self._choice.numbers)

    @classmethod
    def shows_columns(cls, path: Path) -> bool:
        return cls(path, Hints(), 0)._rows > 0

    def sibling(self, path: Path) -> Self:
        other = copy.copy(self)
        other._read_header(path)
        if other._rows and other._columns != self._columns:
            raise TableError(f"has {other._columns} columns, but {self._path.name} has {self._columns}")
        return other

    def survey(self, span: range) -> list[Block]:
        return [Block(self._rows)] if span.start == 0 else []

    def read(self, blocks: Sequence[Block], wanted: range, numbers: Floats, ids: IdChunks) -> None:
        with open_stream(self._path) as file:
            if self._by_column:
                self._read_by_column(file, wanted, numbers, ids)
            else:
                self._read_by_row(file, wanted, numbers, ids)

    def _read_by_row(self, file: Stream, wanted: range, numbers: Floats, ids: IdChunks) -> None:
        choice, step = self._choice, max(BATCH_VALUES // self._columns, 1)
        every_column = choice.numbers == tuple(range(self._columns))
        for start in wanted[::step]:
            part = numbers[start - wanted.start :][:step]
            if every_column and self._dtype == part.dtype:
                self._fill(part, file, start * self._columns)
            else:
                stored = self._fill(np.empty((len(part), self._columns), self._dtype), file, start * self._columns)
                part[:] = stored if every_column else stored[:, choice.numbers]
                for chunks, position in zip(ids, choice.ids, strict=True):
                    chunks.append(whole_ids(stored[:, position], start, position, choice))
            refuse_infinite(part, start, choice.numbers, choice)

    def _read_by_column(self, file: Stream, wanted: range, numbers: Floats, ids: IdChunks) -> None:
        """As NumPy saves the values of a data frame."""
        choice = self._choice
        places = {position: place for place, position in enumerate(choice.numbers)}
        for position in sorted(choice.positions):
            column = self._fill(np.empty(len(wanted), self._dtype), file, position * self._rows + wanted.start)
            if position in choice.ids:
                ids[choice.ids.index(position)].append(whole_ids(column, wanted.start, position, choice))
            else:
                refuse_infinite(column[:, None], wanted.start, [position], choice)
                numbers[:, places[position]] = column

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
        most_bytes = path.stat().st_size * (_MOST_GZIP_RATIO if is_gzipped(path) else 1)
        if self._rows * self._columns * self._dtype.itemsize > most_bytes:
            raise self._cut_off()

    def _cut_off(self) -> TableError:
        return TableError(f"is cut off before the end of its {self._rows:,} rows")

    def _fill(self, array: NDArray[Any], file: Stream, first_value: int) -> NDArray[Any]:
        file.seek(self._start_byte + first_value * self._dtype.itemsize)
        if file.readinto(array.view(np.uint8).data) < array.nbytes:
            raise self._cut_off()
        return array
