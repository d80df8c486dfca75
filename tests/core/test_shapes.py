"""Jobs that ask for nodes and ranks on each."""

from dataclasses import replace

import pytest
from core.builders import attempts, died, fault, node, reason, running, schedule, waiting, where
from core.world import World

from closeranks.messages.ending import Ending
from controlplane.core.terms import Action, NodeState, Shape


def shaped(id, *shape, **fields):
    return waiting(id, 0, shape=Shape(*shape), **fields)


def test_a_nodes_ranks_are_never_spread_over_nodes_with_less_room():
    assert where(schedule([shaped(1, 1, 1, 3)], node("a", 2), node("b", 2), node("c", 4))[1]) == "ccc"
    assert "needs 1 node with room for 3 ranks" in reason(schedule([shaped(1, 1, 1, 3)], node("a"), node("b"))[1])
    assert where(schedule([shaped(1, 1, 1, 3)], node("a", stretches=True), node("b", stretches=True))[1]) == "aaa"


@pytest.mark.parametrize(("word", "seats"), [("gpu", "aabbb"), ("cpu", "aaaabbbbc"), ("auto", "aabbbc")])
def test_a_word_is_counted_on_each_node(word, seats):
    nodes = node("a", 4, cards="xy"), node("b", 4, cards="pqr"), node("c", 1)
    assert where(schedule([shaped(1, 1, 3, word)], *nodes)[1]) == seats


@pytest.mark.parametrize("per_node", ["gpu", 3])
def test_a_job_that_takes_all_of_a_nodes_gpus_waits_for_them_all_and_keeps_them_through_a_restart(per_node):
    world = World(node("a", 8, cards="xy"))
    world.submit(waiting(1, 1), shaped(2, 1, 1, per_node))
    assert not world.is_running(2)
    world.finish(1)
    devices = [seat.devices for seat in world.jobs[2].seats]
    assert devices == [("a/0",), ("a/1",), ()][: 2 if per_node == "gpu" else 3]
    world.submit(died(world.jobs[2], 0))
    assert [seat.devices for seat in world.jobs[2].seats] == devices


def test_a_range_of_nodes_shrinks_by_whole_nodes():
    world = World(node("a"), node("b"), node("c"))
    world.submit(shaped(1, 2, 3, 2, uses_library=True))
    assert world.where(1) == "aabbcc"
    world.change("b", state=NodeState.LOST)
    assert world.where(1) == "aacc"


def test_threads_are_one_each_on_a_shared_node_and_all_on_a_node_of_ones_own():
    assert [schedule([shaped(1, 1, 1, each)], node("a"))[1][0].threads for each in (1, 2)] == [(8,), (1, 1)]


def test_exact_retries_are_not_cut_short_by_a_repeated_exception():
    job = attempts(running(1, "aa", uses_library=False), 0, ending=Ending.EXCEPTION, cause="ValueError")
    job = replace(job, strikes=(fault(job),))
    assert fault(job).action is Action.FAIL
    assert fault(replace(job, policy=replace(job.policy, retries_are_exact=True))).action is Action.RESTART
