"""From a few times k weighted candidates to k centroids: greedy k-means++, then a few steps of Lloyd's method."""

import numpy as np
from numpy.random import Generator

from workers.workloads.compiled import kernel
from workers.workloads.kmeans.lloyd import Metric, next_centroids
from workers.workloads.kmeans.search import TABLE, Labels, Places, Screen, Singles, cost, costs, workspace
from workers.workloads.kmeans.vectors import LANES, TILE_ROWS, score_tile
from workers.workloads.tables import Floats

_POLISH_ITERATIONS = 10


def condense(points: Screen, weights: Floats, k: int, generator: Generator) -> tuple[float, Floats]:
    """The weighted inertia that it reached, and the centroids."""
    chosen, width = np.empty(k, np.int64), points.rows.shape[1]
    chosen[0] = generator.choice(len(weights), p=weights / weights.sum())
    screen = points.singles, points.norms, points.scale**2, points.everything
    _choose_greedily(points.rows, weights, *screen, generator.random((k, LANES)), *workspace(LANES, width), chosen)
    centroids = points.rows[chosen]
    for _ in range(_POLISH_ITERATIONS):
        labels, tally = points.nearest(centroids, points.everything).labels, np.zeros((k, width + 1))
        _add_weighted(points.rows, weights, labels, tally)
        before, centroids = centroids, next_centroids(tally, centroids, Metric.EUCLIDEAN)
        if np.array_equal(before, centroids):
            break
    return float(weights @ costs(points.rows, centroids, labels)), centroids


@kernel(f"void({TABLE}, f8[::1], f4[:, ::1], f4[::1], f8, i8[::1], f8[:, ::1], f4[:, :, ::1], f4[:, ::1], i8[::1])")
def _choose_greedily(
    points: Floats,
    weights: Floats,
    singles: Singles,
    norms: Singles,
    unit: float,
    everything: Places,
    uniforms: Floats,
    panels: Singles,
    scores: Singles,
    chosen: Places,
) -> None:
    """Each next centroid is the best of a vector's worth of points, drawn in proportion to their cost."""
    count, width = points.shape
    distances, running = np.empty(count), np.empty(count)
    tried, left = np.empty(LANES, np.int64), np.empty(LANES)
    for step in range(1, len(chosen)):
        # Scores only rank the tries. What is kept must be exact, or a chosen point could be drawn again.
        total = 0.0
        for i in range(count):
            distance = cost(points, i, points, chosen[step - 1], False)
            distances[i] = distance if step == 1 else min(distance, distances[i])
            running[i] = total = total + weights[i] * distances[i]
        for lane in range(LANES):
            tried[lane] = point = np.searchsorted(running[:-1], uniforms[step, lane] * total, side="right")
            for j in range(width):
                panels[0, j, lane] = -2 * singles[point, j]
            panels[0, width, lane], left[lane] = norms[point], 0
        for start in range(0, count, TILE_ROWS):
            score_tile(singles, everything, start, panels, scores)
            for r in range(min(TILE_ROWS, count - start)):
                weight, norm, now = weights[start + r], norms[start + r], distances[start + r] * unit
                for lane in range(len(left)):
                    left[lane] += weight * min(now, max(norm + scores[r, lane], 0.0))
        chosen[step] = tried[left.argmin()]


@kernel(f"void({TABLE}, f8[::1], u4[::1], f8[:, ::1])", _nrt=False)
def _add_weighted(points: Floats, weights: Floats, labels: Labels, tally: Floats) -> None:
    for i in range(len(points)):
        label, weight = labels[i], weights[i]
        for j in range(points.shape[1]):
            tally[label, j] += weight * points[i, j]
        tally[label, -1] += weight
