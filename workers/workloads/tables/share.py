"""What the reader is given and gives back, and what it asks of each format."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, Protocol, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Floats = NDArray[np.float64]
IdChunks = list[list[pa.Array]]
"""For each column of ids, its rows in consecutive arrays of integers or strings."""
Decimal = Literal["point", "comma"]


class TableError(Exception):
    """A table that cannot be used. The advice names options, so it is kept apart for files that take none."""

    def __init__(self, problem: str, advice: str = "") -> None:
        super().__init__(f"{problem}; {advice}" if advice else problem)
        self.problem = problem
        self.advice = advice


@dataclass(frozen=True)
class Hints:
    """The user's --columns, --skip and --decimal. What is None is worked out from the file."""

    columns: str | None = None
    skip: int | None = None
    decimal: Decimal | None = None


@dataclass(frozen=True)
class Share:
    rows: Floats
    first_row: int
    total_rows: int
    skipped_lines: int = 0
    names: tuple[str, ...] = ()


class Block(NamedTuple):
    """Rows of a shard that can be read by themselves. Text alone needs to say where they lie."""

    rows: int
    lines: int = 0
    start_byte: int = 0
    stop_byte: int = 0


class Shard(Protocol):
    """One file of a table, with its columns chosen. Ratings have two columns of ids before their one of numbers."""

    width: int
    """Numbers in a row."""
    skipped_lines: int
    names: tuple[str, ...]
    """Of the chosen columns, if the file has any."""

    def __init__(self, path: Path, hints: Hints, id_columns: int) -> None: ...

    @classmethod
    def shows_columns(cls, path: Path) -> bool:
        """Whether the other shards can be held to this one. An empty partition may be saved with no columns."""

    def sibling(self, path: Path) -> Self:
        """Another file of the same table, which must have the same columns."""

    def survey(self, span: range) -> list[Block]:
        """The blocks that begin in these bytes of the file. Spans that tile the file give each block once."""

    def read(self, blocks: Sequence[Block], wanted: range, numbers: Floats, ids: IdChunks) -> None:
        """Fill `numbers` with the wanted rows, and append to `ids`. `blocks` are all of the file's."""


def share_of(total: int, rank: int, world_size: int) -> range:
    """The rows that a rank holds. Shares follow rank order and differ by at most one row."""
    return range(total * rank // world_size, total * (rank + 1) // world_size)


def overlap(wanted: range, start: int, length: int) -> range:
    """The part of `wanted` that lies in `length` places from `start`, counted from there."""
    return range(max(wanted.start - start, 0), min(wanted.stop - start, length))
