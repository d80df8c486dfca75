"""Draining, and degraded machines."""

from dataclasses import replace

import pytest
from core.builders import DIRECTORY, degraded, node, running, waiting
from core.world import World

from controlplane.core.terms import Action, Drain, FaultKind, NodeState


def world_with(job, *nodes):
    world = World(*(nodes or (node("a"), node("b"), node("c", 4))))
    world.submit(job)
    return world


def told(world):
    return [(it.kind, it.action, it.ranks) for it in world.faults]


def asked(world):
    return [rank.number for rank in world.jobs[1].ranks if rank.attempt.leaving_for]


def test_a_gentle_drain_moves_ranks_at_a_checkpoint_into_seats_kept_for_them():
    world = world_with(running(1, "aab", retries=0), node("a"), node("b", 3))
    world.change("a", drain=Drain.GENTLE)
    world.submit(waiting(2, 1))
    assert (world.where(1), asked(world), world.is_running(2)) == ("aab", [0, 1], False)
    world.checkpoint()
    assert (world.where(1), told(world)) == ("bbb", [(FaultKind.DRAIN, Action.REPLACE, (0, 1))])


def test_a_rank_that_reaches_no_checkpoint_in_ten_minutes_is_moved_anyway():
    world = world_with(running(1, "ab"))
    world.change("a", drain=Drain.GENTLE)
    for step_s, nodes in ((599, "ab"), (1, "cb")):
        world.now += step_s
        world.settle()
        assert world.where(1) == nodes


def test_a_forced_drain_moves_ranks_at_once_but_never_the_whole_gang_together():
    world = world_with(running(1, "aa"))
    world.change("a", drain=Drain.FORCED)
    assert "a" not in world.where(1)
    assert told(world) == [(FaultKind.DRAIN, Action.REPLACE, (rank,)) for rank in (0, 1)]


@pytest.mark.parametrize("drain", [Drain.GENTLE, Drain.FORCED])
def test_a_job_of_one_rank_is_drained_by_a_restart(drain):
    world = world_with(running(1, "a", retries=0))
    world.change("a", drain=drain)
    world.checkpoint()
    assert (world.where(1), told(world)) == ("b", [(FaultKind.DRAIN, Action.RESTART, (0,))])


def test_two_nodes_are_drained_one_after_the_other():
    world = world_with(running(1, "aabb"))
    world.change("b", drain=Drain.GENTLE)
    world.change("a", drain=Drain.GENTLE)
    for leaving in ([2, 3], [0, 1]):
        assert asked(world) == leaving
        world.checkpoint()
    assert world.where(1) == "cccc"


def test_a_forced_drain_does_not_wait_behind_a_gentle_one():
    world = world_with(running(1, "aabb"))
    world.change("a", drain=Drain.GENTLE)
    world.change("b", drain=Drain.FORCED)
    assert (world.where(1), asked(world)) == ("aacc", [0, 1])


@pytest.mark.parametrize(("name", "change"), [("a", {"drain": Drain.NO}), ("c", {"state": NodeState.LOST})])
def test_a_move_is_called_off_with_the_drain_or_with_the_seat(name, change):
    world = world_with(running(1, "aabb"))
    world.change("a", drain=Drain.GENTLE)
    world.change(name, **change)
    world.checkpoint()
    assert (world.where(1), world.faults) == ("aabb", [])


@pytest.mark.parametrize(
    ("drain", "shared", "nodes"), [(Drain.GENTLE, True, "a"), (Drain.FORCED, False, "a"), (Drain.FORCED, True, "b")]
)
def test_only_force_moves_a_program_without_the_library_and_only_with_its_files(drain, shared, nodes):
    job = running(1, "a", uses_library=False, directory=DIRECTORY)
    world = world_with(job, node("a", sees={DIRECTORY: True}), node("b", sees={DIRECTORY: shared}))
    world.change("a", drain=drain)
    assert world.where(1) == nodes


@pytest.mark.parametrize(("policy", "nodes"), [("ignore", "ab ab"), ("grace", "ab cb"), ("force", "cb cb")])
def test_each_job_follows_its_policy_on_a_degraded_node(policy, nodes):
    world = world_with(running(1, "ab", on_subhealth=policy))
    world.change("a", conditions=degraded())
    before = world.where(1)
    world.checkpoint()
    assert f"{before} {world.where(1)}" == nodes


def test_nobody_is_moved_from_one_degraded_node_to_another():
    slow = node("a", conditions=degraded())
    assert world_with(running(1, "ab", on_subhealth="force"), slow, replace(slow, name="b")).faults == []


def test_a_rank_leaves_a_degraded_card_for_a_spare_one_on_its_own_full_node():
    world = world_with(running(1, "aa", devices=True, on_subhealth="force"), node("a", 2, cards="XYZ"))
    world.change("a", conditions=degraded("X"))
    assert [seat.devices for seat in world.jobs[1].seats] == [("a/2",), ("a/1",)]


def test_an_elastic_job_that_is_forced_off_a_degraded_node_does_not_restart_onto_it():
    job = running(1, "ab", uses_library=False, directory=DIRECTORY, min_ranks=1, on_subhealth="force")
    world = world_with(job, *(node(name, 1, sees={DIRECTORY: True}) for name in "ab"))
    world.change("a", conditions=degraded())
    assert (world.where(1), len(world.faults)) == ("b", 1)


def test_a_job_of_one_rank_restarts_on_the_healthy_card_that_it_left_for():
    world = world_with(
        running(1, "a", on_subhealth="force"), node("a"), node("b", cards="XY", conditions=degraded("X"))
    )
    world.change("a", conditions=degraded())
    assert ([seat.devices for seat in world.jobs[1].seats], len(world.faults)) == ([("b/1",)], 1)
