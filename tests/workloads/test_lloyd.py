import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from workers.workloads.kmeans.condensing import condense
from workers.workloads.kmeans.lloyd import Metric, Stray, fill_empty, next_centroids
from workers.workloads.kmeans.membership import Membership
from workers.workloads.kmeans.search import Screen, costs

TABLES = {
    "noise": lambda rows, _: rows,
    "far from the origin": lambda rows, _: rows + 1e9,
    "ties": lambda rows, _: np.round(rows),
    "near ties": lambda rows, _: np.round(rows) + rows * 1e-9,
    "tight groups far apart": lambda rows, draw: rows * 1e-3 + draw.integers(-1, 2, (len(rows), 1)) * 1e9,
    "fill values": lambda rows, draw: np.where(draw.random(rows.shape) < 0.01, 9.97e36, rows),
    "unlike columns": lambda rows, draw: rows * 10.0 ** draw.integers(-9, 9, rows.shape[1]),
    "tiny": lambda rows, _: rows * 1e-135,
    "huge": lambda rows, _: rows * 1e135,
}


@st.composite
def problems(draw):
    generator = np.random.default_rng(draw(st.integers(0, 1000)))
    count, width = draw(st.sampled_from([1, 7, 50, 1500])), draw(st.sampled_from([1, 2, 3, 9, 16, 37, 200]))
    rows = TABLES[draw(st.sampled_from(list(TABLES)))](generator.normal(size=(count, width)), generator)
    return rows, rows[generator.integers(count, size=draw(st.sampled_from([1, 2, 5, 16, 17, 33, 70])))]


@settings(max_examples=300)
@given(problems(), st.booleans())
def test_a_label_is_the_first_of_the_least_float64_costs_at_every_step(problem, by_dot):
    rows, centroids = problem
    members = Membership(Screen(rows, centred=not by_dot), len(centroids), by_dot)
    for _ in range(6):
        members.follow(centroids)
        every = [costs(rows, centroids, np.full(len(rows), c, np.uint32), by_dot) for c in range(len(centroids))]
        assert np.array_equal(members.labels, np.argmin(every, axis=0))
        centroids = next_centroids(members.tally(), centroids, Metric.EUCLIDEAN)


@settings(max_examples=100)
@given(problems())
def test_a_newcomer_gets_the_tally_of_one_who_saw_every_step(problem):
    rows, centroids = problem
    veteran, newcomer = (Membership(Screen(rows), len(centroids)) for _ in range(2))
    for _ in range(8):
        veteran.follow(centroids)
        centroids = next_centroids(veteran.tally(), centroids, Metric.EUCLIDEAN)
    veteran.follow(centroids)
    newcomer.follow(centroids)
    assert veteran.tally().tobytes() == newcomer.tally().tobytes()
    sums = [math.fsum(rows[veteran.labels == c, 0]) for c in range(len(centroids))]
    np.testing.assert_allclose(veteran.tally()[:, 0], sums, rtol=1e-15)
    assert np.array_equal(veteran.tally()[:, -1], np.bincount(veteran.labels, minlength=len(centroids)))


def test_rows_deep_inside_their_clusters_are_not_looked_at_again(monkeypatch):
    rows = np.random.default_rng(0).normal(size=(1000, 2)) + np.tile([[0], [100]], (500, 1))
    screen, searched = Screen(rows), []
    search = screen.nearest
    monkeypatch.setattr(screen, "nearest", lambda *given: searched.append(len(given[1])) or search(*given))
    members = Membership(screen, 2)
    for shift in (0, 1, 101):
        members.follow(rows[:2] + shift)
    assert searched == [1000, 0, 1000]


def test_empty_clusters_take_the_worst_served_rows_but_leave_no_other_empty():
    tally = np.array([[12.0, 4], [0, 0], [70, 1], [0, 0], [0, 0]])
    fill_empty(tally, [Stray(1, 0, np.array([2.0])), Stray(99, 2, np.array([70.0])), Stray(64, 0, np.array([9.0]))])
    assert tally.tolist() == [[1, 2], [9, 1], [70, 1], [2, 1], [0, 0]]


def test_copies_of_one_row_are_not_split_over_a_rounding_error():
    tally = np.array([[0.7, 7], [0, 0]])
    fill_empty(tally, [Stray(np.spacing(0.1) ** 2, 0, np.array([0.1]))])
    assert tally[:, -1].tolist() == [7, 0]


def test_condensing_follows_the_weights_and_not_the_number_of_candidates():
    candidates = Screen(np.array([[0.0], [10.0], [20.0], [21.0], [22.0], [30.0]]), may_be_coarse=False)
    _, start = condense(candidates, np.array([1e6, 1e6, 1, 1, 1, 1]), 2, np.random.default_rng(0))
    assert np.sort(start.ravel()) == pytest.approx([0, 10], abs=1e-3)


@pytest.mark.parametrize(("apart", "stays_coarse"), [(0, True), (30, False)])
def test_wide_rows_are_screened_in_int16_unless_that_leaves_too_many_in_doubt(apart, stays_coarse):
    rows = np.random.default_rng(0).normal(size=(1000, 64)) + np.tile([[-apart], [apart]], (500, 1))
    screen = Screen(rows)
    screen.nearest(rows[:40], screen.everything)
    assert screen.coarse == stays_coarse


@pytest.mark.parametrize("width", [3, 24, 201])
def test_rows_a_hair_from_the_border_between_two_centroids_fall_on_their_own_side(width):
    generator = np.random.default_rng(0)
    centroids, rows = generator.normal(size=(2, width)), generator.normal(size=(4000, width))
    across = (centroids[1] - centroids[0]) / np.linalg.norm(centroids[1] - centroids[0])
    hairs = generator.choice([-1, 1], len(rows)) * 10 ** generator.uniform(-11, -3, len(rows))
    rows += np.outer(hairs - (rows - centroids.mean(axis=0)) @ across, across)
    screen = Screen(rows)
    assert np.array_equal(screen.nearest(centroids, screen.everything).labels, hairs > 0)
