"""What every format's reader is given, and what it gives back."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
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


def share_of(total_rows: int, rank: int, world_size: int) -> range:
    """The rows that a rank holds. Shares follow rank order and differ by at most one row."""
    return range(total_rows * rank // world_size, total_rows * (rank + 1) // world_size)
