"""Code, inputs and outputs, between a submitter and nodes that cannot see its disk."""

import hashlib
import json
import sys
from pathlib import Path

import numpy as np
import pytest
from harness import latest, write_script

from workers.files.workspace import COPY_LIMIT

READER = """
    import closeranks as cr, hashlib, json, pathlib, sys
    from helper import WORD
    cr.init()
    paths = [word.rpartition("=")[2] for word in sys.argv[1:]] + ["named.txt", "folder/deep/inner.txt"]
    read = [hashlib.sha256(pathlib.Path(path).read_bytes()).hexdigest() for path in paths]
    (cr.output_dir() / f"read-{cr.rank()}").write_text(json.dumps([WORD, *read]))
    pathlib.Path("made").mkdir(exist_ok=True)
    pathlib.Path("made", cr.node_name()).write_text("new")
"""


def cached(host):
    return {path.name: path.stat() for path in host.disk.glob("nodes/*/cache/*")}


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def nodes_of(job):
    return [rank["node"] for rank in job["ranks"]]


def test_code_inputs_and_outputs_travel_and_a_second_job_fetches_nothing(lab, tmp_path):
    folder = tmp_path / "project"
    names = ["relative.txt", "option.txt", "../far/absolute.txt", "../above.txt", "named.txt", "folder/deep/inner.txt"]
    write_script(folder, "WORD = 'imported'", "helper.py")
    write_script(folder, READER)
    write_script(folder, "*.txt", ".gitignore")  # so that none travels as code
    expected = ["imported", *(sha256(write_script(folder, name, name)) for name in names)]
    inputs = ("--input", "named.txt", "--input", "folder")
    arguments = ("relative.txt", "--opt=option.txt", tmp_path / "far/absolute.txt", "../above.txt")
    assert not any(host.path(path).exists() for host in lab.hosts for path in (folder, lab.home))

    def fetched_after(*program):
        out = tmp_path / f"out{len(program)}"
        lab.cli("run", "-n", 3, "--map-by", "node", "--output", out, *inputs, *program, *arguments, cwd=folder)
        files = {str(path.relative_to(out)): path.read_text() for path in out.rglob("*") if path.is_file()}
        read = {f"read-{rank}": json.dumps(expected) for rank in range(3)}
        assert files == read | {f"made/{name}": "new" for name in "abc"}
        return [{name: status.st_ino for name, status in cached(host).items()} for host in lab.hosts]

    first = fetched_after("train.py")
    assert all(set(expected[1:]) < set(files) for files in first)
    assert fetched_after("-m", "train") == first


@pytest.mark.any_database
def test_an_absolute_path_is_found_if_it_is_a_folder_of_inputs_or_has_an_equals_sign(lab, tmp_path):
    part = write_script(tmp_path, "a row", "year=2020/part")
    write_script(tmp_path, "an image", "images/cats/first")
    script = write_script(tmp_path, '#!/bin/sh\ncat "${1#*=}" "$2/cats/first"', "code/read")
    script.chmod(0o755)
    words = ("--input", tmp_path / "images", "./read", f"--data={part}", tmp_path / "images")
    assert "a rowan image" in lab.logs(lab.run("-n", 1, "--retries", 0, *words, cwd=script.parent)["id"])


@pytest.mark.any_database
def test_an_input_larger_than_the_cache_is_read_and_then_dropped(lab, tmp_path):
    large = tmp_path / "large.bin"
    large.write_bytes(np.random.default_rng(0).bytes(COPY_LIMIT + 1))
    job = lab.run("-n", 1, "sha256sum", "large.bin", cwd=tmp_path)
    assert sha256(large) in lab.logs(job["id"])
    assert lab.outputs(job["id"]) == {}
    assert all(sum(it.st_size for it in cached(host).values()) <= 64 << 20 for host in lab.hosts)


@pytest.mark.any_database
def test_kmeans_gives_the_same_bytes_as_on_one_machine(lab, cluster, tmp_path):
    np.savetxt(tmp_path / "points.csv", np.random.default_rng(0).random((2000, 3)), delimiter=",")
    words = ("-n", 3, "--map-by", "node", "kmeans", "points.csv", "-k", 5, "--seed", 1)
    apart, together = (it.outputs(it.run(*words, cwd=tmp_path)["id"]) for it in (lab, cluster))
    assert apart["centroids.csv"]
    assert apart == together


@pytest.mark.any_database
def test_needs_keeps_ranks_to_the_node_that_has_the_path(lab, tmp_path):
    lab.hosts[1].write(tmp_path / "data/part", "only on b")
    job = lab.run("-n", 2, "--map-by", "node", "--needs", tmp_path / "data", "cat", tmp_path / "data/part")
    assert nodes_of(job) == ["b", "b"]
    assert lab.logs(job["id"]).count("only on b") == 2


@pytest.mark.any_database
def test_ranks_go_where_the_submitters_environment_is_or_say_that_it_is_nowhere(lab, tmp_path):
    def run_in(name, *roots):
        for root in (tmp_path, *roots):
            (root / name / "bin").mkdir(parents=True)
            (root / name / "bin/python").symlink_to(Path(sys.executable).resolve())
        script = write_script(tmp_path / "code", "import sys; print(sys.executable)")
        return lab.run("-n", 2, "--map-by", "node", script, cwd=tmp_path, env={"VIRTUAL_ENV": str(tmp_path / name)})

    job = run_in("rare", lab.hosts[2].path(tmp_path))
    assert nodes_of(job) == ["c", "c"]
    assert lab.logs(job["id"]).count(f"{tmp_path}/rare/bin/python") == 2

    job = run_in("absent")
    assert str(tmp_path) not in lab.logs(job["id"])
    assert any("absent/bin/python" in text and "own Python" in text for text in lab.events(job["id"]))


@pytest.mark.any_database
def test_a_job_says_that_no_node_has_its_python(lab, tmp_path):
    id = lab.submit("-n", 1, "--python", tmp_path / "bin/python", write_script(tmp_path, ""), cwd=tmp_path)
    job = lab.until(id, lambda job: f"{tmp_path}/bin/python" in job["reason"])
    assert job["state"] == "queued"
    assert "is not on 3 nodes" in job["reason"]


def test_what_a_moved_rank_has_left_in_a_working_directory_is_not_its_result(lab, gate, tmp_path):
    source = """
        import closeranks as cr, os, pathlib, time
        cr.init()
        cr.load_checkpoint()
        pathlib.Path(f"state-{cr.rank()}").write_text(cr.node_name())
        while not cr.allreduce(int(os.path.exists(os.environ["GATE"]))):
            time.sleep(0.01)
            cr.checkpoint(None)
    """
    script = write_script(tmp_path / "code", source)
    id = lab.submit("-n", 2, "--map-by", "node", "--env", f"GATE={gate}", script, cwd=script.parent)

    def await_ranks_on(nodes):
        lab.until(id, lambda job: [(it["node"], it["phase"]) for it in latest(job)] == [(it, "level") for it in nodes])

    await_ranks_on("ab")
    for drained, nodes in (("b", "ac"), ("a", "bc")):
        lab.api.drain(drained)
        await_ranks_on(nodes)
        lab.api.release(drained)
    lab.open(gate)
    lab.wait(id)
    assert lab.outputs(id) == {
        "state-0": b"b",
        "state-1": b"c",
        "recovered/a/state-0": b"a",
        "recovered/b/state-1": b"b",
    }
