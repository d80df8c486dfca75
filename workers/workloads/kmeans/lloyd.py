"""Lloyd's method as pure functions: from the sum of the ranks' tallies to the next centroids."""

from enum import Enum
from typing import NamedTuple

import numpy as np

from workers.workloads.kmeans.search import Labels, Places
from workers.workloads.tables import Floats

_EPSILON = float(np.finfo(np.float64).eps)


class Metric(Enum):
    EUCLIDEAN = "euclidean"
    COSINE = "cosine"
    DOT = "dot"


class Stray(NamedTuple):
    """A row that lies far from its centroid."""

    distance: float
    label: int
    row: Floats


def squared_norms(vectors: Floats) -> Floats:
    norms: Floats = np.einsum("...i,...i->...", vectors, vectors)
    return norms


def to_unit_length(vectors: Floats) -> Places:
    """In place. Returns which of them are all zeros, and stay so."""
    norms = squared_norms(vectors)
    extreme = np.flatnonzero((norms < 1e-280) | (norms > 1e280))  # their squares have vanished or overflowed
    vectors[extreme] *= np.where(norms[extreme] < 1, 1e200, 1e-200)[:, None]
    norms[extreme] = squared_norms(vectors[extreme])
    zeros = np.flatnonzero(norms == 0)
    norms[zeros] = 1
    vectors *= (1 / np.sqrt(norms))[:, None]
    return zeros


def strays(rows: Floats, labels: Labels, distances: Floats, count: int) -> list[Stray]:
    farthest = np.sort(np.argpartition(-distances, count)[:count]) if len(rows) > count else range(len(rows))
    return [Stray(float(distances[i]), int(labels[i]), rows[i]) for i in farthest]


def fill_empty(tally: Floats, offered: list[Stray]) -> None:
    """The empty clusters take over the worst-served rows, as long as that leaves no other cluster empty."""
    empty = np.flatnonzero(tally[:, -1] == 0).tolist()[::-1]
    for distance, donor, row in sorted(offered, key=lambda stray: -stray.distance):
        # Copies of one row miss their own mean by rounding alone, and splitting them would never end.
        if empty and tally[donor, -1] > 1 and distance > squared_norms(8 * _EPSILON * row):
            tally[empty.pop()] = line = np.append(row, 1)
            tally[donor] -= line


def next_centroids(tally: Floats, centroids: Floats, metric: Metric) -> Floats:
    """The clusters' means, or for cosines their directions. A cluster that has none keeps its centroid."""
    sums, counts = tally[:, :-1], tally[:, -1:]
    means = sums / np.maximum(counts, 1)
    lacking = counts[:, 0] == 0
    if metric is Metric.COSINE:
        lacking[to_unit_length(means)] = True
    means[lacking] = centroids[lacking]
    return means


def tallied_inertia(tally: Floats, centroids: Floats, metric: Metric, mean: Floats, spread: float) -> float:
    """Of clusters about the `centroids` that their tally gave, with no pass over the rows. Good enough for a chart."""
    sums, counts = tally[:, :-1], tally[:, -1]
    if metric is Metric.EUCLIDEAN:
        return max(spread - float(counts @ squared_norms(centroids - mean)), 0.0)
    return float((counts.sum() if metric is Metric.COSINE else 0) - np.einsum("ij,ij->", sums, centroids))
