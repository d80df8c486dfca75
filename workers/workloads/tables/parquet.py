"""Parquet files. A rank decodes only the chosen columns of the row groups that hold its rows."""

import copy
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from workers.workloads.tables.arrays import BATCH_VALUES, refuse_infinite, refuse_text_options, whole_ids
from workers.workloads.tables.columns import choose
from workers.workloads.tables.files import is_gzipped
from workers.workloads.tables.share import Block, Floats, Hints, IdChunks, TableError, overlap

_UNNAMED_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
# The decoder holds a page and a dictionary, often 1 MiB each, for every column that it is reading.
_COLUMNS_AT_ONCE = 16


class ParquetShard:
    skipped_lines = 0

    def __init__(self, path: Path, hints: Hints, id_columns: int) -> None:
        refuse_text_options(hints)
        self._path, self._all_columns = path, hints.columns is None and not id_columns
        with _open(path) as file:
            schema = file.schema_arrow
            self._choice = choose(hints.columns, schema.names, len(schema), _data_columns(schema), id_columns)
            if hints.columns is None:
                self._refuse_named_index(schema)
            self._refuse_other_types(schema)
            self._lengths = {it: _numbers_per_row(file, schema.field(it)) for it in self._choice.numbers}
        self.width, self.names = sum(self._lengths.values()), self._choice.chosen_names

    @staticmethod
    def shows_columns(path: Path) -> bool:
        with _open(path) as file:
            return bool(file.metadata.num_rows)

    def sibling(self, path: Path) -> Self:
        with _open(path) as file:
            schema, rows = file.schema_arrow, file.metadata.num_rows
        other = copy.copy(self)
        other._path = path
        if rows:
            names = [self._choice.names[it] for it in self._choice.positions]
            found = [schema.names[it] for it in _data_columns(schema)] if self._all_columns else schema.names
            if odd := set(names) ^ set(found) if self._all_columns else set(names) - set(found):
                raise TableError(f"differs from {self._path.name}: only one of them has a column {min(odd)!r}")
            other._refuse_other_types(schema)
        return other

    def survey(self, span: range) -> list[Block]:
        if span.start:
            return []
        with _open(self._path) as file:
            return [Block(file.metadata.row_group(group).num_rows) for group in range(file.num_row_groups)]

    def read(self, blocks: Sequence[Block], wanted: range, numbers: Floats, ids: IdChunks) -> None:
        choice, filled = self._choice, 0
        with _open(self._path) as file:
            for chunks, position in zip(ids, choice.ids, strict=True):
                for row, (column,) in self._batches(file, blocks, wanted, [position]):
                    chunks.append(self._ids(column, row, position))
            for start in range(0, len(choice.numbers), _COLUMNS_AT_ONCE):
                positions = choice.numbers[start : start + _COLUMNS_AT_ONCE]
                origins = [position for position in positions for _ in range(self._lengths[position])]
                for row, columns in self._batches(file, blocks, wanted, positions):
                    parts = [self._numbers(column, row, it).T for column, it in zip(columns, positions, strict=True)]
                    # Stacked as whole columns and turned once, which spares the cache a stride for each column.
                    values = np.concatenate(parts).T if len(parts) > 1 else parts[0].T
                    refuse_infinite(values, row, origins, choice)
                    numbers[row - wanted.start :][: len(values), filled : filled + len(origins)] = values
                filled += len(origins)

    def _batches(
        self, file: pq.ParquetFile, blocks: Sequence[Block], wanted: range, positions: Sequence[int]
    ) -> Iterator[tuple[int, list[pa.Array]]]:
        """Some columns of the wanted rows, each batch with the number of its first row."""
        starts = np.cumsum([0, *(block.rows for block in blocks)]).tolist()
        groups = [group for group, block in enumerate(blocks) if overlap(wanted, starts[group], block.rows)]
        names = [self._choice.names[position] for position in positions]
        step, row = max(2 * BATCH_VALUES // sum(self._lengths.get(it, 1) for it in positions), 1), starts[groups[0]]
        for records in file.iter_batches(step, groups, names, use_threads=False):
            if mine := overlap(wanted, row, len(records)):
                columns = records.select(names).slice(mine.start, len(mine)).columns
                for column, position in zip(columns, positions, strict=True):
                    if column.null_count:
                        raise self._refusal(row + mine.start, column.is_null(), position, "the cell is empty")
                yield row + mine.start, columns
            row += len(records)
            if row >= wanted.stop:
                return
        raise TableError("changed while it was being read")

    def _refuse_named_index(self, schema: pa.Schema) -> None:
        """It is stored as the last columns, though it was none of the data frame's."""
        choice, index = self._choice, (schema.pandas_metadata or {}).get("index_columns", ())
        if named := [position for position in choice.positions if choice.names[position] in index]:
            others = [position for position in choice.numbers if position not in named]
            raise choice.refusal("", named[0], "is the index of a data frame, so it may not be data", others)

    def _refuse_other_types(self, schema: pa.Schema) -> None:
        choice = self._choice
        for position in choice.positions:
            if len(found := schema.get_all_field_indices(choice.names[position])) > 1:
                raise TableError(f"has {len(found)} columns named {choice.names[position]!r}")
        kinds = {it: _decoded(schema.field(choice.names[it]).type) for it in choice.positions}
        for position in choice.ids:
            if not _is_number(kinds[position]) and not _is_text(kinds[position]):
                raise choice.refusal("", position, f"holds {kinds[position]}, not ids")
        elements = {it: kind.value_type if _is_list(kind) and not choice.ids else kind for it, kind in kinds.items()}
        usable = [it for it in choice.numbers if _is_number(elements[it])]
        for position in sorted(set(choice.numbers) - set(usable)):
            raise choice.refusal("", position, f"holds {kinds[position]}, not numbers", usable)

    def _numbers(self, column: pa.Array, first_row: int, position: int) -> NDArray[Any]:
        length = self._lengths[position]
        if _is_list(column.type):
            if (odd := np.from_dlpack(pc.list_value_length(column)) != length).any():
                problem = f"the list does not have {length} numbers, as the first has"
                raise self._choice.refusal(f"row {first_row + odd.argmax()}", position, problem)
            column = column.flatten()
            if column.null_count:
                raise self._refusal(first_row, column.is_null(), position, "the list has a gap", length)
        return _as_numpy(column).reshape(-1, length)

    def _ids(self, column: pa.Array, first_row: int, position: int) -> pa.Array:
        if not _is_text(_decoded(column.type)):
            return whole_ids(_as_numpy(column), first_row, position, self._choice)
        texts = column.cast(pa.string())
        if not np.from_dlpack(lengths := pc.binary_length(texts)).all():
            raise self._refusal(first_row, pc.equal(lengths, 0), position, "the cell is empty")
        return texts

    def _refusal(self, first_row: int, bad: pa.Array, position: int, problem: str, length: int = 1) -> TableError:
        return self._choice.refusal(f"row {first_row + bad.index(True).as_py() // length}", position, problem)


def _open(path: Path) -> pq.ParquetFile:
    if is_gzipped(path):
        raise TableError("is Parquet inside gzip, which cannot be read in parts: unpack it with gunzip")
    # With a buffer, a column is read page by page. Without, a whole row group would be in memory.
    return pq.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False, page_checksum_verification=True)


def _data_columns(schema: pa.Schema) -> list[int]:
    return [position for position, name in enumerate(schema.names) if not _UNNAMED_PANDAS_INDEX.fullmatch(name)]


def _numbers_per_row(file: pq.ParquetFile, field: pa.Field) -> int:
    """A column of lists, as embeddings are stored, has as many as its first list."""
    if not _is_list(field.type):
        return 1
    first = next(file.iter_batches(1, columns=[field.name], use_threads=False), None)
    return max(len(first.column(0).flatten()), 1) if first else 1


def _as_numpy(column: pa.Array) -> NDArray[Any]:
    if isinstance(column, (pa.FloatingPointArray, pa.lib.IntegerArray)):
        return np.from_dlpack(column)  # to_numpy would load pandas wherever that is installed
    if pa.types.is_dictionary(column.type):
        return _as_numpy(column.dictionary_decode())
    if pa.types.is_decimal(column.type):
        column = column.cast(pa.string())  # the direct cast does not round as a parser does
    return np.from_dlpack(column.cast(pa.float64()))


def _decoded(kind: pa.DataType) -> pa.DataType:
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def _is_number(kind: pa.DataType) -> bool:
    return any(
        test(kind) for test in (pa.types.is_floating, pa.types.is_integer, pa.types.is_decimal, pa.types.is_boolean)
    )


def _is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, (pa.ListType, pa.LargeListType, pa.FixedSizeListType))
