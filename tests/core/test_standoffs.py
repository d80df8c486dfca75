"""Jobs that lose ranks together, on a cluster that is then too small for them all."""

from core.builders import NOW, node, running
from core.world import World

from controlplane.core.standoffs import PATIENCE_S
from controlplane.core.terms import Action, JobState, NodeState


def after_losing_a_node(*priorities):
    world = World(*(node(name, slots=len(priorities)) for name in "abc"))
    world.submit(*(running(id, "abc", first_node_rank=id, priority=it) for id, it in enumerate(priorities)))
    world.change("c", state=NodeState.LOST, since=NOW)
    return world


def later(world):
    world.now += PATIENCE_S
    world.settle()
    return {id: len(job.seats) for id, job in world.jobs.items()}


def test_both_keep_their_ranks_while_the_node_may_come_back():
    world = after_losing_a_node(0, 0)
    assert [len(job.seats) for job in world.jobs.values()] == [2, 2]
    world.change("c", state=NodeState.ONLINE)
    assert later(world) == {0: 3, 1: 3}
    assert {fault.action for fault in world.faults} == {Action.REPLACE}


def test_the_younger_goes_back_to_the_queue_and_runs_after_the_older():
    world = after_losing_a_node(0, 0)
    assert later(world) == {0: 3, 1: 0}
    assert world.jobs[1].state is JobState.QUEUED
    world.finish(0)
    assert world.is_running(1)


def test_the_less_urgent_gives_way_and_no_more_than_are_needed():
    assert later(after_losing_a_node(0, 1, 1)) == {0: 0, 1: 3, 2: 3}
