"""How a built-in reads the tables on its command line. One that cannot be used ends the job, with no retry."""

from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import closeranks as cr
from workers.workloads.tables import Hints, TableError

Rows = TypeVar("Rows")


def read_own(read: Callable[..., Rows], source: Path, options: Namespace) -> Rows:
    """This rank's part of a table. All ranks call it."""
    hints = Hints(options.columns, options.skip, options.decimal)
    try:
        return read(source, cr.rank(), cr.world_size(), hints, gather=cr.allgather)
    except TableError as error:
        cr.fail(str(error))


def refuse_reordered(source: object, names: Sequence[str], first: Path, first_names: Sequence[str]) -> None:
    """A second file's columns are matched to the first's by place, so their headers must not say otherwise."""
    for name, expected in zip(names, first_names, strict=False):
        if name != expected and name and name in first_names:
            cr.fail(f"{source}: has {name!r} where {first.name} has {expected!r}; put their columns in one order")
