"""k-means on several ranks."""

import json

import numpy as np
import pytest
from harness import kinds

pytestmark = pytest.mark.any_database


@pytest.fixture
def outputs(cluster, tmp_path):
    np.save(tmp_path / "rows.npy", np.random.default_rng(0).normal(size=(5000, 5)))

    def outputs(*words, faults=0):
        job = cluster.run(*words, cwd=tmp_path)
        assert kinds(job) == [("drill", "replace")] * faults
        return cluster.outputs(job["id"])

    return outputs


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "dot"])
def test_replacements_that_start_without_bounds_change_no_byte(outputs, metric):
    program = "kmeans", "rows.npy", "-k", 20, "--metric", metric, "--iterations", 25, "--seed", 3
    while_seeding, early, late, at_the_labels = "2,0,4,0", "1,2,0,0", "0,17,0,0", "0,25,1,1"
    kills = [word for drill in (while_seeding, early, late, at_the_labels) for word in ("--kill", drill)]
    assert outputs("-n", 3, *kills, *program, faults=4) == outputs("-n", 3, *program)


@pytest.mark.parametrize("init", ["k-means++", "random", "far.npy"])
def test_the_number_of_ranks_changes_only_rounding(outputs, tmp_path, init):
    np.save(tmp_path / "far.npy", np.arange(45).reshape(9, 5) ** 2)  # all but one start empty
    one, five = (outputs("-n", ranks, "kmeans", "rows.npy", "-k", 9, "--init", init) for ranks in (1, 5))
    assert one["labels.csv"] == five["labels.csv"]
    assert json.loads(one["result.json"]) == pytest.approx(json.loads(five["result.json"]), rel=1e-12)
