"""A table of ratings: a user's id, an item's id and a number on each row."""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from workers.workloads.tables.reading import NO_HINTS, Gather, Table
from workers.workloads.tables.share import Floats, Hints

Codes = NDArray[np.int32]
Ids = NDArray[np.int64] | list[str]
"""Integers only where every id is plainly one: 007 and +7 are text."""

# An integer as Python writes it, or as pandas and numpy.savetxt do once they hold it as a float.
_INTEGER = re.compile(r"(?:0|-?[1-9][0-9]{0,18})(?:\.0)?|-?[0-9]\.[0-9]{18}e\+[01][0-9]")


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
    total_rows: int
    names: tuple[str, ...]


def read_ratings(
    source: Path, rank: int = 0, world_size: int = 1, hints: Hints = NO_HINTS, gather: Gather | None = None
) -> Ratings:
    """One rank's ratings, shared out as by `read_share`. Its codes are its own until `merge_ids` joins them."""
    table = Table(source, rank, world_size, hints, gather, id_columns=2)
    numbers, (users, items) = table.read()
    coded_users, coded_items = _encode(users), _encode(items)
    pa.default_memory_pool().release_unused()
    return Ratings(coded_users, coded_items, numbers[:, 0], table.total_rows, table.first.names)


def merge_ids(parts: Sequence[Ids]) -> tuple[Ids, list[Codes]]:
    """All ids, sorted, and for each part the place of its ids among them. One id of text makes them all text."""
    if all(_is_integer(text) for part in parts if isinstance(part, list) for text in part):
        whole = [
            np.array([int(Decimal(text)) for text in it], np.int64) if isinstance(it, list) else it for it in parts
        ]
        numbers, places = np.unique(np.concatenate(whole), return_inverse=True)
        return numbers, np.split(places.astype(np.int32), np.cumsum([len(part) for part in parts[:-1]], dtype=int))
    texts = [part if isinstance(part, list) else list(map(str, part.tolist())) for part in parts]
    merged = sorted(set().union(*texts))
    place_of = {text: place for place, text in enumerate(merged)}
    return merged, [np.fromiter(map(place_of.__getitem__, part), np.int32, len(part)) for part in texts]


def _is_integer(text: str) -> bool:
    return _INTEGER.fullmatch(text) is not None and -(2**63) <= (value := Decimal(text)) < 2**63 and not value % 1


def _encode(chunks: list[pa.Array]) -> Coded:
    """Empties `chunks`, so that their memory is free before the next column needs its own."""
    if not sum(map(len, chunks)):
        return Coded(np.empty(0, np.int32), np.empty(0, np.int64))
    if len({chunk.type for chunk in chunks}) > 1:
        chunks[:] = [chunk.cast(pa.string()) for chunk in chunks]
    encoded = pc.dictionary_encode(pa.chunked_array(chunks)).chunks
    chunks.clear()
    codes = np.concatenate([np.from_dlpack(chunk.indices) for chunk in encoded], dtype=np.int32)
    distinct = encoded[-1].dictionary
    with contextlib.suppress(pa.ArrowInvalid):
        integers = distinct.cast(pa.int64())
        if integers.cast(distinct.type).equals(distinct):
            return Coded(codes, np.array(np.from_dlpack(integers), np.int64))
    return Coded(codes, distinct.cast(pa.string()).to_pylist())
