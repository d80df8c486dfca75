"""Each row's nearest centroid: screened in int16 or float32, and measured in float64 wherever rounding could decide.

So a label depends on the row and the centroids alone. It is the least float64 distance, and of equals the first.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from workers.workloads.compiled import helper, kernel
from workers.workloads.instructions import LANES, aligned_zeros
from workers.workloads.kmeans.vectors import (
    MOST_TILE_ROWS,
    TILE_ROWS,
    prefetch,
    score_coarse_tile,
    score_tile,
    two_least,
)
from workers.workloads.tables import Floats

Singles = NDArray[np.float32]
Labels = NDArray[np.uint32]
Places = NDArray[np.int64]
Shorts = NDArray[np.int16]

ANY_ORDER = {"reassoc", "contract"}
# Numba's name for a table that a kernel only reads, and that so may be a file mapped into memory.
TABLE = "Array(f8, 2, 'C', readonly=True)"

# The screen scales values to below 2⁴⁰, which leaves room above for their squares and below for rows beside outliers.
_TOP_EXPONENT = 39
_LARGEST_NORM = 2.0**120
_UNDERFLOW = np.float32(2.0**-80)
# In int16, every row and centroid is stretched to this length, so that no product of two overflows int32.
_COARSE_LENGTH = 32767
_NARROWEST_COARSE = 24
# Fetching a float64 row costs about as much as measuring this many distances from it.
_FETCH_COST = 5
_ORIGIN_SAMPLE = 101
_MAGNITUDE_BITS = np.uint64(2**63 - 1)


class Found(NamedTuple):
    labels: Labels
    # In the screen's unit, and both too low rather than too high:
    floors: Singles  # the squared distance from the nearest centroid
    leads: Singles  # how much farther the next one is


class Screen:
    """Rows, with a small copy that is scaled and, unless dot products are wanted, centred.

    Wide rows are copied coarsely, as int16, which is twice as fast to score. If that leaves too many in doubt, as it
    does within groups that lie far apart, they are copied again as float32.
    """

    def __init__(self, rows: Floats, centred: bool = True, may_be_coarse: bool = True) -> None:
        count, width = rows.shape
        self.rows, self.everything = rows, np.arange(count)
        self.smallest, self.largest = magnitudes(rows)
        sample = np.sort(rows[:: count // _ORIGIN_SAMPLE + 1], axis=0)
        self._origin = sample[len(sample) // 2].copy() if centred and count else np.zeros(width)
        self.scale = 2.0 ** min(_TOP_EXPONENT - math.frexp(self.largest)[1], 400)
        self._found = Found(np.empty(count, np.uint32), np.empty(count, np.float32), np.empty(count, np.float32))
        self.norms = np.empty(count, np.float32)
        total, squares = self._copy(coarse=may_be_coarse and width >= _NARROWEST_COARSE)
        self.mean: Floats = self._origin + total / max(count, 1)
        with np.errstate(over="ignore"):  # such values are about to be refused
            self.spread = max(squares - float(total @ total) / max(count, 1), 0.0)

    def _copy(self, coarse: bool) -> tuple[Floats, float]:
        count, width = self.rows.shape
        self.coarse, self.cells = coarse, np.zeros((count, (width + 1) // 2 if coarse else width), np.float32)
        self._steps, total = np.empty(count * coarse, np.float32), np.zeros(width)
        # Rounding to float32 spoils a score by at most this part of |row|² + |centroid|².
        self.error = np.float32(math.expm1((16 if coarse else 2 * width + 16) * 2.0**-24))
        # Rounding to int16 spoils a product by at most this much: each factor is off by half a step in each column.
        self._bias = math.ceil(_COARSE_LENGTH * math.sqrt(width) + width) if coarse else 0
        copy = self.cells, self.cells.view(np.int16), self.norms, self._steps
        return total, _narrow(self.rows, self._origin, self.scale, coarse, *copy, total)

    def nearest(self, centroids: Floats, which: Places, by_dot: bool = False) -> Found:
        """For the rows that `which` names. The next search overwrites the result."""
        k, part = len(centroids), (0.0 if by_dot else 1.0) - float(self.error)
        (panels, scores), (norms, steps) = workspace(k, self.cells.shape[1]), np.zeros((2, k), np.float32)
        _pack(centroids, self._origin, self.scale, part, self.coarse, panels, panels.view(np.int16), norms, steps)
        screen = self.cells, self.norms, self._steps, self.error, self._bias
        work = _search(self.rows, centroids, by_dot, *screen, which, panels, norms, steps, scores, *self._found)
        saved = max(len(which), len(self.rows) // 16) * (k // 8 + 3)  # by int16, in float64 distances
        if self.coarse and work > saved:
            self._copy(coarse=False)
        return Found(*(array[: len(which)] for array in self._found))  # type: ignore[arg-type]


def workspace(k: int, cells: int) -> tuple[Singles, Singles]:
    """The `panels` and `scores` of a tile, for k centroids."""
    count = -(-k // LANES)
    return aligned_zeros((count, cells + 2, LANES), np.float32), aligned_zeros(
        (MOST_TILE_ROWS, count * LANES), np.float32
    )


def magnitudes(rows: Floats) -> tuple[float, float]:
    """The smallest absolute value other than zero, and the largest. Both are 0 where there is no such value."""
    smallest, largest = np.array(_extreme_bits(rows.reshape(-1).view(np.uint64)), np.uint64).view(np.float64)
    return float(smallest), float(largest)


def costs(rows: Floats, centroids: Floats, labels: Labels, by_dot: bool = False) -> Floats:
    """Each row's squared distance from its centroid, or minus their dot product."""
    result = np.empty(len(rows))
    _measure(rows, centroids, labels, by_dot, result)
    return result


@helper(fastmath=ANY_ORDER, forceinline=True)
def cost(rows: Floats, i: int | np.uint64, centroids: Floats, c: int, by_dot: bool) -> float:
    total = 0.0
    if by_dot:
        for j in range(rows.shape[1]):
            total -= rows[i, j] * centroids[c, j]
    else:
        for j in range(rows.shape[1]):
            difference = rows[i, j] - centroids[c, j]
            total += difference * difference
    return total


@kernel(f"void({TABLE}, {TABLE}, u4[::1], b1, f8[::1])", _nrt=False)
def _measure(rows: Floats, centroids: Floats, labels: Labels, by_dot: bool, result: Floats) -> None:
    for i in range(len(rows)):
        result[i] = cost(rows, i, centroids, labels[i], by_dot)


@kernel("UniTuple(u8, 2)(Array(u8, 1, 'C', readonly=True))", _nrt=False)
def _extreme_bits(values: NDArray[np.uint64]) -> tuple[np.uint64, np.uint64]:
    """Magnitudes are ordered as their bits are. Taking one away sends zero to the top, out of the minimum's way."""
    one = np.uint64(1)
    low, high = ~np.uint64(0), np.uint64(0)
    for i in range(len(values)):
        bits = values[i] & _MAGNITUDE_BITS
        low, high = min(low, bits - one), max(high, bits)
    return low + one, high


@kernel(
    f"f8({TABLE}, f8[::1], f8, b1, f4[:, ::1], i2[:, ::1], f4[::1], f4[::1], f8[::1])", fastmath=ANY_ORDER, _nrt=False
)
def _narrow(
    rows: Floats,
    origin: Floats,
    scale: float,
    coarse: bool,
    cells: Singles,
    shorts: Shorts,
    norms: Singles,
    steps: Singles,
    total: Floats,
) -> float:
    """Also adds up the rows, into `total`, and their squares, both as seen from the origin."""
    squares = 0.0
    for i in range(len(rows)):
        norm = 0.0
        for j in range(rows.shape[1]):
            value = rows[i, j] - origin[j]
            total[j] += value
            norm += value * value
        norms[i] = norm * (scale * scale)
        squares += norm
        if coarse:
            steps[i] = math.sqrt(norm) * scale / _COARSE_LENGTH
            stretch = _COARSE_LENGTH / math.sqrt(norm) if norm else 0.0
            for j in range(rows.shape[1]):
                shorts[i, j] = np.int32(np.rint((rows[i, j] - origin[j]) * stretch))
        else:
            for j in range(rows.shape[1]):
                cells[i, j] = (rows[i, j] - origin[j]) * scale
    return squares


@kernel(f"void({TABLE}, f8[::1], f8, f8, b1, f4[:, :, ::1], i2[:, :, ::1], f4[::1], f4[::1])", _nrt=False)
def _pack(
    centroids: Floats,
    origin: Floats,
    scale: float,
    part: float,
    coarse: bool,
    panels: Singles,
    shorts: Shorts,
    norms: Singles,
    steps: Singles,
) -> None:
    """A centroid's score is `part` of its norm, less twice its product with the row."""
    k, width = centroids.shape
    for c in range(k, len(panels) * LANES):
        panels[c // LANES, -2, c % LANES] = np.inf
    for c in range(k):
        panel, lane, norm = c // LANES, c % LANES, 0.0
        for j in range(width):
            value = (centroids[c, j] - origin[j]) * scale
            norm += value * value
        if norm > _LARGEST_NORM:  # too far out for float32: it wins every screening, and leaves the winner in doubt
            panels[panel, -2, lane], norms[c] = -_LARGEST_NORM, np.inf
            continue
        panels[panel, -2, lane], norms[c] = part * norm, norm
        if not coarse:
            for j in range(width):
                panels[panel, j, lane] = -2 * scale * (centroids[c, j] - origin[j])
        elif norm:
            panels[panel, -1, lane] = steps[c] = 2 * math.sqrt(norm) / _COARSE_LENGTH
            stretch = _COARSE_LENGTH / math.sqrt(norm)
            for j in range(width):
                shorts[panel, j // 2, 2 * lane + j % 2] = np.rint((origin[j] - centroids[c, j]) * scale * stretch)


@kernel(
    f"i8({TABLE}, {TABLE}, b1, f4[:, ::1], f4[::1], f4[::1], f4, i4, i8[::1],"
    "f4[:, :, ::1], f4[::1], f4[::1], f4[:, ::1], u4[::1], f4[::1], f4[::1])",
    _nrt=False,
)
def _search(
    rows: Floats,
    centroids: Floats,
    by_dot: bool,
    cells: Singles,
    row_norms: Singles,
    row_steps: Singles,
    error: np.float32,
    bias: int,
    which: Places,
    panels: Singles,
    norms: Singles,
    steps: Singles,
    scores: Singles,
    labels: Labels,
    floors: Singles,
    leads: Singles,
) -> int:
    """Returns what the rows in doubt cost, in float64 distances."""
    zero, work = np.float32(0), 0
    for start in range(0, len(which), TILE_ROWS):
        if bias:
            score_coarse_tile(cells, which, start, panels, scores, row_steps, -bias)
        else:
            score_tile(cells, which, start, panels, scores)
        for r in range(min(TILE_ROWS, len(which) - start)):
            place = np.uint64(start + r)
            i = np.uint64(which[place])
            if cells.shape[1] >= LANES:
                prefetch(cells[which[min(start + r + 2 * TILE_ROWS, len(which) - 1)]])
            label, best, second = two_least(scores[r])
            # Scores come out low by their error, so with `base` added each is below its true squared distance.
            base = row_norms[i] - error * row_norms[i] - _UNDERFLOW
            doubt = error * (row_norms[i] + norms[label]) + _UNDERFLOW
            if bias:
                doubt += np.float32(bias) * steps[label] * row_steps[i]
            ceiling = best + doubt + doubt
            floors[place] = base + best
            if second > ceiling:
                leads[place] = math.sqrt(max(base + second, zero)) - math.sqrt(max(base + ceiling, zero))
            else:
                leads[place], least = 0, np.inf
                work += _FETCH_COST
                for c in range(len(centroids)):
                    if scores[r, c] <= ceiling:
                        exact = cost(rows, i, centroids, c, by_dot)
                        work += 1
                        if exact < least:
                            label, least = np.uint32(c), exact
            labels[place] = label
    return work
