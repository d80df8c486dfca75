"""From a few times k weighted candidates to k centroids: greedy k-means++, then a few steps of Lloyd's method."""

import numpy as np
from numpy.random import Generator

from workers.workloads.compiled import kernel
from workers.workloads.instructions import LANES
from workers.workloads.kmeans.lloyd import Metric, next_centroids
from workers.workloads.kmeans.search import TABLE, Labels, Places, Screen, Singles, cost, costs, workspace
from workers.workloads.kmeans.vectors import MOST_TILE_ROWS, TILE_ROWS, add_capped, score_tile
from workers.workloads.tables import Floats

_POLISH_ITERATIONS = 10


def condense(points: Screen, weights: Floats, k: int, generator: Generator) -> tuple[float, Floats]:
    """The weighted inertia that it reached, and the centroids. The points' screen must not be coarse."""
    chosen, width = np.empty(k, np.int64), points.rows.shape[1]
    chosen[0] = generator.choice(len(weights), p=weights / weights.sum())
    screen = points.cells, points.norms, points.scale**2, float(points.error), points.everything
    _choose_greedily(points.rows, weights, *screen, generator.random((k, LANES)), workspace(LANES, width)[0], chosen)
    centroids = points.rows[chosen]
    for _ in range(_POLISH_ITERATIONS):
        labels, tally = points.nearest(centroids, points.everything).labels, np.zeros((k, width + 1))
        _add_weighted(points.rows, weights, labels, tally)
        before, centroids = centroids, next_centroids(tally, centroids, Metric.EUCLIDEAN)
        if np.array_equal(before, centroids):
            break
    return float(weights @ costs(points.rows, centroids, labels)), centroids


@kernel(f"void({TABLE}, f8[::1], f4[:, ::1], f4[::1], f8, f8, i8[::1], f8[:, ::1], f4[:, :, ::1], i8[::1])")
def _choose_greedily(
    points: Floats,
    weights: Floats,
    cells: Singles,
    norms: Singles,
    unit: float,
    error: float,
    everything: Places,
    uniforms: Floats,
    panels: Singles,
    chosen: Places,
) -> None:
    """Each next centroid is the best of a vector's worth of points, drawn in proportion to their cost."""
    count, width = points.shape
    distances, running, rough = np.empty(count), np.empty(count), np.empty((count + MOST_TILE_ROWS, LANES), np.float32)
    tried, left, winner = np.empty(LANES, np.int64), np.empty(LANES, np.float32), 0
    for step in range(1, len(chosen)):
        # Scores only rank the tries. What is kept must be exact, or a chosen point could be drawn again.
        total, last = 0.0, chosen[step - 1]
        for i in range(count):
            if step == 1:
                distances[i] = cost(points, i, points, last, False)
            elif norms[i] + rough[i, winner] - error * (norms[i] + norms[last]) < distances[i] * unit:
                distances[i] = min(cost(points, i, points, last, False), distances[i])
            running[i] = total = total + weights[i] * distances[i]
        for lane in range(LANES):
            tried[lane] = point = np.searchsorted(running[:-1], uniforms[step, lane] * total, side="right")
            for j in range(width):
                panels[0, j, lane] = -2 * cells[point, j]
            panels[0, width, lane] = norms[point]
        for start in range(0, count, TILE_ROWS):
            score_tile(cells, everything, start, panels, rough[start:])
        left[:] = 0
        for i in range(count):
            add_capped(rough[i], norms[i], distances[i] * unit, weights[i], left)
        winner = int(left.argmin())
        chosen[step] = tried[winner]


@kernel(f"void({TABLE}, f8[::1], u4[::1], f8[:, ::1])", _nrt=False)
def _add_weighted(points: Floats, weights: Floats, labels: Labels, tally: Floats) -> None:
    for i in range(len(points)):
        label, weight = labels[i], weights[i]
        for j in range(points.shape[1]):
            tally[label, j] += weight * points[i, j]
        tally[label, -1] += weight
