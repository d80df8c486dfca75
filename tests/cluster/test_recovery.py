"""Real processes, killed for real. Each test shows that the fault fired, and that the bytes are the clean run's."""

import functools
import json
import os
import signal

import pytest
from harness import ROOT, kinds, latest, wait_for, write_script
from killer import kill_at_random

MIXED = ROOT / "tests" / "programs" / "mixed.py"
STEPS = 6
CHECKPOINT = 9  # its place among a step's calls; version 0 has the three calls of the setup before them


@pytest.fixture(scope="module")
def clean(shared_cluster):
    @functools.cache
    def outputs(ranks, steps=STEPS):
        return shared_cluster.outputs(shared_cluster.run("-n", ranks, MIXED, steps)["id"])

    return outputs


def drills(*triggers):
    return [word for trigger in triggers for word in ("--kill", ",".join(map(str, trigger)))]


def test_kmeans_on_real_data_ends_with_the_same_bytes(cluster, real_data, tmp_path):
    kmeans = ("kmeans", real_data / "s1.data", "-k", 15)
    cluster.cli("run", "-n", 4, "--output", "clean", *kmeans, "--seed", 1, cwd=tmp_path)
    kills = drills((1, 1, 0, 0), (0, 2, 0, 0))
    cluster.cli("run", "-n", 4, "--output", "faulty", *kills, *kmeans, "--seed", 1, cwd=tmp_path)
    assert (tmp_path / "clean/centroids.csv").read_bytes() == (tmp_path / "faulty/centroids.csv").read_bytes()
    job = cluster.job(cluster.api.get("jobs")[0]["id"])
    assert [len({it["pid"] for it in rank["attempts"]}) for rank in job["ranks"]] == [2, 2, 1, 1]
    assert all(fault["recover_s"] is not None for fault in job["faults"])

    cluster.cli("run", "-n", 4, "--output", "means", *kmeans, "--init", real_data / "s1.label-means", cwd=tmp_path)
    assert f"{json.loads((tmp_path / 'means/result.json').read_text())['inertia']:.5e}" == "8.91765e+12"


def test_kmeans_survives_with_ranks_that_have_no_rows(cluster, tmp_path):
    (tmp_path / "few.csv").write_text("x,y\n0,0\n0,1\n9,9\n")
    jobs = [cluster.run("-n", 5, *it, "kmeans", "few.csv", "-k", 2, cwd=tmp_path) for it in ([], drills((4, 1, 0, 0)))]
    assert kinds(jobs[1]) == [("drill", "replace")]
    assert cluster.outputs(jobs[0]["id"]) == cluster.outputs(jobs[1]["id"])
    assert json.loads(cluster.outputs(jobs[1]["id"])["result.json"])["inertia"] == 0.5


SCENARIOS = {
    "several ranks at one call": [(1, 2, 0, 0), (4, 2, 0, 0), (5, 2, 0, 0), (8, 2, 0, 0)],
    "rank 1, then rank 0, then a replacement as it joins": [(1, 1, 4, 0), (0, 3, 2, 0), (0, 0, 1, 1)],
    "again in its own replay": [(3, 2, 7, 0), (3, 2, 3, 1), (3, 2, 0, 2)],
    "in the setup": [(0, 0, 1, 0), (6, 0, 2, 0), (2, 0, 0, 0)],
    "entering eager and lazy checkpoints": [(2, 2, CHECKPOINT, 0), (7, 3, CHECKPOINT, 0)],
    "after the last call": [(0, STEPS, 0, 0), (9, STEPS, 0, 0)],
    "at every call of a step": [(rank, 2, rank, 0) for rank in range(10)],
}


@pytest.mark.any_database
@pytest.mark.parametrize(
    ("scenario", "transport"),
    [(it, "auto") for it in SCENARIOS]
    + [pytest.param(it, "redis", marks=[pytest.mark.long] * (number > 1)) for number, it in enumerate(SCENARIOS)],
)
def test_ten_ranks_end_with_the_clean_runs_bytes(cluster, clean, scenario, transport):
    triggers = SCENARIOS[scenario]
    job = cluster.run("-n", 10, "--map-by", "node", "--transport", transport, *drills(*triggers), MIXED, STEPS)
    assert kinds(job) == [("drill", "replace")] * len(triggers)
    assert cluster.outputs(job["id"]) == clean(10)
    spared = set(range(10)) - {trigger[0] for trigger in triggers}
    assert all(latest(job)[rank]["number"] == 0 for rank in spared)
    points = cluster.api.get(f"jobs/{job['id']}/metrics")
    assert sorted((it["rank"], it["version"]) for it in points) == [(r, v) for r in range(10) for v in range(STEPS)]


@pytest.mark.any_database
@pytest.mark.parametrize(("seed", "ranks"), [(1, 4), pytest.param(2, 10, marks=pytest.mark.long)])
def test_random_sigkills_change_no_byte(cluster, clean, seed, ranks):
    id = cluster.submit("-n", ranks, "--map-by", "node", "--retries", 1000, MIXED, 60)
    kills = kill_at_random(cluster, id, seed, most=12)
    job = cluster.wait(id)
    assert kills >= 3
    assert kinds(job).count(("signal", "replace")) >= 3
    assert cluster.outputs(id) == clean(ranks, 60)


def test_losing_every_copy_of_a_local_state_restarts_the_gang_and_says_so(cluster, clean):
    # Every rank dies at one call, where rank 3 is paused and hands over nothing of rank 0's.
    job = cluster.run("-n", 4, "--store-every", 0, *drills(*[(rank, 3, 0, 0) for rank in range(4)]), MIXED, STEPS)
    assert job["generation"] == 1
    assert any("as generation 1" in text for text in cluster.events(job["id"]))
    assert cluster.outputs(job["id"]) == clean(4)


def test_a_rank_and_both_its_keepers_killed_at_once(cluster, clean, tmp_path):
    id = cluster.submit("-n", 5, MIXED, STEPS, tmp_path / "gate")
    job = cluster.until(id, lambda job: job["version"] == 1)
    for signum in (signal.SIGSTOP, signal.SIGKILL):
        for attempt in latest(job)[:3]:
            os.kill(attempt["pid"], signum)
    (tmp_path / "gate").touch()
    job = cluster.wait(id)
    assert "every copy of the local state of rank 0 was lost" in [fault["cause"] for fault in job["faults"]]
    assert cluster.outputs(id) == clean(5)


def test_a_world_of_one_restarts(cluster, clean):
    job = cluster.run("-n", 1, "--store-every", 0, *drills((0, 4, 1, 0)), MIXED, STEPS)
    assert kinds(job) == [("drill", "restart")]
    assert cluster.outputs(job["id"]) == clean(1)


def test_a_record_past_its_budget_restarts_the_gang_until_the_next_checkpoint(cluster, clean):
    job = cluster.run("-n", 3, "--record-budget", 2, *drills((1, 2, 8, 0), (2, 4, 8, 1)), MIXED, STEPS)
    assert kinds(job) == [("drill", "replace"), ("unrecoverable", "restart"), ("drill", "replace")]
    assert "outgrew its memory budget" in job["faults"][1]["cause"]
    assert cluster.outputs(job["id"]) == clean(3)


@pytest.mark.any_database
def test_a_program_that_never_checkpoints_stays_within_the_budget(cluster, tmp_path):
    script = write_script(
        tmp_path,
        """
        import closeranks as cr, numpy as np, psutil
        cr.init()
        x = np.ones(2**18)
        for _ in range(1000):
            cr.rotate(cr.allreduce(x, "max"))
        assert psutil.Process().memory_info().rss < 200 << 20
        """,
    )
    assert cluster.run("-n", 2, "--record-budget", 32, "--retries", 0, script)["faults"] == []


def test_a_newcomer_whose_calls_differ_restarts_the_gang(cluster, tmp_path):
    script = write_script(
        tmp_path,
        """
        import closeranks as cr, numpy as np
        cr.init()
        cr.allreduce(np.ones(2 if (cr.rank(), cr.attempt()) == (1, 1) else 1))
        cr.barrier()
        """,
    )
    job = cluster.run("-n", 3, *drills((1, 0, 1, 0)), script)
    assert kinds(job) == [("drill", "replace"), ("unrecoverable", "restart")]
    assert "differ from the record" in job["faults"][1]["cause"]


def test_a_replay_skips_prepare_and_takes_its_predecessors_draw(cluster, tmp_path):
    script = write_script(
        tmp_path,
        """
        import closeranks as cr, numpy as np
        cr.init()
        cr.load_checkpoint()
        drawn = [cr.broadcast(np.random.random(size)) for size in (3, 500_000)]
        for size in (3, 500_000):
            drawn.append(cr.allreduce(np.zeros(size), prepare=lambda x: print("prepared") or np.random.random(size)))
        assert len(set(cr.allgather(sum(float(it.sum()) for it in drawn)))) == 1
        """,
    )
    job = cluster.run("-n", 3, "--retries", 0, *drills((0, 0, 4, 0)), script)
    assert kinds(job) == [("drill", "replace")]
    assert [cluster.logs(job["id"], "--rank", 0, "--attempt", it).count("prepared") for it in (0, 1)] == [2, 0]


@pytest.mark.parametrize("lazy", [False, True])
def test_changing_the_model_after_a_checkpoint_never_gives_a_wrong_state(cluster, tmp_path, lazy):
    script = write_script(
        tmp_path,
        f"""
        import closeranks as cr, numpy as np
        cr.init()
        version, model, local = cr.load_checkpoint()
        if version == 0:
            model, local = np.zeros(5_000_000), np.zeros(1)
        for step in range(version, 4):
            model[:10] += 1
            local += model[0]
            cr.barrier()
            cr.checkpoint(model, local, lazy={lazy})
        assert (model[0], local[0]) == (4, 10)
        """,
    )
    job = cluster.run("-n", 2, "--retries", 0, *drills((1, 2, 0, 0)), script)
    assert kinds(job) == [("drill", "replace")]


def test_a_rank_that_dies_after_finalize_is_still_replaced(cluster, tmp_path):
    script = write_script(
        tmp_path,
        """
        import closeranks as cr, os
        cr.init()
        total = cr.allreduce(cr.rank())
        cr.checkpoint(total)
        cr.finalize()
        if (cr.rank(), cr.attempt()) == (0, 0):
            os.kill(os.getpid(), 9)
        (cr.output_dir() / "total").write_text(str(total))
        """,
    )
    job = cluster.run("-n", 3, script)
    assert kinds(job) == [("signal", "replace")]
    assert cluster.outputs(job["id"]) == {"total": b"3"}


def test_output_files_are_the_clean_runs_however_the_program_treats_them(cluster):
    filing = (MIXED.with_name("filing.py"), STEPS)
    clean = cluster.run("-n", 2, *filing)
    hit = cluster.run("-n", 2, *drills((0, 0, 1, 0), (0, 2, 0, 1), (0, 4, 1, 2), (0, STEPS, 0, 3)), *filing)
    assert kinds(hit) == [("drill", "replace")] * 4
    assert cluster.outputs(hit["id"]) == cluster.outputs(clean["id"]) != {}


def test_a_replacements_forked_helper_saves_and_removes_as_before(cluster, tmp_path):
    script = write_script(
        tmp_path,
        """
        import closeranks as cr, multiprocessing
        cr.init()
        model, best = cr.output_dir() / "model", cr.output_dir() / "best"
        with multiprocessing.Pool(1) as pool:
            for step in range(cr.load_checkpoint()[0], 4):
                cr.barrier()
                pool.apply(model.write_text, [str(step)])
                pool.apply(best.unlink if step % 2 else best.touch)
                cr.barrier()
                cr.checkpoint(step)
        """,
    )
    job = cluster.run("-n", 2, *drills((0, 1, 1, 0)), script)
    assert (kinds(job), cluster.outputs(job["id"])) == ([("drill", "replace")], {"model": b"3"})


def test_a_job_that_is_resumed_in_mid_step_finds_the_files_of_its_checkpoint(cluster, tmp_path):
    script = write_script(
        tmp_path,
        """
        import closeranks as cr, time
        cr.init()
        history = cr.output_dir() / "history"
        for step in range(cr.load_checkpoint()[0], 4):
            cr.barrier()
            (cr.output_dir() / str(step)).mkdir()
            (cr.output_dir() / str(step) / "model").touch(exist_ok=False)
            history.write_text((history.read_text() if step else "") + str(step))
            if (step, cr.attempt()) == (2, 0):
                print("waiting", flush=True)
                time.sleep(60)
            cr.checkpoint(step)
        """,
    )
    id = cluster.submit("-n", 1, "--retries", 0, script)
    wait_for(lambda: "waiting" in cluster.logs(id))
    cluster.cli("cancel", id)
    cluster.wait(id, "cancelled")
    cluster.cli("resume", id, cwd=tmp_path)
    assert cluster.outputs(id) == {"history": b"0123"} | {f"{step}/model": b"" for step in range(4)}


def test_the_kill_command_costs_no_retry_and_checks_the_rank(cluster, clean, tmp_path):
    id = cluster.submit("-n", 4, "--retries", 0, MIXED, STEPS, tmp_path / "gate")
    cluster.until(id, lambda job: job["version"] == 1)
    assert "ranks are 0 to 3" in cluster.cli("kill", id, 4, code=1).stderr
    cluster.cli("kill", id, 2)
    cluster.until(id, lambda job: job["faults"] and job["faults"][0]["recover_s"])
    (tmp_path / "gate").touch()
    assert kinds(cluster.wait(id)) == [("drill", "replace")]
    assert cluster.outputs(id) == clean(4)


def test_a_drill_that_never_fires_is_reported(cluster):
    done = cluster.cli("run", "-n", 2, *drills((1, 99, 0, 0)), MIXED, 1)
    assert "--kill 1,99,0,0 never fired" in done.stderr
