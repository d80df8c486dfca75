"""Which columns are read, and the syntax of --columns."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from workers.workloads.tables.share import TableError

_SPAN = re.compile(r"(\d+)(?:\s*-\s*(\d+))?")
_RATINGS_ADVICE = "--columns takes the user, the item and the rating, in that order"
_ROLES = (re.compile("user.?(id)?"), re.compile("(item|movie|product|book).?(id)?"), re.compile("ratings?|stars"))
_TIME = re.compile("(unix.?)?(time(.?stamp)?|date(.?time)?|ts)")


@dataclass(frozen=True)
class Choice:
    ids: tuple[int, ...]
    numbers: tuple[int, ...]
    names: tuple[str, ...]
    """Of all the file's columns, if it has a header."""

    @property
    def positions(self) -> tuple[int, ...]:
        return self.ids + self.numbers

    @property
    def chosen_names(self) -> tuple[str, ...]:
        return tuple(self.names[position] for position in self.positions) if self.names else ()

    def name(self, position: int) -> str:
        return f"column {position}" + (f" ({self.names[position]})" if self.names and self.names[position] else "")

    def advise(self, position: int, usable: Sequence[int] | None = None) -> str:
        """How to do without a column; empty where there are no others."""
        if self.ids:
            return f"if it is the wrong column, {_RATINGS_ADVICE}"
        others = [other for other in (self.numbers if usable is None else usable) if other != position]
        return f"to leave the column out, pass --columns {spell_columns(others)}" if others else ""

    def refusal(self, row: str, position: int, problem: str, usable: Sequence[int] | None = None) -> TableError:
        where = ", ".join(filter(None, [row, self.name(position)]))
        return TableError(f"{where}: {problem}", self.advise(position, usable))


def choose(spec: str | None, names: Sequence[str], width: int, used: Sequence[int], id_columns: int) -> Choice:
    """The columns that `spec` lists, in its order. Without one: all that are used or, for ratings, the first three."""
    if spec is None:
        chosen = tuple(used[: id_columns + 1] if id_columns else used)
        if len(chosen) <= id_columns:
            raise TableError("has too few columns" + (" for a user, an item and a rating" if id_columns else ""))
        if id_columns and names:
            _refuse_other_order(names, chosen)
    else:
        chosen = tuple(position for item in spec.split(",") for position in _positions(item.strip(), names, width))
        position, times = Counter(chosen).most_common(1)[0]
        if times > 1:
            raise TableError(f"--columns lists column {position} more than once")
        if id_columns and len(chosen) != id_columns + 1:
            raise TableError(f"--columns {spec} does not list three columns", _RATINGS_ADVICE)
    return Choice(chosen[:id_columns], chosen[id_columns:], tuple(names))


def _refuse_other_order(names: Sequence[str], chosen: Sequence[int]) -> None:
    for role, expected in zip(_ROLES, chosen, strict=True):
        named = [position for position, name in enumerate(names) if role.fullmatch(name.lower())]
        if named and expected not in named:
            raise TableError(f"has {names[named[0]]!r} in column {named[0]}, not {expected}", _RATINGS_ADVICE)
    if _TIME.fullmatch(names[chosen[-1]].lower()):
        raise TableError(f"has {names[chosen[-1]]!r} in column {chosen[-1]}, where the rating belongs", _RATINGS_ADVICE)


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
