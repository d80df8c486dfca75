"""Tables in several files, all the way from `closeranks run`."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

pytestmark = pytest.mark.any_database

POINTS = np.random.default_rng(0).normal(size=(900, 2))


def save_parts(folder):
    folder.mkdir()
    for number, part in enumerate(np.split(POINTS, [100])):
        pq.write_table(pa.table({"x": part[:, 0], "y": part[:, 1]}), folder / f"part-{number}")


def test_shards_give_the_bytes_of_the_one_file_also_to_a_replacement(shared_cluster, tmp_path):
    np.savetxt(tmp_path / "points.csv", POINTS, delimiter=",")
    save_parts(tmp_path / "data")

    def outputs(source, *options):
        job = shared_cluster.run("-n", 2, *options, "kmeans", source, "-k", 5, cwd=tmp_path)
        assert len(job["faults"]) == len(options) // 2
        return shared_cluster.outputs(job["id"])

    clean = outputs("points.csv")
    assert json.loads(clean["result.json"])["iterations"] > 2
    assert outputs("data") == clean
    assert outputs("data/part-{rank}", "--kill", "1,2,0,0") == clean


@pytest.mark.parametrize(
    ("source", "ranks", "message"),
    [
        ("part-{rank}", 1, "has files for ranks 0 to 1, but the job has -n 1"),
        ("part-{rank}", 2, "part-1: line 3, column 1 (y): 'nan' is not a finite number"),
    ],
)
def test_a_refused_table_ends_the_job_with_its_message_and_no_retry(shared_cluster, tmp_path, source, ranks, message):
    (tmp_path / "part-0").write_text("x,y\n1,2\n3,4\n")
    (tmp_path / "part-1").write_text("x,y\n5,6\n7,nan\n")
    job = shared_cluster.run("-n", ranks, "kmeans", source, "-k", 2, cwd=tmp_path, state="failed")
    assert message in job["reason"]
    assert [len(rank["attempts"]) for rank in job["ranks"]] == [1] * ranks
