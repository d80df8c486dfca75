"""The order of the queue, backfill, pre-emption and elastic jobs."""

import random
from dataclasses import replace

import pytest
from core.builders import attempts, node, reason, restarting, running, schedule, waiting, where
from core.world import World

from closeranks.messages.job import Place
from closeranks.messages.node import Demand
from controlplane.core.placement import Request
from controlplane.core.steps import Ask, Launch
from controlplane.core.terms import Action, JobState, NodeState, Policy


def launched(plan):
    return sorted(id for id, steps in plan.items() if isinstance(steps[0], Launch))


def test_a_job_gets_all_its_ranks_or_none():
    plan = schedule([running(1, "a"), waiting(2, 4), waiting(3, 5)], node("a"), node("b"))
    assert reason(plan[2]) == "Waiting for other jobs to end: the job needs 4 slots, but only 3 are free."
    assert reason(plan[3]) == "Waiting for nodes: the job needs 5 slots, but only 3 are free."
    assert reason(schedule([waiting(1, 1)])[1]) == "Waiting for nodes: no node is available."


def test_restarts_go_first_then_priority_then_age():
    jobs = [waiting(1, 1), waiting(2, 1), waiting(3, 1, priority=1), restarting(running(4, "a", priority=-1))]
    assert [launched(schedule(jobs, node("a", slots))) for slots in (1, 2, 3)] == [[4], [3, 4], [1, 3, 4]]


def test_the_user_who_holds_least_goes_first_as_holdings_change():
    jobs = [running(1, "aa", owner=1), *(waiting(id, 1, owner=1 + (id > 3)) for id in range(2, 8))]
    assert launched(schedule(jobs, node("a", 5))) == [2, 4, 5]


def test_four_jobs_may_pass_the_head_and_a_hopeless_job_holds_up_nobody():
    jobs = [running(1, "a"), waiting(2, 99), waiting(3, 9), *(waiting(id, 1) for id in range(4, 9)), waiting(9, 99)]
    plan = schedule(jobs, node("a", 9))
    assert launched(plan) == [4, 5, 6, 7]
    assert reason(plan[8]) == "Waiting for job 3, which is ahead in the queue."
    assert reason(plan[9]).startswith("Waiting for nodes: the job needs 99 slots")


def test_the_head_keeps_only_nodes_that_it_can_use():
    jobs = [running(1, "a", devices=True), waiting(2, 2, devices_per_rank=1, overtaken=4), waiting(3, 1)]
    assert where(schedule(jobs, node("a", cards="XY"), node("b"))[3]) == "b"


def test_a_job_that_waits_for_a_device_in_foreign_use_holds_up_nobody():
    plan = schedule([waiting(1, 2, overtaken=4), waiting(2, 1)], node("a", cards="XY", busy_devices=frozenset({"a/0"})))
    assert launched(plan) == [2]
    assert reason(plan[1]).startswith("Waiting for nodes")


def test_a_job_waits_for_the_files_that_it_needs():
    data = Place("/data")
    job = waiting(1, 1, needs=(data,))
    assert "which of its files" in reason(schedule([job], node("a"))[1])
    assert "/data is not on a" in reason(schedule([job], node("a", sees={data: False}))[1])
    assert where(schedule([job], node("a", sees={data: False}), node("b", sees={data: True}))[1]) == "b"


def test_a_job_prefers_its_python_and_does_without_where_no_node_has_it():
    python = Place("/env/bin/python")
    for has, name in ((True, "b"), (False, "a")):
        plan = schedule([waiting(1, 1, python=python)], node("a", sees={python: False}), node("b", sees={python: has}))
        assert (where(plan[1]), plan[1][0].python_needed) == (name, has)


def test_a_job_that_can_never_be_placed_fails_alone():
    job = replace(waiting(1, 1), policy=Policy(Request((1,), "rankfile", layout="rank 0=a slot=99")))
    plan = schedule([job, waiting(2, 1)], node("a"))
    assert (plan[1][0].outcome, launched(plan)) == (JobState.FAILED, [2])


LARGE = {
    "plain": waiting(50, 8),
    "pinned": restarting(running(50, "aaaabbbb", uses_library=False), JobState.QUEUED),
    "pinned and restarting": restarting(running(50, "aaaabbbb", uses_library=False)),
    "with devices": waiting(50, 4, devices_per_rank=2),
    "stretched": waiting(50, 20, devices_per_rank=0),
    "of the user who holds most": waiting(50, 6, owner=9),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", LARGE)
def test_a_stream_of_small_jobs_cannot_starve_a_large_one(kind, seed):
    rng, world = random.Random(seed), World(*(node(name, 4, cards="WXYZ", stretches=True) for name in "ab"))
    if LARGE[kind].owner:
        world.submit(waiting(0, 2, owner=9))  # which never ends
    world.submit(*(waiting(id, 1) for id in range(1, 9)))
    world.submit(LARGE[kind])
    for id in range(51, 111, 2):
        world.submit(*(waiting(id + n, rng.randint(1, 2), owner=rng.randrange(5)) for n in range(2)))
        world.finish(rng.choice([id for id in world.jobs if id and world.is_running(id)]))
        if world.is_running(50):
            return
    pytest.fail(world.jobs[50].reason)


def holders(*sizes, priorities=(0, 0, 0, 0, 0)):
    return [
        running(n + 1, "a" * size, first_node_rank=sum(sizes[:n]), preemptible=True, priority=priorities[n])
        for n, size in enumerate(sizes)
    ]


def victims(jobs, size, priority=5):
    plan = schedule([*jobs, waiting(99, size, priority=priority)], node("a", sum(len(it.ranks) for it in jobs)))
    return sorted(id for id, steps in plan.items() if isinstance(steps[0], Ask))


@pytest.mark.parametrize(("size", "chosen"), [(1, [4]), (3, [1]), (5, [1, 4]), (7, [1, 2, 3, 4]), (8, [])])
def test_preemption_picks_few_victims_and_no_larger_than_needed(size, chosen):
    assert victims(holders(4, 1, 1, 1), size) == chosen


def test_the_lowest_priority_gives_way_first_unless_its_going_is_needless():
    assert victims(holders(2, 2, priorities=(0, 1)), 2) == [1]
    assert victims(holders(1, 2, priorities=(0, 1)), 2) == [2]


def test_no_job_gives_way_to_its_equal_or_unless_it_is_preemptible():
    assert victims(holders(2), 2, priority=0) == []
    assert victims([running(1, "aa")], 2) == []


def test_no_job_gives_way_where_an_ending_one_leaves_enough():
    assert victims([*holders(2), replace(running(2, "aa", first_node_rank=2), state=JobState.STOPPING)], 2) == []


def test_no_job_gives_way_in_vain_for_a_device_in_foreign_use():
    jobs = [running(1, "a", devices=True, preemptible=True), waiting(2, 2, priority=1)]
    assert 1 not in schedule(jobs, node("a", cards="XY", busy_devices=frozenset({"a/1"})))


def test_a_victim_leaves_at_a_checkpoint_once_and_returns_after_the_urgent_job():
    world = World(node("a", 4))
    world.submit(*holders(2, 2), waiting(3, 4, priority=1, preemptible=True))
    assert (world.faults, world.is_running(3)) == ([], False)
    world.checkpoint()
    world.checkpoint()
    assert ([it.action for it in world.faults], world.where(3)) == ([Action.REQUEUE] * 2, "aaaa")
    world.finish(3)
    assert (world.where(1), world.where(2), len(world.faults)) == ("aa", "aa", 2)


def test_a_victim_does_not_take_its_slots_back_while_the_urgent_job_waits():
    [victim] = holders(2)
    jobs = [restarting(victim, JobState.QUEUED), running(2, "a", first_node_rank=2), waiting(3, 3, priority=1)]
    assert reason(schedule(jobs, node("a", 3))[1]) == "Waiting for job 3, which is ahead in the queue."


def test_a_program_without_the_library_gives_way_at_once():
    world = World(node("a"))
    world.submit(running(1, "aa", uses_library=False, preemptible=True), waiting(2, 1, priority=1))
    assert (world.is_running(1), world.is_running(2)) == (False, True)


def test_preemption_is_called_off_when_the_urgent_job_has_gone():
    [job] = holders(2)
    [ask] = schedule([job, waiting(2, 1, priority=1)], node("a"))[1]
    assert schedule([attempts(job, 0, demand=ask.demand, grounds=ask.grounds)], node("a")) == {1: [Ask(0, Demand.RUN)]}


def test_an_elastic_job_starts_with_as_many_ranks_as_fit():
    job = waiting(1, 6, min_ranks=2)
    assert [where(schedule([job], node("a", slots))[1]) for slots in (2, 5, 9)] == ["aa", "aaaaa", "aaaaaa"]
    assert "needs 2 slots" in reason(schedule([job], node("a", 1))[1])
    assert where(schedule([waiting(1, 6, "ppr:2:node", min_ranks=2)], node("a", 4), node("b", 4))[1]) == "aabb"


@pytest.mark.parametrize(("least", "local", "size"), [(2, False, 2), (3, False, 3), (2, True, 3)])
def test_an_elastic_job_shrinks_only_without_local_state_and_not_below_its_least(least, local, size):
    world = World(node("a"), node("b", 1))
    world.submit(waiting(1, 8, min_ranks=least, uses_library=True, has_local_state=local))
    world.change("b", state=NodeState.LOST)
    job = world.jobs[1]
    assert (len(job.ranks), world.where(1)) == (size, "aa")
    assert ("a slot for rank 2" in job.reason, bool(job.open_faults)) == (size == 3, size == 3)
