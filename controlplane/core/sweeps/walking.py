"""Finding the next points that a sweep has not run yet."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from controlplane.core.sweeps.keys import point_key
from controlplane.core.sweeps.progress import Tally
from controlplane.core.sweeps.space import Params
from controlplane.core.sweeps.spec import Method, Spec

LOOKS_PER_STEP = 500
MOST_MISSES = 2000  # or, of a space that can be counted, so many for each of its points:
MISSES_PER_POINT = 20


class Point(NamedTuple):
    context: str
    params: Params
    key: bytes

    @classmethod
    def of(cls, context: str, params: Params) -> "Point":
        return cls(context, params, point_key(context, params))


def next_context(tallies: dict[str, Tally]) -> str | None:
    """Contexts take turns, so that all have results early."""
    return min((name for name, it in tallies.items() if it.is_open), key=lambda it: tallies[it].points, default=None)


def accept(spec: Spec, tally: Tally, point: Point, known: Collection[bytes]) -> bool:
    """Count a point as tried, and say whether it is new."""
    new, size = point.key not in known, spec.contexts[point.context].space.size
    tally.number, tally.points, tally.misses = tally.number + 1, tally.points + new, 0 if new else tally.misses + 1
    # After a file is run again, a random search first draws the points that it has already.
    patience = tally.points + max(MOST_MISSES, MISSES_PER_POINT * min(size or 0, tally.points + 1))
    tally.exhausted = tally.is_open and (
        tally.number == size if spec.method is Method.GRID else tally.misses > patience
    )
    return new


def new_points(
    spec: Spec, seed: int, tallies: dict[str, Tally], wanted: int, find: Callable[[list[bytes]], set[bytes]]
) -> list[Point]:
    """Up to `wanted`, or fewer after a bounded search. `find` says which of some keys the sweep has already."""
    numbers = {name: it.number for name, it in tallies.items() if it.is_open}
    # Where earlier points were no new ones, these may not be either.
    spare = max((4 * (it.misses + wanted) for it in tallies.values() if it.number != it.points), default=0)
    candidates: list[Point] = []
    turns = {name: tallies[name].points for name in numbers}
    while turns and len(candidates) < max(wanted, min(spare, LOOKS_PER_STEP)):
        name = min(turns, key=turns.__getitem__)
        candidates.append(Point.of(name, spec.point(name, numbers[name], seed)))
        numbers[name], turns[name] = numbers[name] + 1, turns[name] + 1
        if spec.method is Method.GRID and numbers[name] == spec.contexts[name].space.size:
            del turns[name]
    known, found = find([it.key for it in candidates]), list[Point]()
    for point in candidates:
        tally = tallies[point.context]
        if len(found) < wanted and tally.is_open and accept(spec, tally, point, known):
            found.append(point)
            known.add(point.key)
    return found
