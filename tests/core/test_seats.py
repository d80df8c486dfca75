"""Where replacements and restarting gangs go, and which devices they get."""

from dataclasses import replace

import pytest
from core.builders import (
    DIRECTORY,
    broken,
    degraded,
    node,
    reason,
    restarting,
    running,
    schedule,
    unseated,
    waiting,
    where,
)
from core.world import World

from controlplane.core.devices import visible_devices
from controlplane.core.terms import Action, Drain, FaultKind, FaultView, NodeState

LOST = node("a", state=NodeState.LOST)
MOVING = unseated(running(1, "ab"), 0)
TWICE = (FaultView(FaultKind.SIGNAL, "SIGSEGV", Action.REPLACE, "", (0,), 0, "a"),) * 2
SEES, BLIND = {"sees": {DIRECTORY: True}}, {"sees": {DIRECTORY: False}}
PLAIN = restarting(running(1, "ab", uses_library=False, directory=DIRECTORY))


def start(job, *nodes):
    [step] = schedule([job], *nodes)[job.id]
    return step


def test_a_replacement_prefers_like_hardware_even_if_degraded_and_remarks_on_none():
    others = LOST, node("b", 1), node("c", 9, "arm")
    like = start(MOVING, *others, node("d", conditions=degraded()))
    assert (like.seat.node, like.remark) == ("d", "")
    assert "results may differ on c" in start(MOVING, *others).remark


def test_a_rank_that_keeps_dying_is_tried_elsewhere_if_there_is_an_elsewhere():
    job = replace(MOVING, strikes=TWICE)
    assert start(job, node("a", 9), node("b")).seat.node == "b"
    assert start(job, node("a"), node("b", 1)).seat.node == "a"
    assert where([start(restarting(running(1, "a", strikes=TWICE)), node("a"), node("b"))]) == "b"


def test_a_rank_that_found_a_full_disk_is_tried_elsewhere_at_once():
    once, full = TWICE[:1], (replace(TWICE[0], kind=FaultKind.DISK),)
    assert start(replace(MOVING, strikes=once), node("a", 9), node("b")).seat.node == "a"
    assert start(replace(MOVING, strikes=full), node("a", 9), node("b")).seat.node == "b"


def test_a_restarting_gang_stays_put_or_else_prefers_like_hardware():
    job = restarting(running(1, "ab"))
    assert where([start(job, node("c"), node("a"), node("b"))]) == "ab"
    assert where([start(job, node("c", 2, "arm"), LOST, node("b"))]) == "bb"


def test_a_replacement_goes_before_the_queue_and_says_what_it_waits_for():
    plan = schedule([MOVING, waiting(2, 1, priority=9)], LOST, node("b"))
    assert plan[1][0].seat.placed[:2] == (0, "b")
    assert "other jobs to end" in reason(plan[2])
    assert start(MOVING, LOST, node("b", 1)).reason == "Waiting for a slot for rank 0: a is lost."


def test_a_rank_that_returns_to_its_node_takes_no_number_that_another_has_taken_since():
    job = unseated(running(1, "ba"), 0, 1)
    first, second = schedule([job], node("a"), node("b", state=NodeState.LOST))[1]
    assert [(it.seat.placed.local_rank, it.seat.placed.node_rank) for it in (first, second)] == [(0, 0), (1, 1)]
    [back] = schedule([MOVING, running(2, "a")], node("a"), node("b", 1))[1]
    assert (back.seat.placed.local_rank, back.seat.placed.node_rank) == (0, 1)


def test_oversubscribed_replacements_spread_over_the_nodes():
    job = unseated(running(1, "aaaabc", map_by="slot:oversubscribe"), 0, 1, 2, 3)
    assert sorted(it.seat.node for it in schedule([job], LOST, node("b", 1), node("c", 1))[1]) == list("bbcc")


@pytest.mark.parametrize("gone", [LOST, replace(LOST, **SEES)])
def test_a_program_without_the_library_moves_if_its_directory_is_shared(gone):
    assert where([start(PLAIN, gone, node("b", **SEES))]) == "bb"
    assert where([start(PLAIN, gone, node("c", **BLIND), node("b", 1, **SEES), node("d", **SEES))]) == "bd"


@pytest.mark.parametrize(("a", "b", "c"), [({}, BLIND, BLIND), (BLIND, SEES, SEES), ({}, SEES, BLIND), ({}, {}, {})])
def test_it_waits_for_its_nodes_and_says_why_if_its_directory_is_not_shared(a, b, c):
    said = start(replace(PLAIN, ran_in_copy=True), replace(LOST, **a), node("b", **b), node("c", **c)).reason
    assert said == "Waiting for nodes: a is lost, and the program's own files are on the nodes where it ran."


def test_a_gang_waits_for_a_node_of_its_own_that_is_starting():
    assert "a is starting" in start(restarting(running(1, "ab")), node("a", state=NodeState.JOINING), node("b")).reason


def test_it_has_no_files_to_stay_with_only_if_it_has_never_started():
    job = replace(
        PLAIN,
        ran_in_copy=True,
        ranks=tuple(replace(it, attempt=replace(it.attempt, started_at=None)) for it in PLAIN.ranks),
    )
    assert where([start(job, LOST, node("b", **BLIND))]) == "bb"
    assert "own files" in start(replace(job, generation=1), LOST, node("b", **BLIND)).reason


def test_ranks_get_devices_that_are_neither_busy_nor_broken_and_degraded_ones_last():
    gpus = node("a", 9, cards="VWXYZ", busy_devices=frozenset({"a/0"}), conditions=broken("W") + degraded("X"))
    assert [seat.devices for seat in start(waiting(1, 3), gpus).seats] == [("a/3",), ("a/4",), ("a/2",)]
    assert start(waiting(1, 1, devices_per_rank=2), gpus).seats[0].devices == ("a/3", "a/4")
    assert {seat.devices for seat in start(waiting(1, 9, devices_per_rank=0), gpus).seats} == {()}
    assert "3 are free" in start(waiting(1, 4), gpus).reason


def test_a_dead_ranks_own_device_may_show_as_busy_but_not_after_a_wait_in_the_queue():
    gpus, job = node("a", cards="XY", busy_devices=frozenset({"a/0"})), running(1, "a", devices=True)
    assert start(restarting(job), gpus).seats[0].devices == ("a/0",)
    assert start(restarting(job, waiting(1, 1).state), gpus).seats[0].devices == ("a/1",)


@pytest.mark.parametrize("index", range(3))
def test_the_ranks_hit_agree_with_ascends_formula_on_even_nodes_ranked_by_slot(index):
    world = World(*(node(name, 4, cards="WXYZ") for name in "abc"))
    world.submit(waiting(1, 12, "slot", uses_library=True))
    world.change("abc"[index], conditions=broken())
    assert [it.ranks for it in world.faults] == [tuple(range(index * 4, (index + 1) * 4))]


def test_a_ranks_local_rank_is_the_place_of_its_own_device_after_every_move():
    world = World(node("a", 4, cards="WXYZ"), node("b", 4, cards="WXYZ"))
    world.submit(waiting(1, 5, uses_library=True))
    for name, cards in (("a", "W"), ("a", "WY"), ("b", "W")):
        world.change(name, conditions=sum(map(broken, cards), ()))
        seats = world.jobs[1].seats
        assert len(seats) == 5
        for seat in seats:
            held = {it.placed.local_rank: it.devices for it in seats if it.node == seat.node}
            shown = visible_devices(world.nodes[seat.node].machine.devices, held)["VISIBLE"].split(",")
            assert (f"{seat.node}/{shown[seat.placed.local_rank]}",) == seat.devices
            assert len(shown) == len(set(shown))
    assert len(world.faults) == 3


def test_a_job_without_devices_is_shown_none():
    assert visible_devices(node("a", cards="XY").machine.devices, {0: (), 1: ()}) == {"VISIBLE": ""}


def test_threads_are_the_nodes_cores_over_the_jobs_ranks_there():
    assert start(waiting(1, 4), node("a", 3), node("b")).threads == (2, 2, 2, 8)


@pytest.mark.parametrize(
    "state", [{"quarantined": True}, {"drain": Drain.GENTLE}, {"conditions": broken()}, {"conditions": degraded()}]
)
def test_new_work_avoids_an_ailing_node_and_takes_only_a_degraded_one_at_need(state):
    nodes = node("a", **state), node("b")
    assert where([start(waiting(1, 2), *nodes)]) == "bb"
    if state.get("conditions") == degraded():
        assert where([start(waiting(1, 3), *nodes)]) == "bba"
    else:
        assert "; a is " in start(waiting(1, 3), *nodes).reason
