"""A short run of `python -m benchmarks.chaos`, and whether its checker notices a history that is wrong."""

import json
import subprocess
import sys

import namespaces
import pytest
from harness import ROOT, clean_environment

pytestmark = pytest.mark.any_database
SEED = 382  # whose twelve seconds kill ranks, a host, Redis and the reconciler


def run(module, *words):
    command = [sys.executable, "-m", module, *map(str, words)]
    return subprocess.run(command, cwd=ROOT, env=clean_environment(), capture_output=True, text=True)


@pytest.fixture(scope="module")
def short_run(tmp_path_factory):
    if obstacle := namespaces.obstacle():
        pytest.skip(obstacle)
    path = tmp_path_factory.mktemp("chaos") / "history.jsonl"
    done = run("benchmarks.chaos", "--minutes", 0.2, "--seed", SEED, "--jobs", "library", "plain", "--history", path)
    return done, path


@pytest.fixture
def entries(short_run):
    return [json.loads(line) for line in short_run[1].read_text().splitlines()]


def first(entries, type, **facts):
    return next(it for it in entries if ({"type": type} | facts).items() <= it.items())


@pytest.mark.timeout(400)
def test_the_promises_hold_through_a_short_run(short_run, entries):
    done, path = short_run
    assert done.returncode == 0, f"{done.stdout}{done.stderr}\nThe history is {path}"
    assert {"kill", "freeze", "partition"} <= {it["action"] for it in entries if it["type"] == "fault" and it["hit"]}


def test_the_checker_finds_each_thing_that_is_wrong_in_a_history(entries, tmp_path):
    first(entries, "outcome", kind="library").update(state="succeeded", events=[], outputs={"model.bin": "other"})
    first(entries, "outcome", kind="plain").update(state="failed", reason="bad luck")
    trials = first(entries, "outcome", kind="sweep")["trials"]
    trials[0].update(state="succeeded", value=-1)
    trials.append(trials[1])
    first(entries, "left")["found"]["ports"] = ["a: 4711"]
    entries += [
        {"type": "acknowledged", "kind": "plain", "id": 9999},
        {"type": "printed", "text": 'Traceback (most recent call last):\n  File "x"\nKeyError: 1\n'},
        *({"type": "memory", "bytes": {"leaky": (50 + 2 * step) << 20, "steady": 50 << 20}} for step in range(30)),
    ]
    (path := tmp_path / "history.jsonl").write_text("\n".join(map(json.dumps, entries)))
    done = run("benchmarks.chaos.check", path)
    assert done.returncode == 1
    for complaint in (
        "job 9999 is lost",
        "failed: bad luck",
        "has a model.bin unlike the clean run's",
        "lacks local-0.bin, and does not say so",
        "does not have one trial for each point",
        "does not have one job for each trial",
        "is succeeded with -1",
        "ports: a: 4711",
        "leaky grew",
        "KeyError: 1",
    ):
        assert complaint in done.stdout
    assert "steady" not in done.stdout
