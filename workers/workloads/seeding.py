"""Starting centroids for k-means, drawn from rows that are spread over the ranks.

Each row's random numbers depend on its place in the file, not on the rank that holds it, so a seed means the same at
every world size.
"""

import math

import numpy as np
from numpy.random import PCG64, Generator

import closeranks as cr
from workers.workloads.lloyd import assign, cluster_sums, squared_norms
from workers.workloads.tables import Floats, Share

_ROUNDS = 5
_FEWEST_PER_ROUND = 64
_RESTARTS = 5
_POLISH_ITERATIONS = 10


def random_start(share: Share, k: int, seed: int) -> Floats:
    """k different rows of the table, all equally likely."""
    return _draw(share, np.ones(len(share.rows)), k, seed, round_number=0)


def plus_plus_start(share: Share, k: int, seed: int) -> Floats:
    """k-means++ in its parallel form, k-means||: a few rounds draw many candidates, and rank 0 boils them down to k."""
    candidates = random_start(share, 1, seed)
    nearest, distances = assign(share.rows, candidates)
    round_number = 0
    # A round may draw copies of one row, so a table full of duplicates needs more rounds.
    while round_number < _ROUNDS or len(candidates) < k:
        round_number += 1
        drawn = np.unique(_draw(share, distances, max(2 * k, _FEWEST_PER_ROUND), seed, round_number), axis=0)
        if not len(drawn):
            break
        labels, to_drawn = assign(share.rows, drawn)
        closer = to_drawn < distances
        nearest[closer], distances[closer] = len(candidates) + labels[closer], to_drawn[closer]
        candidates = np.concatenate([candidates, drawn])
    weights = cr.allreduce(np.bincount(nearest, minlength=len(candidates)).astype(np.float64))
    start: Floats = cr.broadcast(condense(candidates, weights, k, seed) if cr.rank() == 0 else None)
    return start


def _draw(share: Share, weights: Floats, count: int, seed: int, round_number: int) -> Floats:
    """Up to `count` rows of the whole table, without replacement and in proportion to their weights.

    Each row runs a race for an exponential time over its weight, and the fastest win. Only the times go round at
    first, so that no rank receives more rows than were asked for.
    """
    uniform = Generator(PCG64([seed, round_number]).advance(share.first_row)).random(len(weights))
    runners = np.flatnonzero(weights > 0)
    with np.errstate(divide="ignore"):
        times = np.log(-np.log(uniform[runners])) - np.log(weights[runners])
    best = np.argpartition(times, count)[:count] if len(times) > count else np.arange(len(times))
    winning = np.sort(np.concatenate(cr.allgather(times[best])))[:count]
    winners = np.sort(runners[best[times[best] <= winning.max(initial=-np.inf)]])
    rows: Floats = np.concatenate(cr.allgather(share.rows[winners]))
    return rows[:count]


def condense(candidates: Floats, weights: Floats, k: int, seed: int) -> Floats:
    """k centroids for weighted candidates: the best of a few runs, which cost little beside a pass over the table."""
    if len(candidates) <= k:
        return np.resize(candidates, (k, candidates.shape[1]))
    generator = Generator(PCG64(seed).jumped())
    origin = np.median(candidates, axis=0)
    points = candidates - origin
    runs = [_polish(points, weights, _greedy_plus_plus(points, weights, k, generator)) for _ in range(_RESTARTS)]
    start: Floats = origin + min(runs, key=lambda run: float(weights @ assign(points, run)[1]))
    return start


def _greedy_plus_plus(points: Floats, weights: Floats, k: int, generator: Generator) -> Floats:
    """Each next centroid is the best of a few points drawn in proportion to their cost."""
    tries = 2 + 2 * int(math.log(k))
    norms = squared_norms(points)
    chosen = [int(generator.choice(len(points), p=weights / weights.sum()))]
    distances = squared_norms(points - points[chosen[0]])
    while len(chosen) < k:
        cost = np.cumsum(weights * distances)
        tried = np.searchsorted(cost[:-1], generator.random(tries) * cost[-1], side="right")
        to_tried = norms[tried, None] - 2 * points[tried] @ points.T + norms
        chosen.append(int(tried[(np.minimum(to_tried, distances) @ weights).argmin()]))
        # The product above only ranks the tries. What is kept must be exact, or a chosen point could be drawn again.
        distances = np.minimum(distances, squared_norms(points - points[chosen[-1]]))
    return points[chosen]


def _polish(points: Floats, weights: Floats, centroids: Floats) -> Floats:
    k = len(centroids)
    for _ in range(_POLISH_ITERATIONS):
        labels, _distances = assign(points, centroids)
        masses = np.bincount(labels, weights, k)[:, None]
        sums = cluster_sums(points * weights[:, None], labels, k)
        moved = np.divide(sums, masses, out=centroids.copy(), where=masses > 0)
        if np.array_equal(moved, centroids):
            break
        centroids = moved
    return centroids
