"""Hung, slow, or only waiting: with the real thresholds."""

from dataclasses import replace

from core.builders import NOW, advance, attempts, died, fault, running

from closeranks.messages.ending import Ending
from closeranks.messages.node import Demand, Phase
from controlplane.core.steps import Ask, Recovered
from controlplane.core.terms import Action, FaultKind

JOB = running(1, "aab")


def awaited(for_s, idle=False, **policy):
    since = NOW - for_s
    job = attempts(running(1, "aab", **policy), 0, 1, waiting_since=since, silent_since=since)
    return attempts(job, 2, silent_since=since, idle_since=since if idle else None)


def demands(job):
    return {step.rank: step.demand for step in advance(job)}


def obeyed(job, traceback="a stack"):
    for ask in advance(job):
        job = attempts(job, ask.rank, demand=ask.demand, grounds=ask.grounds, traceback=traceback)
    return job


def test_a_process_is_hung_after_three_seconds_stopped_and_explains_all_waiting():
    assert demands(attempts(awaited(900, idle=True), 1, stopped_since=NOW - 2)) == {}
    assert demands(attempts(awaited(900, idle=True), 1, stopped_since=NOW - 3)) == {1: Demand.KILL_HUNG}


def test_an_idle_rank_awaited_for_ten_minutes_is_replaced_with_its_stack():
    assert demands(awaited(599, idle=True)) == {}
    assert demands(awaited(600, idle=True)) == {2: Demand.KILL_HUNG}
    job = obeyed(awaited(600, idle=True))
    assert advance(attempts(job, 2, ending=Ending.HANG)) == []  # its stack is still to come
    blamed = fault(died(job, 2, ending=Ending.HANG))
    assert (blamed.action, blamed.traceback, blamed.began_at) == (Action.REPLACE, "a stack", NOW - 600)
    assert blamed.cause == "idle, and awaited by ranks 0, 1 for 10 min"


def test_a_busy_rank_is_flagged_once_and_cleared_when_it_goes_on():
    assert demands(awaited(600)) == {2: Demand.INSPECT}
    job = obeyed(awaited(600))
    flag = fault(job)
    assert (flag.kind, flag.action, flag.traceback) == (FaultKind.HANG, Action.WAIT, "Rank 2:\na stack")
    job = replace(job, open_faults=(flag,))
    assert advance(job, now=NOW + 86_400) == []
    job = attempts(job, waiting_since=None, silent_since=None)
    assert advance(job) == [Ask(2, Demand.RUN)]
    assert advance(obeyed(job)) == [Recovered(flag.id, NOW)]


def test_a_rank_that_gives_no_stack_is_flagged_all_the_same():
    job = obeyed(awaited(600), traceback="")
    assert advance(job, now=NOW + 29) == []
    assert fault(job, now=NOW + 30).ranks == (2,)


def test_a_busy_rank_is_replaced_only_past_the_hang_timeout():
    assert demands(awaited(3599, hang_timeout_s=3600)) == {2: Demand.INSPECT}
    assert demands(awaited(3600, hang_timeout_s=3600)) == {2: Demand.KILL_HUNG}
    assert demands(awaited(20, hang_timeout_s=20)) == {2: Demand.KILL_HUNG}


def test_a_silent_job_is_flagged_with_all_stacks_and_ended_only_past_the_hang_timeout():
    silent = attempts(running(1, "aab", uses_library=False, hang_timeout_s=900), silent_since=NOW - 600)
    assert demands(attempts(silent, 1, silent_since=NOW - 599)) == {}
    assert fault(obeyed(silent)).traceback.count("a stack") == 3
    assert set(demands(attempts(silent, silent_since=NOW - 900)).values()) == {Demand.KILL_HUNG}


def test_ranks_that_all_wait_for_each_other_are_flagged():
    assert set(demands(attempts(JOB, waiting_since=NOW - 600, silent_since=NOW - 600)).values()) == {Demand.INSPECT}


def test_finished_ranks_await_nobody():
    assert demands(attempts(awaited(900, idle=True, hang_timeout_s=10), 0, 1, phase=Phase.FINISHED)) == {}


def test_a_rank_that_has_exited_does_not_hide_a_hang_among_the_rest():
    job = died(awaited(600, idle=True, released=True), 0, ending=Ending.CLEAN)
    assert demands(job) == {2: Demand.KILL_HUNG}


def test_nobody_is_hung_while_a_rank_is_missing():
    assert demands(attempts(awaited(900, idle=True), 0, phase=Phase.ORDERED)) == {}


def test_a_replacement_is_not_hung_while_it_replays_but_is_when_it_stalls():
    job = replace(awaited(900, hang_timeout_s=60), open_faults=(fault(died(JOB, 2)),))
    job = attempts(job, 2, phase=Phase.RESTORING, started_at=NOW - 899, level_at=None)
    assert demands(attempts(job, 2, silent_since=NOW - 5)) == {}
    assert demands(attempts(job, 2, silent_since=NOW - 60)) == {2: Demand.KILL_HUNG}


def test_a_wait_that_one_node_has_yet_to_report_as_over_condemns_nobody():
    job = attempts(awaited(900, hang_timeout_s=60), 1, 2, waiting_since=None, silent_since=None)
    job = attempts(job, 2, started_at=NOW - 100, level_at=NOW)
    assert demands(job) == {}
    assert demands(attempts(job, 1, 2, phase=Phase.FINISHED)) == {}
