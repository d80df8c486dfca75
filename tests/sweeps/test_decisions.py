"""The pure decisions of a running sweep."""

import math
import statistics

import pytest

from controlplane.core.sweeps import changes, spec, tpe, walking
from controlplane.core.sweeps.keys import encode
from controlplane.core.sweeps.progress import Probation, Tally, TrialState
from controlplane.core.sweeps.table import Row, Table


def read(text):
    return spec.read("program: train.py\nmetric: {name: loss}\n" + text)


def walk(found, known, wanted=7):
    tallies = {name: Tally(it.most_points) for name, it in found.contexts.items()}
    for point in known.values():
        tallies[point.context].points += 1
    new = []
    while walking.next_context(tallies) is not None:
        points = walking.new_points(found, 0, tallies, wanted, lambda keys: {it for it in keys if it in known})
        assert len(points) <= wanted
        known.update((it.key, it) for it in points)
        new += points
    return new, tallies


@pytest.mark.parametrize("method", ["grid", "random"])
def test_a_widened_space_gets_exactly_its_new_points(method):
    text, known = f"method: {method}\ncontexts: {{p: , q: }}\nparameters: {{a: {{min: 1, max: 40}}, b: %s}}", {}
    assert len(walk(read(text % "{values: [1, 2]}"), known)[0]) == 160
    new, _ = walk(read(text % "{values: [2, 3, 1]}"), known)
    expected = [(context, a, 3) for context in "pq" for a in range(1, 41)]
    assert sorted((it.context, it.params["a"], it.params["b"]) for it in new) == expected


def test_points_that_have_been_run_are_passed_over_many_at_a_time():
    found, known, looks = read("parameters: {a: {min: 1, max: 5001}}"), {}, 1
    walk(read("parameters: {a: {min: 1, max: 5000}}"), known, 500)
    tallies = {"": Tally(5001, points=5000)}
    while not walking.new_points(found, 0, tallies, 1, lambda keys: {it for it in keys if it in known}):
        looks += 1
    assert looks < 20


def test_a_random_search_gives_up_on_values_that_never_come():
    new, tallies = walk(read("method: random\nparameters: {a: {values: [1, 2], probabilities: [1, 1e-12]}}"), {})
    assert [it.params for it in new] == [{"a": 1}] and tallies[""].exhausted


def test_hyperband_lets_the_best_third_go_on():
    lenient, strict = (
        read(f"repeats: 1\nearly_terminate: {{type: hyperband, min_iter: 3, strict: {it}}}").hyperband
        for it in (False, True)
    )
    assert lenient.bands[:3] == (3, 9, 27)
    thresholds = lenient.thresholds([[score] for score in (1, 2, 3, 4, 5, 6, 7, math.inf)] + [[0, 0.5]])
    assert thresholds[:3] == [3, 0.5, math.inf]
    assert [lenient.stops([it], it, thresholds) for it in (3, 4, math.inf)] == [False, True, True]
    assert not lenient.stops([], 99, thresholds)
    assert (lenient.stops([7], 1, thresholds), strict.stops([7], 1, thresholds)) == (False, True)


def test_quick_failures_pause_nothing_while_one_of_the_first_trials_still_runs():
    probation = Probation()
    for job in range(20):
        probation.watch(job)
    for job in range(1, 20):
        probation.hear(job, TrialState.FAILED, "Out of memory.")
    assert probation.verdict(more_to_come=True) is None
    probation.hear(0, TrialState.FAILED, "Another cause.")
    assert probation.verdict(more_to_come=True).endswith("Job 1: Out of memory.")


def test_only_code_and_the_settings_that_were_there_count_as_a_change():
    def changed(before, now):
        def files_of(code):
            found = {name: changes.code_file(name, False, text.encode) for name, text in snapshots[code].items()}
            return {name: it for name, it in found.items() if it}

        snapshots = {"before": before, "now": now}
        return sorted(changes.between(*(changes.Fingerprint({}, code, {}) for code in snapshots), files_of))

    sweep = "program: a.py\nparameters: {}\n"
    before = {"a.py": "1", "b.py": "1", "config.yaml": "1", "other-sweep.yaml": sweep, "out.log": "1", "r.csv": "1"}
    litter = {"other-sweep.yaml": sweep + "seed: 1", "out.log": "2", "r.csv": "2", "result.json": "", "best.pt": ""}
    assert changed(before, before | litter) == []
    edited = {"a.py": "2", "config.yaml": "2", "c.py": "1"}
    assert changed(before, edited) == ["a.py", "b.py", "c.py", "config.yaml"]


def test_the_table_keeps_text_as_text_and_every_column_its_own_name():
    found = read("parameters: {state: {value: 1}, loss: {value: 1}, '@': {parameters: {n: {value: 1}}}}")
    table, params = Table(found, ["job", "loss"]), '{"state": " =A1", "loss": -1, "@": {"n": "a,\\"b\\n"}}'
    assert table.header() == b"context,'@.n,loss,parameters.state,repeat,state,metrics.loss,metrics.job,job,reason\r\n"
    line = table.lines([Row("-x", params, 0, "failed", '{"loss": -2.5}', 7, "+why\nmore")])
    assert line == b'\'-x,"a,""b\n",-1,\' =A1,0,failed,-2.5,,7,\'+why\r\n'


def search(space, function, seed, budget):
    history = []
    for number in range(budget):
        name = f"{seed} {number}"
        point = space.draw(name) if number < tpe.STARTUP_TRIALS else tpe.suggest(space, history, name)
        history.append(tpe.Past(point, *function(point), 1))
    return history


def test_bayes_closes_in_on_the_best_point():
    space = (
        read("method: bayes\nparameters: {x: {min: 1e-8, max: 1, distribution: log_uniform_values}}").contexts[""].space
    )
    history = search(space, lambda it: (TrialState.SUCCEEDED, abs(math.log10(it["x"]) + 6)), 0, 40)
    drawn = [abs(math.log10(space.draw(str(seed))["x"]) + 6) for seed in range(200)]
    assert statistics.median(it.score for it in history[20:]) < statistics.median(drawn) / 2


def test_bayes_takes_every_kind_of_parameter_and_every_kind_of_ending():
    space = (
        read("""
method: bayes
parameters:
  constant: {value: [1]}
  group: {parameters: {choice: {values: [1, true, {a: 1}]}, whole: {min: -3, max: 3}}}
  fixed: {min: 0.5, max: 0.5}
  stepped: {distribution: q_log_uniform_values, min: 0.1, max: 100, q: 8}
  normal: {distribution: q_log_normal, mu: 0, sigma: 3}
  beta: {distribution: beta, a: 0.1, b: 0.1}
""")
        .contexts[""]
        .space
    )
    endings = [(state, math.inf) for state in ("failed", "diverged", "running")] + [("succeeded", 1), ("stopped", 2)]
    endings = iter([(TrialState(state), score) for state, score in endings] * 4)
    points = [it.params for it in search(space, lambda _: next(endings), 0, 20)]
    assert all(map(space.holds, points)) and len(set(map(encode, points))) == 20
