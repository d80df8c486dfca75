"""Which rank trains each rating, at which slice's visit, and in what order."""

import heapq
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np

from workers.workloads.compiled import helper, kernel
from workers.workloads.mf.sgd import RATING, RATINGS_TYPE, Ratings

Integers = np.ndarray[Any, np.dtype[Any]]
Values = np.ndarray[Any, np.dtype[np.float64]]

TILE_SIZE = 256 << 10  # of users' rows, and again of items': together they stay in a core's own cache
_RATINGS_PER_TILE = 16  # at least, on average, so that counting tiles never outweighs the ratings
_SEATS, _COUNTS = numba.int32[:, ::1], numba.int64[::1]


@dataclass(frozen=True)
class Deal:
    """Ids dealt into hands: users to ranks, or items to slices."""

    seats: Integers  # for each id, its hand and its row there
    sizes: Integers  # of each hand; the row after its last is for the ids that have no ratings


@kernel((numba.int32[::1], numba.int64))
def tally(codes: Integers, size: int) -> Integers:
    """As `numpy.bincount`, which would first copy the codes to a wider type."""
    counts = np.zeros(size, np.int64)
    for code in codes:
        counts[np.uint32(code)] += 1
    return counts


def deal(counts: Integers, hands: int) -> Deal:
    """From the most rated id down, each goes to the hand that has the fewest ratings so far."""
    seats, sizes = np.empty((len(counts), 2), np.int32), np.zeros(hands, np.int64)
    _deal(counts, np.argsort(-counts, kind="stable"), seats, sizes)
    return Deal(seats, sizes)


@kernel((_COUNTS, _COUNTS, _SEATS, _COUNTS))
def _deal(counts: Integers, order: Integers, seats: Integers, sizes: Integers) -> None:
    hands = len(sizes)
    heap = list(range(hands))  # of ratings * hands + hand
    for id in order:
        hand = heap[0] % hands if counts[id] else id % hands
        seats[id, 0], seats[id, 1] = hand, sizes[hand]
        if counts[id]:
            sizes[hand] += 1
            heapq.heapreplace(heap, heap[0] + counts[id] * hands)


@helper()
def _add_up(counts: Integers) -> None:
    for at in range(1, len(counts)):
        counts[at] += counts[at - 1]


@kernel((numba.int32[::1], numba.int32[::1], numba.float64[::1], _SEATS, _SEATS, numba.int64, numba.int64))
def sort_by_destination(
    users: Integers,
    items: Integers,
    values: Values,
    user_seats: Integers,
    item_seats: Integers,
    ranks: int,
    slices: int,
) -> tuple[Ratings, Integers]:
    """The ratings, by rank and then by slice, and where each such run begins and ends. `users` index `user_seats`."""
    bounds = np.zeros(ranks * slices + 1, np.int64)
    for at in range(len(values)):
        bounds[user_seats[users[at], 0] * slices + item_seats[items[at], 0] + 1] += 1
    _add_up(bounds)
    ratings, free = np.empty(len(values), RATING), bounds.copy()
    for at in range(len(values)):
        run = user_seats[users[at], 0] * slices + item_seats[items[at], 0]
        rating = ratings[free[run]]
        rating["user"], rating["item"], rating["value"] = user_seats[users[at], 1], item_seats[items[at], 1], values[at]
        free[run] += 1
    return ratings, bounds


def in_training_order(ratings: Ratings, users: int, items: int, row_size: int, seed: int) -> Ratings:
    """Tile by tile of the matrix, for the cache, and at random within a tile, whatever the file was sorted by."""
    shift = max(1, TILE_SIZE // row_size).bit_length() - 1
    while ((users >> shift) + 1) * ((items >> shift) + 1) > 1 + len(ratings) // _RATINGS_PER_TILE:
        shift += 1
    ordered = np.empty_like(ratings)
    _shuffle_into_tiles(ratings, ordered, shift, (users >> shift) + 1, (items >> shift) + 1, seed)
    return ordered


@kernel((RATINGS_TYPE, RATINGS_TYPE, numba.int64, numba.int64, numba.int64, numba.uint64))
def _shuffle_into_tiles(ratings: Ratings, ordered: Ratings, shift: int, down: int, across: int, state: Any) -> None:
    ends = np.zeros(down * across + 1, np.int64)
    for rating in ratings:
        ends[(rating["user"] >> shift) * across + (rating["item"] >> shift) + 1] += 1
    _add_up(ends)
    for rating in ratings:
        tile = (rating["user"] >> shift) * across + (rating["item"] >> shift)
        ordered[ends[tile]] = rating
        ends[tile] += 1
    spare, start = np.empty(1, RATING), 0
    for end in ends[:-1]:
        for at in range(start + 1, end):
            state = state * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)  # Knuth's MMIX generator
            other = start + np.int64((state >> np.uint64(32)) * np.uint64(at - start + 1) >> np.uint64(32))
            spare[0] = ordered[at]
            ordered[at] = ordered[other]
            ordered[other] = spare[0]
        start = end
