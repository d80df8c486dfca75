"""Stochastic gradient descent on the rows of users and items.

A user's row is `bias, 1, factors...` and an item's `1, bias, factors...`, padded with zeros to whole vectors, so that
their dot product is the whole prediction.
"""

from typing import Any

import numba
import numpy as np

from workers.workloads.compiled import helper, kernel
from workers.workloads.mf.lanes import LANES, load, prefetch, spread, store, times, times_plus, total

Rows = np.ndarray[Any, np.dtype[np.float32]]
Ratings = np.ndarray[Any, np.dtype[np.void]]

RATING = np.dtype([("user", np.int32), ("item", np.int32), ("value", np.float32)])
RATINGS_TYPE, _ROWS_TYPE = numba.from_dtype(RATING)[::1], numba.float32[:, ::1]
USER_BIAS, ITEM_BIAS, FIRST_FACTOR = 0, 1, 2
START_NORM = 0.15  # of a new row's factors, whatever their number
BIAS_PACE = 0.3  # of the factors' rate: they must grow from almost nothing, while a bias that fast is only noisier
_AHEAD = 8  # ratings; their rows are fetched while the present one is trained
_LINE_SIZE = 4 * LANES


def width(factors: int) -> int:
    return -(-(FIRST_FACTOR + factors) // LANES) * LANES


def first_rows(count: int, factors: int, bias: int, random: np.random.Generator) -> Rows:
    """One row more than `count`. It stays blank, and stands for whoever only the test ratings know."""
    rows = aligned(count + 1, width(factors))
    random.random(dtype=np.float32, out=rows)
    rows -= 0.5
    rows *= START_NORM * (12 / max(1, factors)) ** 0.5
    rows[:, FIRST_FACTOR + factors :] = rows[-1] = rows[:, bias] = 0
    rows[:, 1 - bias] = 1
    return rows


def aligned(count: int, width: int) -> Rows:
    memory = np.empty(4 * count * width + _LINE_SIZE, np.uint8)
    return np.ndarray((count, width), np.float32, memory, -memory.ctypes.data % _LINE_SIZE)


def rates(rate: float, regularization: float) -> Rows:
    """By lane, what an update keeps of a row and how far it moves it.

    These are for a user's first vector, an item's first vector, and all others: the 1 in a row must stay as it is.
    """
    moves = np.full((3, LANES), rate)
    moves[0, USER_BIAS] = moves[1, ITEM_BIAS] = BIAS_PACE * rate
    moves[0, ITEM_BIAS] = moves[1, USER_BIAS] = 0
    return np.stack([1 - moves * regularization, moves], axis=1).astype(np.float32)


@helper(inline="always")
def _predict(users: Rows, user: int, items: Rows, item: int) -> Any:
    sums = times(load(users, user), load(items, item))
    for lane in range(LANES, users.shape[1], LANES):
        sums = times_plus(load(users, user + lane), load(items, item + lane), sums)
    return total(sums)


@kernel((RATINGS_TYPE, _ROWS_TYPE, _ROWS_TYPE, numba.float32[:, :, ::1]))
def train(ratings: Ratings, users: Rows, items: Rows, rates: Rows) -> float:
    """One update for each rating, in order. Returns the sum of the squared errors, each from just before its update."""
    width, squares = users.shape[1], 0.0
    user_keeps, user_moves = load(rates, 0), load(rates, LANES)
    item_keeps, item_moves = load(rates, 2 * LANES), load(rates, 3 * LANES)
    keeps, moves = load(rates, 4 * LANES), load(rates, 5 * LANES)
    for at in range(len(ratings)):
        rating, coming = ratings[at], ratings[min(at + _AHEAD, len(ratings) - 1)]
        user, item = rating["user"] * width, rating["item"] * width
        next_user, next_item = coming["user"] * width, coming["item"] * width
        error = rating["value"] - _predict(users, user, items, item)
        squares += error * error
        errors = spread(error)
        p, q = load(users, user), load(items, item)
        store(users, user, times_plus(times(errors, user_moves), q, times(user_keeps, p)))
        store(items, item, times_plus(times(errors, item_moves), p, times(item_keeps, q)))
        prefetch(users, next_user)
        prefetch(items, next_item)
        steps = times(errors, moves)
        for lane in range(LANES, width, LANES):
            p, q = load(users, user + lane), load(items, item + lane)
            store(users, user + lane, times_plus(steps, q, times(keeps, p)))
            store(items, item + lane, times_plus(steps, p, times(keeps, q)))
            prefetch(users, next_user + lane)
            prefetch(items, next_item + lane)
    return squares


@kernel((RATINGS_TYPE, _ROWS_TYPE, _ROWS_TYPE))
def score(ratings: Ratings, users: Rows, items: Rows) -> float:
    """The sum of the squared errors."""
    width, squares = users.shape[1], 0.0
    for rating in ratings:
        squares += (
            np.float64(rating["value"] - _predict(users, rating["user"] * width, items, rating["item"] * width)) ** 2
        )
    return squares
