"""The whole program, as a world of one."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

S1_OPTIMUM = 8.91765e12


@pytest.fixture
def kmeans(tmp_path):
    def kmeans(*arguments):
        command = [sys.executable, "-m", "workers.workloads.kmeans", *map(str, arguments)]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    return kmeans


@pytest.fixture
def cluster(kmeans, tmp_path):
    def cluster(*arguments):
        done = kmeans(*arguments)
        assert done.returncode == 0, done.stderr
        assert "Warning" not in done.stderr
        return {
            "centroids": np.loadtxt(tmp_path / "centroids.csv", delimiter=",", ndmin=2),
            "labels": np.loadtxt(tmp_path / "labels.csv", dtype=int, ndmin=1),
            "printed": done.stdout,
            **json.loads((tmp_path / "result.json").read_text()),
        }

    return cluster


@pytest.fixture
def noise(tmp_path):
    rows = np.random.default_rng(0).normal(size=(400, 3))
    np.savetxt(tmp_path / "noise.txt", rows)
    return rows


def test_the_outputs_are_a_fixed_point_of_lloyds_method(cluster, noise):
    result = cluster("noise.txt", "-k", 5)
    distances = ((noise[:, None, :] - result["centroids"]) ** 2).sum(axis=2)
    assert result["converged"]
    assert np.array_equal(result["labels"], distances.argmin(axis=1))
    assert result["inertia"] == pytest.approx(distances.min(axis=1).sum(), rel=1e-12)
    np.testing.assert_allclose(result["centroids"], [noise[result["labels"] == c].mean(axis=0) for c in range(5)])


@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_the_seed_alone_decides_the_result(cluster, noise, init):
    default, again, other = (
        cluster("noise.txt", "-k", 5, "--init", init, *seed)["centroids"] for seed in ([], [], ["--seed", 1])
    )
    assert np.array_equal(default, again)
    assert not np.array_equal(default, other)


def test_a_random_start_is_different_rows_of_the_table(cluster, noise):
    start = cluster("noise.txt", "-k", 300, "--init", "random", "--iterations", 0)["centroids"]
    assert len(set(map(tuple, start)) & set(map(tuple, noise))) == 300


def test_a_run_continued_from_its_centroids_file_equals_an_unbroken_one(cluster, noise):
    whole = cluster("noise.txt", "-k", 5, "--init", "random")
    begun = cluster("noise.txt", "-k", 5, "--init", "random", "--iterations", 2)
    continued = cluster("noise.txt", "-k", 5, "--init", "centroids.csv")
    assert (begun["iterations"], begun["converged"]) == (2, False)
    assert continued["iterations"] == whole["iterations"] - 2
    assert np.array_equal(continued["centroids"], whole["centroids"])


def test_a_tolerance_stops_early_whatever_the_unit(cluster, noise, tmp_path):
    np.save(tmp_path / "scaled.npy", noise * 1024)
    options = ("-k", 5, "--init", "random")
    loose, scaled = (cluster(data, *options, "--tolerance", 0.05)["iterations"] for data in ("noise.txt", "scaled.npy"))
    assert 1 < loose == scaled < cluster("noise.txt", *options)["iterations"]


@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_fewer_different_rows_than_clusters_converges_and_says_so(cluster, tmp_path, init):
    (tmp_path / "copies.csv").write_text("0.1,0.3\n0.7,0.9\n" * 35)
    result = cluster("copies.csv", "-k", 4, "--init", init)
    assert result["converged"]
    assert result["inertia"] < 1e-25
    assert "2 clusters of 4 stayed empty" in result["printed"]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("1,2\n3,4\n", ["-k", 3], "data.csv: has 2 rows, too few for -k 3"),
        ("1,2\n3,x\n", ["-k", 1], "data.csv: line 2, column 1: 'x' is not a number"),
        ("1,2\n3,-1e200\n", ["-k", 1], "-1e+200 is too large"),
        ("1,2\n3,4\n", ["-k", 1, "--init", "data.csv"], "has 2 rows of 2 columns, but -k and the data call for 1 of 2"),
        ("1,2\n3,4\n", ["-k", "two"], "kmeans: argument -k"),
    ],
)
def test_bad_input_ends_in_one_line_and_no_outputs(kmeans, tmp_path, content, options, message):
    (tmp_path / "data.csv").write_text(content)
    done = kmeans("data.csv", *options)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1
    assert message in line
    assert not (tmp_path / "centroids.csv").exists()


def test_importing_the_program_starts_no_threads():
    program = "import os, workers.workloads.kmeans; print(len(os.listdir('/proc/self/task')))"
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, text=True) == "1\n"


def test_s1_reaches_the_reference_inertia_from_the_label_means(cluster, real_data):
    result = cluster(real_data / "s1.data", "-k", 15, "--init", real_data / "s1.label-means")
    assert result["inertia"] == pytest.approx(S1_OPTIMUM, abs=0.000005e12)


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_the_default_start_finds_all_clusters_of_s1(cluster, real_data, seed):
    result = cluster(real_data / "s1.data", "-k", 15, "--seed", seed)
    assert result["inertia"] == pytest.approx(S1_OPTIMUM, rel=1e-4)
    assert result["iterations"] >= 2
