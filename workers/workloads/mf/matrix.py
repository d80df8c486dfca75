"""From the rows that each rank has read to the ratings of its own users, slice by slice."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import closeranks as cr
from workers.workloads import tables
from workers.workloads.mf.dealing import Deal, Integers, deal, in_training_order, sort_by_destination, tally
from workers.workloads.mf.sgd import RATING, Ratings


@dataclass(frozen=True)
class Side:
    """The users, or the items."""

    ids: Any  # sorted: an array of integers, or a list of strings
    counts: Integers  # of training ratings; 0 for an id that only the test ratings know
    deal: Deal
    unknown_in_test: int  # ratings


@dataclass(frozen=True)
class Matrix:
    """Values are kept as `(value - mean) / scale`, so that one rate suits stars, percentages and prices."""

    users: Side
    items: Side
    mean: float
    scale: float
    parts: list[list[Ratings]]  # for the training file and any test file, by slice


def share_out(files: Sequence[tables.Ratings], row_size: int, seed: int) -> Matrix:
    """`files` are this rank's rows of the training file and of any test file. Their values are overwritten."""
    ranks, slices, training = cr.world_size(), 2 * cr.world_size(), files[0]
    mean = cr.allreduce(float(training.values.sum())) / training.total_rows
    for file in files:
        np.subtract(file.values, mean, out=file.values)
    scale = (
        cr.allreduce(float(np.einsum("i,i", training.values, training.values))) / training.total_rows
    ) ** 0.5 or 1.0
    users, user_seats = _side([file.users for file in files], ranks)
    items, item_seats = _side([file.items for file in files], slices)
    shuffles = np.random.SeedSequence([seed, cr.rank()]).generate_state(slices, np.uint64)
    parts = []
    for at, file in enumerate(files):
        np.multiply(file.values, 1 / scale, out=file.values)
        codes = file.users.codes, file.items.codes
        arrived = _exchange(*sort_by_destination(*codes, file.values, user_seats[at], item_seats[at], ranks, slices))
        own_users = users.deal.sizes[cr.rank()]
        by_slice = zip(arrived, items.deal.sizes, shuffles, strict=True)
        parts.append([in_training_order(_join(runs), own_users, size, row_size, key) for runs, size, key in by_slice])
    return Matrix(users, items, mean, scale, parts)


def _side(columns: Sequence[tables.Coded], hands: int) -> tuple[Side, list[Integers]]:
    """With the seat of each id that this rank has read, for each file."""
    ids, places = tables.merge_ids([column.ids for column in columns])
    # By doubling. With an allgather, each rank would keep a list of nearly all ids from every other.
    for doubling in range((cr.world_size() - 1).bit_length()):
        ids, (moved, _) = tables.merge_ids([ids, cr.rotate(ids, shift=1 << doubling)])
        places = [moved[where] for where in places]
    counts = np.zeros((2, len(ids)), np.int64)
    for file, (column, where) in enumerate(zip(columns, places, strict=True)):
        counts[file, where] = tally(column.codes, len(where))
    training, test = cr.allreduce(counts)
    dealt = deal(training, hands)
    return Side(ids, training, dealt, int(test[training == 0].sum())), [dealt.seats[where] for where in places]


def _exchange(ratings: Ratings, bounds: Integers) -> list[list[Any]]:
    """For each slice, the run that each rank has sent, as bytes: NumPy copies records a field at a time."""
    data, bounds, slices = ratings.view(np.uint8), bounds * RATING.itemsize, 2 * cr.world_size()
    cuts = [bounds[rank * slices : (rank + 1) * slices + 1] for rank in range(cr.world_size())]
    parcels = [(data[cut[0] : cut[-1]], cut - cut[0]) for cut in cuts]
    own, parcels[cr.rank()] = parcels[cr.rank()], (data[:0], bounds[:0])
    arrived = cr.alltoall(parcels)
    arrived[cr.rank()] = own
    return [[runs[cut[at] : cut[at + 1]] for runs, cut in arrived] for at in range(slices)]


def _join(runs: list[Any]) -> Ratings:
    joined: Ratings = (runs[0] if len(runs) == 1 else np.concatenate(runs)).view(RATING)
    return joined
