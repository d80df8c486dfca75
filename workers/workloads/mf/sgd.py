"""Stochastic gradient descent on the rows of users and items.

A user's row is `bias, 1, factors...` and an item's `1, bias, factors...`, padded with zeros to whole vectors, so that
their dot product is the whole prediction.
"""

import functools
from typing import Any

import numba
import numpy as np

from workers.workloads.compiled import helper, kernel
from workers.workloads.instructions import LANES, aligned_zeros
from workers.workloads.mf.lanes import load, prefetch, spread, store, times, times_plus, total

Rows = np.ndarray[Any, np.dtype[np.float32]]
Ratings = np.ndarray[Any, np.dtype[np.void]]

RATING = np.dtype([("user", np.int32), ("item", np.int32), ("value", np.float32)])
RATINGS_TYPE, _ROWS_TYPE = numba.from_dtype(RATING)[::1], numba.float32[:, ::1]
USER_BIAS, ITEM_BIAS, FIRST_FACTOR = 0, 1, 2
START_NORM = 0.15  # of a new row's factors, whatever their number
BIAS_PACE = 0.3  # of the factors' rate: they must grow from almost nothing, while a bias that fast is only noisier
LARGEST_ERROR = np.float32(4)  # that an update acts on, or one wild rating would throw its rows off for good
_AHEAD = 8  # ratings; their rows are fetched while the present one is trained


def width(factors: int) -> int:
    return -(-(FIRST_FACTOR + factors) // LANES) * LANES


def first_rows(count: int, factors: int, bias: int, random: np.random.Generator) -> Rows:
    """One row more than `count`. It stays blank, and stands for whoever only the test ratings know."""
    rows = aligned_zeros((count + 1, width(factors)), np.float32)
    random.random(dtype=np.float32, out=rows)
    rows -= 0.5
    rows *= START_NORM * (12 / max(1, factors)) ** 0.5
    rows[:, FIRST_FACTOR + factors :] = rows[-1] = rows[:, bias] = 0
    rows[:, 1 - bias] = 1
    return rows


@functools.lru_cache(2)
def _rates(rate: float, regularization: float) -> Rows:
    """By lane, what an update keeps of a row and how far it moves it.

    These are for a user's first vector, an item's first vector, and all others: the 1 in a row must stay as it is.
    """
    moves = np.full((3, LANES), rate)
    moves[0, USER_BIAS] = moves[1, ITEM_BIAS] = BIAS_PACE * rate
    moves[0, ITEM_BIAS] = moves[1, USER_BIAS] = 0
    return np.stack([1 - moves * regularization, moves], axis=1).astype(np.float32)


@helper(forceinline=True)
def _error(ratings: Ratings, at: int, users: Rows, items: Rows, width: int) -> Any:
    rating, coming = ratings[np.uint64(at)], ratings[np.uint64(min(at + _AHEAD, len(ratings) - 1))]
    sums = spread(np.float32(0))
    for lane in range(0, width, LANES):
        sums = times_plus(load(users, rating["user"] * width + lane), load(items, rating["item"] * width + lane), sums)
        prefetch(users, coming["user"] * width + lane)
        prefetch(items, coming["item"] * width + lane)
    return rating["value"] - total(sums)


@helper(forceinline=True)
def _go_through(ratings: Ratings, users: Rows, items: Rows, rates: Rows, learn: bool, width: int) -> float:
    user_keeps, user_moves = load(rates, 0), load(rates, LANES)
    item_keeps, item_moves = load(rates, 2 * LANES), load(rates, 3 * LANES)
    keeps, moves = load(rates, 4 * LANES), load(rates, 5 * LANES)
    squares = 0.0
    for at in range(len(ratings)):
        user, item = ratings[at]["user"] * width, ratings[at]["item"] * width
        error = _error(ratings, at, users, items, width)
        squares += error * error
        if not learn:
            continue
        errors = spread(min(max(error, -LARGEST_ERROR), LARGEST_ERROR))
        p, q = load(users, user), load(items, item)
        store(users, user, times_plus(times(errors, user_moves), q, times(user_keeps, p)))
        store(items, item, times_plus(times(errors, item_moves), p, times(item_keeps, q)))
        steps = times(errors, moves)
        for lane in range(LANES, width, LANES):
            p, q = load(users, user + lane), load(items, item + lane)
            store(users, user + lane, times_plus(steps, q, times(keeps, p)))
            store(items, item + lane, times_plus(steps, p, times(keeps, q)))
    return squares


@kernel((RATINGS_TYPE, _ROWS_TYPE, _ROWS_TYPE, numba.float32[:, :, ::1], numba.boolean))
def _go_through_any(ratings: Ratings, users: Rows, items: Rows, rates: Rows, learn: bool) -> float:
    width = users.shape[1]
    # The widths of the usual numbers of factors, as constants, so that each gets a copy with its loops unrolled.
    if width == 32:
        return _go_through(ratings, users, items, rates, learn, 32)
    if width == 48:
        return _go_through(ratings, users, items, rates, learn, 48)
    if width == 64:
        return _go_through(ratings, users, items, rates, learn, 64)
    if width == 80:
        return _go_through(ratings, users, items, rates, learn, 80)
    if width == 112:
        return _go_through(ratings, users, items, rates, learn, 112)
    return _go_through(ratings, users, items, rates, learn, width)


def train(ratings: Ratings, users: Rows, items: Rows, rate: float, regularization: float) -> float:
    """One update for each rating, in order. Returns the sum of the squared errors, each from just before its update."""
    return _go_through_any(ratings, users, items, _rates(rate, regularization), True)


def score(ratings: Ratings, users: Rows, items: Rows) -> float:
    """The sum of the squared errors."""
    return _go_through_any(ratings, users, items, _rates(0, 0), False)
