"""A table of ratings: a user's id, an item's id and a number on each row."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from workers.workloads.tables.reading import NO_HINTS, Gather, Table
from workers.workloads.tables.share import Floats, Hints

Codes = NDArray[np.int32]
Ids = NDArray[np.int64] | list[str]
"""Integers only where every id is written as Python would write one, so that `str` gives the user's own back."""


@dataclass(frozen=True)
class Coded:
    """A column of ids. Row `i` has `ids[codes[i]]`, and `ids` holds each once, in order of appearance."""

    codes: Codes
    ids: Ids


@dataclass(frozen=True)
class Ratings:
    users: Coded
    items: Coded
    values: Floats
    first_row: int
    total_rows: int
    skipped_lines: int


def read_ratings(
    source: Path, rank: int = 0, world_size: int = 1, hints: Hints = NO_HINTS, gather: Gather | None = None
) -> Ratings:
    """One rank's ratings, shared out as by `read_share`. Its codes are its own until `merge_ids` joins them."""
    table = Table(source, rank, world_size, hints, gather, id_columns=2)
    values = np.empty(len(table.mine))
    users, items = [], []
    for place, batch in table.batches():
        values[place] = batch.numbers[:, 0]
        users.append(batch.ids[0])
        items.append(batch.ids[1])
    coded_users, coded_items = _encode(users), _encode(items)
    pa.default_memory_pool().release_unused()
    return Ratings(coded_users, coded_items, values, table.mine.start, table.total_rows, table.first.skipped_lines)


def merge_ids(parts: Sequence[Ids]) -> tuple[Ids, list[Codes]]:
    """All ids, sorted, and for each part the place of its ids among them. One id of text makes them all text."""
    if not any(isinstance(part, list) and part for part in parts):
        numbers, places = np.unique(np.concatenate([np.asarray(it, np.int64) for it in parts]), return_inverse=True)
        return numbers, np.split(places.astype(np.int32), np.cumsum([len(part) for part in parts[:-1]], dtype=int))
    texts = [part if isinstance(part, list) else list(map(str, part.tolist())) for part in parts]
    merged = sorted(set().union(*texts))
    place_of = {text: place for place, text in enumerate(merged)}
    return merged, [np.fromiter(map(place_of.__getitem__, part), np.int32, len(part)) for part in texts]


def _encode(chunks: list[pa.Array]) -> Coded:
    """Empties `chunks`, so that their memory is free before the next column needs its own."""
    if not sum(map(len, chunks)):
        return Coded(np.empty(0, np.int32), np.empty(0, np.int64))
    if len({chunk.type for chunk in chunks}) > 1:
        chunks[:] = [chunk.cast(pa.string()) for chunk in chunks]
    encoded = pc.dictionary_encode(pa.chunked_array(chunks)).chunks
    chunks.clear()
    codes = np.concatenate([np.from_dlpack(chunk.indices) for chunk in encoded])
    distinct = encoded[-1].dictionary
    with contextlib.suppress(pa.ArrowInvalid):
        integers = distinct.cast(pa.int64())
        if integers.cast(distinct.type).equals(distinct):
            return Coded(codes, np.from_dlpack(integers).copy())
    return Coded(codes, distinct.cast(pa.string()).to_pylist())
