"""Lloyd's method as pure functions: each rank tallies its rows, and the sum of the tallies gives the next centroids."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from workers.workloads.tables import Floats

Labels = NDArray[np.intp]

_BLOCK_VALUES = 1 << 16
_EPSILON = float(np.finfo(np.float64).eps)
# A row is measured again directly when rounding could be more than this part of its distance.
_TRUSTED_ERROR = 1e-8


def blocks(rows: int, values_per_row: int) -> Iterator[slice]:
    """Slices of rows whose temporary arrays stay in the processor's cache."""
    step = max(_BLOCK_VALUES // values_per_row, 16)
    return (slice(start, start + step) for start in range(0, rows, step))


def squared_norms(vectors: Floats) -> Floats:
    norms: Floats = np.einsum("...i,...i->...", vectors, vectors)
    return norms


def assign(rows: Floats, centroids: Floats) -> tuple[Labels, Floats]:
    """Each row's nearest centroid, and its squared distance from it."""
    labels = np.empty(len(rows), dtype=np.intp)
    distances = np.empty(len(rows))
    # A matrix product is fast, but |x|² - 2x·c + |c|² cancels far from the origin, so the origin moves to the data.
    origin = np.median(centroids, axis=0)
    centred = centroids - origin
    directions, norms = np.ascontiguousarray(-2 * centred.T), squared_norms(centred)
    for block in blocks(len(rows), max(centroids.shape)):
        scores = (rows[block] - origin) @ directions
        scores += norms
        labels[block] = scores.argmin(axis=1)
        distances[block] = squared_norms(rows[block] - centroids.take(labels[block], axis=0))
    # No one origin suits tight groups that lie far apart.
    doubtful = np.flatnonzero(_EPSILON * norms[labels] > _TRUSTED_ERROR * distances)
    doubtful = doubtful[distances[doubtful] > 0]
    for block in blocks(len(doubtful), centroids.size):
        which = doubtful[block]
        exact = squared_norms(rows[which, None, :] - centroids)
        labels[which], distances[which] = exact.argmin(axis=1), exact.min(axis=1)
    return labels, distances


def cluster_sums(rows: Floats, labels: Labels, k: int) -> Floats:
    width = rows.shape[1]
    cells = labels[:, None] * width + np.arange(width)
    return np.asarray(np.bincount(cells.ravel(), rows.ravel(), k * width), dtype=np.float64).reshape(k, width)


@dataclass(frozen=True)
class Tally:
    """What one iteration needs from the rows, as views of one flat array, so that one allreduce adds it all up."""

    packed: Floats
    k: int
    width: int

    @classmethod
    def zeros(cls, k: int, width: int, world_size: int) -> "Tally":
        return cls(np.zeros(1 + k + k * width + world_size * (2 + width)), k, width)

    @property
    def inertia(self) -> float:
        return float(self.packed[0])

    @property
    def counts(self) -> Floats:
        return self.packed[1 : 1 + self.k]

    @property
    def sums(self) -> Floats:
        """Of each cluster's rows, measured from the origin that `tally` was given."""
        return self.packed[1 + self.k :][: self.k * self.width].reshape(self.k, self.width)

    @property
    def farthest(self) -> Floats:
        """Distance, label and values of each rank's worst-served row. The other ranks add zeros to it."""
        return self.packed[1 + self.k + self.k * self.width :].reshape(-1, 2 + self.width)


def tally(rows: Floats, centroids: Floats, origin: Floats, rank: int = 0, world_size: int = 1) -> Tally:
    """One rank's part. With a fixed origin the same labels give the same bits, so convergence is exact."""
    k, width = centroids.shape
    labels, distances = assign(rows, centroids)
    result = Tally.zeros(k, width, world_size)
    result.packed[0] = distances.sum()
    result.counts[:] = np.bincount(labels, minlength=k)
    for block in blocks(len(rows), min(width, _BLOCK_VALUES // k + 1)):
        result.sums[:] += cluster_sums(rows[block] - origin, labels[block], k)
    if len(rows):
        worst = distances.argmax()
        result.farthest[rank] = np.r_[distances[worst], labels[worst], rows[worst]]
    return result


def next_centroids(total: Tally, centroids: Floats, origin: Floats) -> Floats:
    """The clusters' means. One empty cluster takes over the worst-served row; any others wait for their turn."""
    counts, sums = total.counts.copy(), total.sums.copy()
    worst = total.farthest[total.farthest[:, 0].argmax()]
    distance, donor, row = worst[0], int(worst[1]), worst[2:]
    # Copies of one row miss their own mean by rounding alone, and splitting them would never end.
    rounding = squared_norms(1e-11 * np.abs(row - origin) + 4 * _EPSILON * np.abs(row))
    if not counts.all() and counts[donor] > 1 and distance > rounding:
        empty = counts.argmin()
        counts[empty], sums[empty] = 1, row - origin
        counts[donor] -= 1
        sums[donor] -= row - origin
    moved = centroids.copy()
    held = counts > 0
    moved[held] = origin + sums[held] / counts[held, None]
    return moved
