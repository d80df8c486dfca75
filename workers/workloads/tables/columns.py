"""The syntax of --columns, read and written."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import groupby

from workers.workloads.tables.share import TableError

_SPAN = re.compile(r"(\d+)(?:\s*-\s*(\d+))?")


def choose_columns(spec: str, names: Sequence[str], width: int) -> tuple[int, ...]:
    """The positions that `spec` lists, in its order."""
    chosen = tuple(position for item in spec.split(",") for position in _positions(item.strip(), names, width))
    position, times = Counter(chosen).most_common(1)[0]
    if times > 1:
        raise TableError(f"--columns lists column {position} more than once")
    return chosen


def _positions(item: str, names: Sequence[str], width: int) -> Sequence[int]:
    span = _SPAN.fullmatch(item)
    if span and int(span[1]) <= int(span[2] or span[1]) < width:
        return range(int(span[1]), int(span[2] or span[1]) + 1)
    named = [position for position, name in enumerate(names) if item and name == item]
    if len(named) == 1:
        return named
    if named:
        raise TableError(f"columns {spell_columns(named)} are all named {item!r}", "give --columns a position")
    shown = ", ".join([*filter(None, names[:12]), *(["..."] if names[12:] else [])])
    choices = f"or the names {shown}" if names else "as there is no header"
    raise TableError(f"has no column {item!r}", f"--columns takes positions from 0 to {width - 1}, {choices}")


def spell_columns(positions: Sequence[int]) -> str:
    """Positions as a user would type them: 0,2-5."""
    runs = [[p for _, p in run] for _, run in groupby(enumerate(positions), key=lambda pair: pair[1] - pair[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def advise_without(position: int, columns: Sequence[int]) -> str:
    """How to leave a column out by naming the others; empty where there are none."""
    others = [other for other in columns if other != position]
    return f"to leave the column out, pass --columns {spell_columns(others)}" if others else ""
