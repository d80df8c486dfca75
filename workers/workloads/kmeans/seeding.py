"""Starting centroids for k-means, drawn from rows that are spread over the ranks.

Each row's random numbers depend on its place in the file, not on the rank that holds it, so a seed means the same at
every world size.
"""

import numpy as np
from numpy.random import PCG64, Generator

import closeranks as cr
from workers.workloads.compiled import kernel
from workers.workloads.kmeans.condensing import condense
from workers.workloads.kmeans.search import TABLE, Labels, Screen, Singles, cost
from workers.workloads.tables import Floats, Share

_ROUNDS = 4
_FEWEST_PER_ROUND = 64
# With more clusters than this, the luck of a run of greedy k-means++ evens out, so fewer runs are made.
_MANY_CLUSTERS = 128


def random_start(share: Share, k: int, seed: int) -> Floats:
    """k different rows of the table, all equally likely."""
    return _draw(share, np.ones(len(share.rows)), k, seed, round_number=0)


def plus_plus_start(share: Share, screen: Screen, k: int, seed: int) -> Floats:
    """k-means++ in its parallel form, k-means||: a few rounds draw many candidates, which are boiled down to k."""
    candidates, weights = _candidates(share, screen, k, seed)
    if len(candidates) <= k:
        return np.resize(candidates, (k, candidates.shape[1]))
    points = Screen(candidates, may_be_coarse=False)
    runs = {
        restart: condense(points, weights, k, Generator(PCG64(seed).jumped(1 + restart)))
        for restart in range(cr.rank(), 4 if k <= _MANY_CLUSTERS else 2, cr.world_size())
    }
    ranked = cr.allgather([(inertia, restart) for restart, (inertia, _) in runs.items()])
    _, best = min(run for of_rank in ranked for run in of_rank)
    start: Floats = cr.broadcast(runs[best][1] if best in runs else None, root=best % cr.world_size())
    return start


def _candidates(share: Share, screen: Screen, k: int, seed: int) -> tuple[Floats, Floats]:
    """Rows of the table, and the number of rows that each is the nearest to."""
    count, width = share.rows.shape
    per_round = max(k + k // 2, _FEWEST_PER_ROUND)
    candidates, nearest, distances = np.empty((0, width)), np.zeros(count, np.uint32), np.full(count, np.inf)
    round_number = 0
    # A round may draw copies of one row, so a table full of duplicates needs more rounds.
    while round_number < _ROUNDS or len(candidates) < k:
        drawn = _draw(share, distances if round_number else np.ones(count), per_round, seed, round_number)
        if not len(drawn):
            break
        drawn = np.array(list({row.tobytes(): row for row in drawn}.values()))
        labels, floors, _ = screen.nearest(drawn, screen.everything)
        _approach(share.rows, drawn, labels, floors, screen.scale**2, len(candidates), nearest, distances)
        candidates = np.concatenate([candidates, drawn])
        round_number += 1
    return candidates, cr.allreduce(np.bincount(nearest, minlength=len(candidates)).astype(np.float64))


def _draw(share: Share, weights: Floats, count: int, seed: int, round_number: int) -> Floats:
    """Up to `count` rows of the whole table, without replacement and about in proportion to their weights.

    A row's priority is its weight over a uniform number, and the highest win. Only the priorities go round at first,
    so that no rank receives more rows than were asked for.
    """
    priorities = Generator(PCG64([seed, round_number]).advance(share.first_row)).random(len(weights))
    np.divide(weights, np.subtract(1, priorities, out=priorities), out=priorities)
    best = np.partition(priorities, -count)[-count:] if len(priorities) > count else priorities
    winning = np.sort(np.concatenate(cr.allgather(best[best > 0])))[-count:]
    winners = np.flatnonzero(priorities >= winning.min(initial=np.inf))
    rows: Floats = np.concatenate(cr.allgather(share.rows[winners]))
    return rows[:count]


@kernel(f"void({TABLE}, {TABLE}, u4[::1], f4[::1], f8, i8, u4[::1], f8[::1])", _nrt=False)
def _approach(
    rows: Floats,
    drawn: Floats,
    labels: Labels,
    floors: Singles,
    unit: float,
    first: int,
    nearest: Labels,
    distances: Floats,
) -> None:
    """Give the new candidates, numbered from `first`, the rows that they are nearer to than any before them."""
    for i in range(len(rows)):
        distance = cost(rows, i, drawn, labels[i], False) if floors[i] < distances[i] * unit else np.inf
        if distance < distances[i]:
            nearest[i], distances[i] = first + labels[i], distance
