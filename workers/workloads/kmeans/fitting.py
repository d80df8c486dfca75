"""Lloyd's method over the ranks' shares of a table, one allreduce to an iteration."""

from typing import NamedTuple

import numpy as np

import closeranks as cr
from workers.workloads.kmeans.lloyd import (
    Metric,
    Stray,
    fill_empty,
    next_centroids,
    squared_norms,
    strays,
    tallied_inertia,
)
from workers.workloads.kmeans.membership import Membership
from workers.workloads.kmeans.search import Labels, Screen, costs
from workers.workloads.tables import Floats


class State(NamedTuple):
    """All that a replacement needs besides its rows."""

    centroids: Floats
    mean: Floats
    spread: float  # the sum of the rows' squared distances from the mean
    iterations: int = 0
    converged: bool = False


class Fit(NamedTuple):
    state: State
    labels: Labels  # of this rank's rows
    inertia: float


def first_state(screen: Screen, total_rows: int, centroids: Floats) -> State:
    count = len(screen.rows)
    mean = cr.allreduce(screen.mean * (count / total_rows))
    return State(centroids, mean, cr.allreduce(screen.spread + count * float(squared_norms(screen.mean - mean))))


def fit(screen: Screen, state: State, metric: Metric, iterations: int, tolerance: float) -> Fit:
    members = Membership(screen, len(state.centroids), by_dot=metric is Metric.DOT)
    while not state.converged and state.iterations < iterations:
        state = _iterate(screen.rows, members, state, metric, tolerance)
        cr.checkpoint(state._asdict())
    members.follow(state.centroids)
    total = cr.allreduce(float(costs(screen.rows, state.centroids, members.labels, metric is Metric.DOT).sum()))
    # Between unit vectors, half the squared distance is one minus the cosine.
    return Fit(state, members.labels, total / 2 if metric is Metric.COSINE else total)


def _iterate(rows: Floats, members: Membership, state: State, metric: Metric, tolerance: float) -> State:
    members.follow(state.centroids)
    tally = cr.allreduce(members.tally())
    empty = len(tally) - int(np.count_nonzero(tally[:, -1]))
    # By dot products, a centroid need not win even the row that it stands on, so moving it there might never end.
    if empty and metric is not Metric.DOT:
        own = strays(rows, members.labels, costs(rows, state.centroids, members.labels), empty)
        fill_empty(tally, [Stray._make(stray) for part in cr.allgather(list(map(tuple, own))) for stray in part])
    centroids = next_centroids(tally, state.centroids, metric)
    cr.log(inertia=tallied_inertia(tally, centroids, metric, state.mean, state.spread))
    shift = float(squared_norms(centroids - state.centroids).sum())
    variance = state.spread / float(tally[:, -1].sum() * rows.shape[1])
    return state._replace(centroids=centroids, iterations=state.iterations + 1, converged=shift <= tolerance * variance)
