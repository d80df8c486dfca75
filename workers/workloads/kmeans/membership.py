"""Which cluster holds each of a rank's rows, and the clusters' sums, kept up to date as the centroids move.

Only rows that may have changed sides are looked at again. That history must leave no trace, because a replacement
starts without it: so labels are exact, and so are the sums, whatever the order in which rows came and went.
"""

import math

import numpy as np

from workers.workloads.compiled import kernel
from workers.workloads.instructions import aligned_zeros
from workers.workloads.kmeans.search import TABLE, Labels, Places, Screen, Singles
from workers.workloads.kmeans.vectors import DOUBLE_LANES, move_limbs, prefetch
from workers.workloads.tables import Floats

_MOST_LIMBS = 10
_ROWS_AHEAD = 8
# Moves are overstated, and leads understated, by more than their rounding.
_MOVE_MARGIN = 1 + 1e-6
_SUM_MARGIN = 1e-14


class Membership:
    """A row keeps its label until the centroids have used up its lead over the runner-up (Hamerly's bounds)."""

    def __init__(self, screen: Screen, k: int, by_dot: bool = False) -> None:
        count, width = screen.rows.shape
        self._screen, self._by_dot = screen, by_dot
        self._centroids: Floats | None = None
        # All rows begin in a cluster past the last, whose rows are always due.
        self.labels: Labels = np.full(count, k, np.uint32)
        # How much of a lead each cluster's rows can have lost in all, and at what such figure each row is due.
        self._lost, self._due_at = np.zeros(k + 1), np.zeros(count)
        self._due = np.empty(count, np.int64)
        self._grids = _grids(screen.smallest, screen.largest, count)
        self._limbs = aligned_zeros((k + 1, -(-width // DOUBLE_LANES), len(self._grids), DOUBLE_LANES), np.float64)
        self._counts = np.zeros(k + 1)

    def follow(self, centroids: Floats) -> None:
        """Give each row to its nearest centroid."""
        screen = self._screen
        if self._by_dot:  # no bound on distances holds for a dot product
            due = screen.everything
        else:
            if self._centroids is not None:
                _note_moves(self._centroids, centroids, screen.scale, self._lost)
            due = self._due[: _find_due(self.labels, self._due_at, self._lost, self._due)]
        self._centroids = centroids
        labels, _, leads = screen.nearest(centroids, due, self._by_dot)
        moved = _relabel(due, labels, leads, self._lost, self.labels, self._due_at, self._due)
        _transfer(screen.rows, self._due[:moved], labels, self.labels, self._grids, self._limbs, self._counts)

    def tally(self) -> Floats:
        """A line for each cluster: the sum of its rows, then their number."""
        tally = np.empty((len(self._counts) - 1, self._screen.rows.shape[1] + 1))
        _join_limbs(self._limbs, self._counts, tally)
        return tally


def _grids(smallest: float, largest: float, count: int) -> Floats:
    """Numbers that cut a value into limbs, from its high bits down: `(value + grid) - grid` rounds it to that grid.

    A limb is so short that `count` of them add up in float64 with no rounding.
    """
    bits = min(52 - count.bit_length(), 50)
    top, bottom = math.frexp(largest)[1], math.frexp(smallest)[1] - 53
    limbs = min(math.ceil((top - bottom) / bits), _MOST_LIMBS)
    return np.ldexp(1.5, np.maximum(top + 52 - bits * np.arange(1, limbs + 1), -1022))


@kernel(f"void({TABLE}, {TABLE}, f8, f8[::1])", fastmath={"reassoc"})
def _note_moves(before: Floats, after: Floats, scale: float, lost: Floats) -> None:
    """A lead shrinks by at most the move of the row's own centroid and the longest move of another."""
    k, width = after.shape
    moves = np.empty(k)
    longest = next_longest = 0.0
    for c in range(k):
        square = 0.0
        for j in range(width):
            step = after[c, j] - before[c, j]
            square += step * step
        moves[c] = move = math.sqrt(square) * scale
        longest, next_longest = max(longest, move), max(next_longest, min(longest, move))
    for c in range(k):
        other = next_longest if moves[c] == longest else longest
        lost[c] = (lost[c] + (moves[c] + other) * _MOVE_MARGIN) * (1 + _SUM_MARGIN)


@kernel("i8(u4[::1], f8[::1], f8[::1], i8[::1])", _nrt=False)
def _find_due(labels: Labels, due_at: Floats, lost: Floats, due: Places) -> int:
    count = 0
    for i in range(len(labels)):
        due[np.uint64(count)] = i
        count += not lost[labels[i]] < due_at[i]
    return count


@kernel("i8(i8[::1], u4[::1], f4[::1], f8[::1], u4[::1], f8[::1], i8[::1])", _nrt=False)
def _relabel(
    due: Places, found: Labels, leads: Singles, lost: Floats, labels: Labels, due_at: Floats, moved: Places
) -> int:
    """Returns how many rows changed sides. They come first in `moved`, and their former labels first in `found`."""
    count = 0
    for place in range(len(due)):
        i, new = np.uint64(due[place]), found[place]
        old, labels[i] = labels[i], new
        due_at[i] = (lost[new] + leads[place]) * (1 - _SUM_MARGIN)
        moved[np.uint64(count)], found[np.uint64(count)] = i, old
        count += old != new
    return count


@kernel(f"void({TABLE}, i8[::1], u4[::1], u4[::1], f8[::1], f8[:, :, :, ::1], f8[::1])", _nrt=False)
def _transfer(
    rows: Floats, moved: Places, former: Labels, labels: Labels, grids: Floats, limbs: Floats, counts: Floats
) -> None:
    for place in range(len(moved)):
        prefetch(rows[moved[min(place + _ROWS_AHEAD, len(moved) - 1)]])
        i = np.uint64(moved[place])
        old, new = former[place], labels[i]
        counts[old] -= 1
        counts[new] += 1
        move_limbs(rows[i], grids, limbs[old], limbs[new])


@kernel("void(f8[:, :, :, ::1], f8[::1], f8[:, ::1])", _nrt=False)
def _join_limbs(limbs: Floats, counts: Floats, tally: Floats) -> None:
    for c in range(len(tally)):
        for j in range(tally.shape[1] - 1):
            total = 0.0
            for limb in range(limbs.shape[2]):
                total += limbs[c, j // DOUBLE_LANES, limb, j % DOUBLE_LANES]
            tally[c, j] = total
        tally[c, -1] = counts[c]
