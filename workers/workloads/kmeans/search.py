"""Each row's nearest centroid: screened in float32, and measured in float64 wherever rounding could decide.

So a label depends on the row and the centroids alone. It is the least float64 distance, and of equals the first.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from workers.workloads.compiled import helper, kernel
from workers.workloads.kmeans.vectors import LANES, MOST_TILE_ROWS, TILE_ROWS, score_tile, two_least
from workers.workloads.tables import Floats

Singles = NDArray[np.float32]
Labels = NDArray[np.uint32]
Places = NDArray[np.int64]

ANY_ORDER = {"reassoc", "contract"}
# Numba's name for a table that a kernel only reads, and that so may be a file mapped into memory.
TABLE = "Array(f8, 2, 'C', readonly=True)"

# The screen scales values to below 2⁴⁰, which leaves room above for their squares and below for rows beside outliers.
_TOP_EXPONENT = 39
_LARGEST_NORM = 2.0**120
_UNDERFLOW = np.float32(2.0**-100)
_ORIGIN_SAMPLE = 101
_MAGNITUDE_BITS = np.uint64(2**63 - 1)


class Found(NamedTuple):
    labels: Labels
    # In the screen's unit, and both too low rather than too high:
    floors: Singles  # the squared distance from the nearest centroid
    leads: Singles  # how much farther the next one is


class Screen:
    """Rows, with a float32 copy that is scaled and, unless dot products are wanted, centred."""

    def __init__(self, rows: Floats, centred: bool = True) -> None:
        count, width = rows.shape
        self.rows, self.everything = rows, np.arange(count)
        self.smallest, self.largest = magnitudes(rows)
        sample = np.sort(rows[:: count // _ORIGIN_SAMPLE + 1], axis=0)
        self._origin = sample[len(sample) // 2].copy() if centred and count else np.zeros(width)
        self.scale = 2.0 ** min(_TOP_EXPONENT - math.frexp(self.largest)[1], 400)
        self.singles, self.norms = np.empty((count, width), np.float32), np.empty(count, np.float32)
        total = np.zeros(width)
        squares = _narrow(rows, self._origin, self.scale, self.singles, self.norms, total)
        self.mean: Floats = self._origin + total / max(count, 1)
        with np.errstate(over="ignore"):  # such values are about to be refused
            self.spread = max(squares - float(total @ total) / max(count, 1), 0.0)
        # A score is wrong by at most this part of |row|² + |centroid|²: twice a rounding for each column, and a few.
        self._error = np.float32(math.expm1((2 * width + 16) * 2.0**-24))
        self._found = Found(np.empty(count, np.uint32), np.empty(count, np.float32), np.empty(count, np.float32))

    def nearest(self, centroids: Floats, which: Places, by_dot: bool = False) -> Found:
        """For the rows that `which` names. The next search overwrites the result."""
        panels, scores = workspace(*centroids.shape)
        norms = np.empty(len(centroids), np.float32)
        _pack(centroids, self._origin, self.scale, (0.0 if by_dot else 1.0) - float(self._error), panels, norms)
        screen = self.singles, self.norms, self._error
        _search(self.rows, centroids, by_dot, *screen, which, panels, norms, scores, *self._found)
        return Found(*(array[: len(which)] for array in self._found))  # type: ignore[arg-type]


def workspace(k: int, width: int) -> tuple[Singles, Singles]:
    """The `panels` and `scores` of `score_tile`, for k centroids."""
    count = -(-k // LANES)
    return _aligned(count, width + 1, LANES), _aligned(MOST_TILE_ROWS, count * LANES)


def _aligned(*shape: int) -> Singles:
    """Zeros that start on a cache line, since a vector that straddles two takes twice as long to load."""
    spare = np.zeros(math.prod(shape) + LANES, np.float32)
    return spare[-spare.ctypes.data // 4 % LANES :][: math.prod(shape)].reshape(shape)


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
def cost(rows: Floats, i: int, centroids: Floats, c: int, by_dot: bool) -> float:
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


@kernel(f"f8({TABLE}, f8[::1], f8, f4[:, ::1], f4[::1], f8[::1])", fastmath=ANY_ORDER, _nrt=False)
def _narrow(rows: Floats, origin: Floats, scale: float, singles: Singles, norms: Singles, total: Floats) -> float:
    """Also adds up the rows, into `total`, and their squares, both as seen from the origin."""
    squares = 0.0
    for i in range(len(rows)):
        norm = 0.0
        for j in range(rows.shape[1]):
            value = rows[i, j] - origin[j]
            singles[i, j] = value * scale
            total[j] += value
            norm += value * value
        norms[i] = norm * (scale * scale)
        squares += norm
    return squares


@kernel(f"void({TABLE}, f8[::1], f8, f8, f4[:, :, ::1], f4[::1])", _nrt=False)
def _pack(centroids: Floats, origin: Floats, scale: float, part: float, panels: Singles, norms: Singles) -> None:
    """A centroid's score is `part` of its norm, less twice its product with the row."""
    k, width = centroids.shape
    for c in range(k, len(panels) * LANES):
        panels[c // LANES, width, c % LANES] = np.inf
    for c in range(k):
        panel, lane, norm = panels[c // LANES], c % LANES, 0.0
        for j in range(width):
            value = (centroids[c, j] - origin[j]) * scale
            panel[j, lane] = -2 * value
            norm += value * value
        if norm > _LARGEST_NORM:  # too far out for float32: it wins every screening, and leaves the winner in doubt
            for j in range(width):
                panel[j, lane] = 0
            panel[width, lane], norms[c] = -_LARGEST_NORM, np.inf
        else:
            panel[width, lane], norms[c] = part * norm, norm


@kernel(
    f"void({TABLE}, {TABLE}, b1, f4[:, ::1], f4[::1], f4, i8[::1], f4[:, :, ::1], f4[::1], f4[:, ::1],"
    "u4[::1], f4[::1], f4[::1])",
    _nrt=False,
)
def _search(
    rows: Floats,
    centroids: Floats,
    by_dot: bool,
    singles: Singles,
    row_norms: Singles,
    error: np.float32,
    which: Places,
    panels: Singles,
    norms: Singles,
    scores: Singles,
    labels: Labels,
    floors: Singles,
    leads: Singles,
) -> None:
    zero = np.float32(0)
    for start in range(0, len(which), TILE_ROWS):
        score_tile(singles, which, start, panels, scores)
        for r in range(min(TILE_ROWS, len(which) - start)):
            place = np.uint64(start + r)
            i = np.uint64(which[place])
            label, best, second = two_least(scores[r])
            # Scores were packed low by their error, so with `base` added each is below its true squared distance.
            base = row_norms[i] - error * row_norms[i] - _UNDERFLOW
            ceiling = best + (error + error) * (row_norms[i] + norms[label]) + (_UNDERFLOW + _UNDERFLOW)
            floors[place] = base + best
            if second > ceiling:
                leads[place] = math.sqrt(max(base + second, zero)) - math.sqrt(max(base + ceiling, zero))
            else:
                leads[place], least = 0, np.inf
                for c in range(len(centroids)):
                    exact = cost(rows, i, centroids, c, by_dot) if scores[r, c] <= ceiling else np.inf
                    if exact < least:
                        label, least = np.uint32(c), exact
            labels[place] = label
