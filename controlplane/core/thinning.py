"""Which points of a curve to draw."""

import math

import numpy as np
from numpy.typing import NDArray


def keep(times: NDArray[np.float64], values: NDArray[np.float64], windows: int) -> NDArray[np.intp]:
    """Positions in `times`, which rise: the ends and, of each window, the lowest value, the highest and one not finite.

    The windows are powers of two long, so the old part of a growing curve does not jitter. There are up to `windows`
    of them, and at least half as many.
    """
    if len(times) <= 2 * windows:
        return np.arange(len(times))
    width = 2.0 ** math.ceil(math.log2(max(times[-1] - times[0], 0.001) / windows))
    edges = np.arange(times[0] // width + 1, times[-1] // width + 1) * width
    starts = np.unique(np.append(np.searchsorted(times, edges), 0))
    finite = np.isfinite(values)
    kept = [np.array([0, len(times) - 1])]
    if not finite.all():
        kept.append(_firsts(~finite, starts))
        values = np.where(finite, values, np.nan)
    lengths = np.diff(starts, append=len(times))
    for extreme in (np.fmin, np.fmax):
        kept.append(_firsts(values == np.repeat(extreme.reduceat(values, starts), lengths), starts))
    return np.unique(np.concatenate(kept))


def _firsts(marked: NDArray[np.bool_], starts: NDArray[np.intp]) -> NDArray[np.intp]:
    """The first marked position from each start on."""
    positions = np.flatnonzero(marked)
    following = np.searchsorted(positions, starts)
    return positions[following[following < len(positions)]]
