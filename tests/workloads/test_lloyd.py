import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from workers.workloads.lloyd import Tally, assign, next_centroids, tally
from workers.workloads.seeding import condense


def plain_lloyd_step(rows, centroids):
    distances = ((rows[:, None, :] - centroids) ** 2).sum(axis=2)
    labels = distances.argmin(axis=1)
    return np.array([rows[labels == c].mean(axis=0) for c in range(len(centroids))]), distances.min(axis=1).sum()


def step(rows, centroids, world_size=1):
    origin = rows.mean(axis=0)
    parts = [
        tally(part, centroids, origin, rank, world_size) for rank, part in enumerate(np.array_split(rows, world_size))
    ]
    total = Tally(sum(part.packed for part in parts), *centroids.shape)
    return next_centroids(total, centroids, origin), total.inertia


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    seed=st.integers(0, 1000),
    count=st.sampled_from([6, 50, 20_000]),
    width=st.integers(1, 7),
    k=st.integers(1, 6),
    world_size=st.integers(1, 9),
    offset=st.sampled_from([0, 1e9]),
)
def test_a_step_over_any_number_of_ranks_is_a_plain_lloyd_step(seed, count, width, k, world_size, offset):
    rows = np.random.default_rng(seed).normal(size=(count, width)) + offset
    expected, inertia = plain_lloyd_step(rows - offset, rows[:k] - offset)
    moved, measured = step(rows, rows[:k], world_size)
    np.testing.assert_allclose(moved - offset, expected, rtol=0, atol=1e-12 + 2 * np.spacing(offset))
    assert measured == pytest.approx(inertia, rel=1e-12)


def test_tight_groups_that_lie_far_apart_are_assigned_exactly():
    rows = np.random.default_rng(0).normal(size=(900, 3)) * 1e-3 + np.tile([-1e9, 0, 1e9], 300)[:, None]
    exact = ((rows[:, None, :] - rows[:12]) ** 2).sum(axis=2)
    labels, distances = assign(rows, rows[:12])
    assert np.array_equal(labels, exact.argmin(axis=1))
    np.testing.assert_allclose(distances, exact.min(axis=1))


@pytest.mark.parametrize("world_size", [1, 2, 7])
def test_an_empty_cluster_takes_over_the_worst_served_row(world_size):
    rows = np.array([[0.0], [9.0], [1.0], [2.0]])
    moved, _ = step(rows, np.array([[1.0], [500.0], [600.0]]), world_size)
    assert moved.tolist() == [[1.0], [9.0], [600.0]]


def test_copies_of_one_row_are_not_split_over_a_rounding_error():
    rows = np.array([[0.1]] * 7 + [[0.7]] * 3)
    centroids = np.array([[np.nextafter(0.1, 1)], [0.7], [50.0]])
    assert step(rows, centroids)[0][2] == 50


def test_condensing_follows_the_weights_and_not_the_number_of_candidates():
    candidates = np.array([[0.0], [10.0], [20.0], [21.0], [22.0], [30.0]])
    start = condense(candidates, np.array([1e6, 1e6, 1, 1, 1, 1]), k=2, seed=0)
    np.testing.assert_allclose(np.sort(start.ravel()), [0, 10], atol=1e-3)
