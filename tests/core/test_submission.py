"""What is refused at the door."""

from dataclasses import replace

import pytest

from closeranks.messages.job import App, AppKind, Drill, Input, Place, Program
from controlplane.core.placement import Request
from controlplane.core.submission import Invalid, accept, needs
from controlplane.core.terms import Policy

PROGRAM, POLICY = Program([App(AppKind.EXECUTABLE, "true")]), Policy(Request((2,)))


@pytest.mark.parametrize(
    ("program", "policy", "problem"),
    [
        ({}, {"placement": Request((1, 1))}, "counts of ranks"),
        ({}, {"placement": Request((10_001,))}, "at most 10,000 ranks"),
        ({}, {"placement": Request((2,), "sideways")}, "sideways"),
        ({}, {"min_ranks": 3}, "MIN from 1 to MAX"),
        ({}, {"min_ranks": 1, "placement": Request((2,), "seq", layout="a\nb\n")}, "places every rank"),
        ({}, {"retries": -1}, "--retries"),
        ({}, {"hang_timeout_s": float("nan")}, "--hang-timeout"),
        ({}, {"hang_timeout_s": 0}, "more than 0"),
        ({}, {"priority": 2**31}, "--priority"),
        ({"drills": [Drill(2, 0, 0, 0)]}, {}, "ranks are 0 to 1"),
        ({"needs": ["/data/../etc"]}, {}, "plain absolute path"),
        ({"code": "0" * 64, "apps": [App(AppKind.SCRIPT, "../train.py")]}, {}, "inside the job's code"),
        ({"env": {"CLOSERANKS_RANK": "0"}}, {}, "--env cannot set"),
        ({"env": {"NAME": "\0"}}, {}, "NUL"),
    ],
)
def test_an_unsound_job_is_refused_with_the_reason(program, policy, problem):
    with pytest.raises(Invalid, match=problem):
        accept(replace(PROGRAM, **program), replace(POLICY, **policy))


def test_only_built_ins_take_no_device_by_default():
    assert accept(PROGRAM, POLICY).devices_per_rank is None
    assert accept(Program([App(AppKind.BUILT_IN, "kmeans")]), POLICY).devices_per_rank == 0


def test_a_job_needs_its_paths_the_inputs_not_uploaded_and_a_python_that_it_named():
    inputs = [Input(Place("/small"), "0" * 64), Input(Place("/large"))]
    program = replace(PROGRAM, needs=["/data"], inputs=inputs, python="/python", python_required=True)
    assert [place.path for place in needs(program)] == ["/data", "/large", "/python"]
