"""Judges a history, and knows nothing of the cluster: `python -m benchmarks.chaos.check HISTORY`."""

import re
import sys
from collections import Counter, defaultdict
from pathlib import Path
from statistics import median

from benchmarks.chaos import history

ENDED = ("succeeded", "failed", "cancelled")
NO_SPACE = "No space left on device"
MISSING = re.compile("files .* are missing")
WARM_UP_SAMPLES, FEWEST_SAMPLES = 10, 8
GROWTH_SHARE, GROWTH_BYTES = 0.1, 8 << 20


def _sweeps(entries):
    return [it for it in entries["outcome"] if it["kind"] == "sweep"]


def _runs(entries):
    """Each job's and each trial's name, its outcome, and that of its clean run."""
    clean = {it["kind"]: it for it in entries["clean"]}
    for outcome in entries["outcome"]:
        if outcome["kind"] != "sweep":
            yield f"job {outcome['id']} ({outcome['kind']})", outcome, clean[outcome["kind"]]
            continue
        expected = {str(it["params"]): it["ran"] for it in clean["sweep"]["trials"]}
        for trial in outcome["trials"]:
            if trial["ran"] and str(trial["params"]) in expected:
                yield f"job {trial['job']} (trial)", trial["ran"], expected[str(trial["params"])]


def _met_a_full_disk(entries, run):
    return NO_SPACE in run["reason"] and any(it["action"] == "fill" for it in entries["fault"])


def the_run_is_whole(entries):
    for type in ("began", "clean", "fault", "outcome", "left"):
        if not entries[type]:
            yield f"the history has no entry of the type {type}"
    for clean in entries["clean"]:
        for run in clean.get("trials", [clean]):
            if run["state"] != "succeeded" or not run.get("ran", run)["outputs"]:
                yield f"the clean run of {clean['kind']} has no result: {run}"


def every_acknowledged_job_ended(entries):
    def key(entry):
        return "sweep" if entry["kind"] == "sweep" else "job", entry["id"]

    states = {key(it): it["state"] for it in entries["clean"] + entries["outcome"]}
    acknowledged = Counter(map(key, entries["acknowledged"]))
    for (what, id), times in acknowledged.items():
        if (state := states.get((what, id), "lost")) not in (*ENDED, "finished"):
            yield f"{what} {id} is {state}"
        if times > 1:
            yield f"{times} submissions were given {what} {id}"
    for listed in entries["listed"][-1:]:
        seen = {id: state for (what, id), state in states.items() if what == "job"}
        for id, state in sorted(seen.items() ^ set(map(tuple, listed["jobs"]))):
            yield f"job {id} was {state} either when its outcome was taken or in the last list, but not in both"


def only_a_full_disk_failed_a_job(entries):
    for name, run, _ in _runs(entries):
        if run["state"] in ("failed", "cancelled") and not _met_a_full_disk(entries, run):
            yield f"{name} {run['state']}: {run['reason']}"


def the_bytes_equal_the_clean_runs(entries):
    """A file may be absent only where the job says that files went down with a node."""
    for name, run, clean in _runs(entries):
        if run["state"] == "succeeded":
            told = any(map(MISSING.search, run["events"]))
            outputs = {file: digest for file, digest in run["outputs"].items() if not file.startswith("recovered/")}
            for file in sorted(outputs.keys() | clean["outputs"].keys()):
                if file not in outputs:
                    yield from [f"{name} lacks {file}, and does not say so"] * (not told)
                elif outputs[file] != clean["outputs"].get(file):
                    yield f"{name} has a {file} unlike the clean run's"


def each_trial_has_one_result(entries):
    clean = {str(it["params"]): it["value"] for run in entries["clean"] for it in run.get("trials", ())}
    for sweep in _sweeps(entries):
        name, trials = f"sweep {sweep['id']}", sweep["trials"]
        if sorted(str(it["params"]) for it in trials) != sorted(clean):
            yield f"{name} does not have one trial for each point"
        if Counter(it["job"] for it in trials) != Counter(id for id, _ in sweep["jobs"]):
            yield f"{name} does not have one job for each trial"
        for trial in trials:
            right = (trial["state"], trial["value"]) == ("succeeded", clean.get(str(trial["params"])))
            if not right and not (trial["state"] == "failed" and _met_a_full_disk(entries, trial)):
                yield f"{name}: {trial['params']} is {trial['state']} with {trial['value']}. {trial['reason']}"


def nothing_is_left_behind(entries):
    for left in entries["left"]:
        yield from (f"{what}: {', '.join(things)}" for what, things in left["found"].items() if things)


def _growths(entries):
    """The size of each process that lived long enough, in the first and the last quarter after it had warmed up."""
    lives = defaultdict(list)
    for sample in entries["memory"]:
        for process, size in sample["bytes"].items():
            lives[process].append(size)
    for process, life in lives.items():
        if len(sizes := life[WARM_UP_SAMPLES:]) >= FEWEST_SAMPLES:
            yield process, median(sizes[: len(sizes) // 4]), median(sizes[-(len(sizes) // 4) :])


def memory_is_flat(entries):
    for process, first, last in _growths(entries):
        if last - first > GROWTH_SHARE * first + GROWTH_BYTES:
            yield f"{process} grew from {first / 2**20:.0f} to {last / 2**20:.0f} MiB"


def no_part_printed_a_traceback(entries):
    for printed in entries["printed"]:
        endings = re.findall(r"Traceback \(most recent call last\):\n(?: .*\n)*(.*)", printed["text"])
        yield from (f"{times} times: {ending}" for ending, times in Counter(endings).items())


RULES = (
    the_run_is_whole,
    every_acknowledged_job_ended,
    only_a_full_disk_failed_a_job,
    the_bytes_equal_the_clean_runs,
    each_trial_has_one_result,
    nothing_is_left_behind,
    memory_is_flat,
    no_part_printed_a_traceback,
)


def breaches(entries):
    return {rule.__name__.replace("_", " "): list(rule(entries)) for rule in RULES}


def _counted(words):
    return ", ".join(f"{count} {word}" for word, count in sorted(Counter(words).items())) or "none"


def report(path):
    """Prints the verdict, and returns the exit code."""
    entries = history.read(path)
    runs, growths = [run for _, run, _ in _runs(entries)], [last - first for _, first, last in _growths(entries)]
    print("Faults:", _counted(f"{it['action']} {it['target']}" for it in entries["fault"] if it["hit"]))
    print("Jobs and sweeps:", _counted(it["kind"] for it in entries["outcome"]))
    print("With trials:", _counted(run["state"] for run in runs))
    print("Their faults:", _counted(f"{kind} ({action})" for run in runs for kind, action, _ in run["faults"]))
    print("Said that files were missing:", sum(any(map(MISSING.search, run["events"])) for run in runs))
    most = f"; the most that one grew is {max(growths) / 2**20:.1f} MiB" if growths else ""
    print(f"Memory: {len(growths)} processes lived long enough to be judged{most}")
    verdicts = breaches(entries)
    for rule, found in verdicts.items():
        print(f"{'BROKEN' if found else 'held':<7}{rule}", *found[:10], sep="\n         ")
    return int(any(verdicts.values()))


if __name__ == "__main__":
    sys.exit(report(Path(sys.argv[1])))
