"""The steps of `mf`, from its command line to its files."""

import json
import time
from argparse import Namespace
from pathlib import Path

import numpy as np

import closeranks as cr
from closeranks.built_ins.options import mf_parser, parse
from closeranks.wording import counted
from workers.workloads import tables
from workers.workloads.inputs import read_own, refuse_reordered
from workers.workloads.mf import sgd
from workers.workloads.mf.matrix import Matrix, share_out
from workers.workloads.mf.model_file import ModelFile

_LARGEST_VALUE = 1e30  # the model is float32
_DIVERGED = 3  # times the error of always predicting the mean
_USERS, _ITEMS = 1, 2  # streams of the seed


def main() -> None:
    cr.init()
    options = parse(mf_parser(), refuse=cr.fail)
    files = [_read(path, options) for path in (options.ratings, options.test) if path]
    refuse_reordered(options.test, files[-1].names, options.ratings, files[0].names)
    began, totals = time.perf_counter(), [file.total_rows for file in files]
    matrix = share_out(files, 4 * sgd.width(options.factors), options.seed)
    del files
    rotator = _train(matrix, totals, options)
    trained_s = time.perf_counter() - began
    _write_model(rotator, matrix, options.factors)
    if cr.rank() == 0:
        _write_result(rotator.state, matrix, totals, options.epochs)
        print(f"{_describe(rotator.state)} after {counted(options.epochs, 'epoch')} in {trained_s:.3f} s")
    cr.finalize()


def _read(path: Path, options: Namespace) -> tables.Ratings:
    ratings = read_own(tables.read_ratings, path, options)
    extreme = max(ratings.values.min(initial=0), ratings.values.max(initial=0), key=abs)
    if abs(extreme) > _LARGEST_VALUE:
        cr.fail(f"{path}: the rating {extreme:g} is too large; scale the ratings to below {_LARGEST_VALUE:g}")
    return ratings


def first_users(count: int, rank: int, factors: int, seed: int) -> sgd.Rows:
    return sgd.first_rows(count, factors, sgd.USER_BIAS, np.random.default_rng([seed, rank, _USERS]))


def first_items(count: int, slice: int, factors: int, seed: int) -> sgd.Rows:
    return sgd.first_rows(count, factors, sgd.ITEM_BIAS, np.random.default_rng([seed, slice, _ITEMS]))


def _train(matrix: Matrix, totals: list[int], options: Namespace) -> cr.Rotator:
    """The items go round once more than `--epochs`, to score the finished model."""
    epochs, factors, seed = options.epochs, options.factors, options.seed
    try:
        rotator = cr.Rotator(
            lambda slice: first_items(matrix.items.deal.sizes[slice], slice, factors, seed),
            epochs=epochs + 1,
            seed=seed,
        )
    except ValueError:
        cr.fail(f"--epochs {epochs} is more than a rotation's table holds for {counted(cr.world_size(), 'rank')}")
    if rotator.fresh:
        users = first_users(matrix.users.deal.sizes[cr.rank()], cr.rank(), factors, seed)
        rotator.local = {"users": users, "squares": np.zeros(len(totals))}
        if cr.rank() == 0:
            _introduce(matrix, totals, options)
    users, squares = rotator.local["users"], rotator.local["squares"]

    def fit(visit: cr.Visit) -> None:
        for file, part in enumerate(matrix.parts):
            if file == 0 and visit.epoch < epochs:
                rate = options.rate * (1 - visit.epoch / epochs)
                squares[file] += sgd.train(part[visit.slice], users, visit.data, rate, options.regularization)
            else:
                squares[file] += sgd.score(part[visit.slice], users, visit.data)

    for epoch in rotator.run(fit):
        errors = np.sqrt(cr.allreduce(squares) / totals)
        squares[:] = 0
        if not errors[0] < _DIVERGED:
            cr.fail(f"training diverged in epoch {min(epoch, epochs - 1)}: try --rate {options.rate / 4:g} or lower")
        if not np.isfinite(errors).all():
            cr.fail(f"{options.test}: a rating is too far from those of {options.ratings.name} to be scored")
        rotator.state = dict(zip(("train_rmse", "test_rmse"), (errors * matrix.scale).tolist(), strict=False))
        if cr.rank() == 0 and epoch < epochs:
            cr.log(**rotator.state)
            print(f"epoch {epoch}: {_describe(rotator.state)}")
    return rotator


def _introduce(matrix: Matrix, totals: list[int], options: Namespace) -> None:
    users, items = matrix.users, matrix.items
    shape = f"of {counted(items.deal.sizes.sum(), 'item')} by {counted(users.deal.sizes.sum(), 'user')}"
    print(f"{options.ratings.name}: {counted(totals[0], 'rating')} {shape}")
    if options.test:
        unknown = f"{users.unknown_in_test:,} by an unknown user, {items.unknown_in_test:,} of an unknown item"
        print(f"{options.test.name}: {counted(totals[1], 'rating')}; {unknown}")


def _describe(errors: dict[str, float]) -> str:
    return ", ".join(f"{name.removesuffix('_rmse')} RMSE {error:.5g}" for name, error in errors.items())


def _write_model(rotator: cr.Rotator, matrix: Matrix, factors: int) -> None:
    model = ModelFile(cr.output_dir() / "model.safetensors", matrix, factors) if cr.rank() == 0 else None
    for slice, rows in rotator.collect():
        assert model is not None
        model.add_items(slice, rows)
    for rank, local in rotator.collect_local():
        assert model is not None
        model.add_users(rank, local["users"])


def _write_result(errors: dict[str, float], matrix: Matrix, totals: list[int], epochs: int) -> None:
    result: dict[str, float | None] = {"train_rmse": None, "test_rmse": None, **errors, "epochs": epochs}
    result |= {"ratings": totals[0], "users": int(matrix.users.deal.sizes.sum())}
    result["items"] = int(matrix.items.deal.sizes.sum())
    if totals[1:]:
        result |= {"test_ratings": totals[1], "test_ratings_by_unknown_users": matrix.users.unknown_in_test}
        result["test_ratings_of_unknown_items"] = matrix.items.unknown_in_test
    (cr.output_dir() / "result.json").write_text(json.dumps(result, indent=2) + "\n")
