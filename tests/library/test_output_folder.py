import contextlib
import fcntl
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import ROOT
from hypothesis import example, given, settings
from hypothesis import strategies as st

from closeranks.runtime.outputs.folder import OutputFolder


class Attempt(OutputFolder):
    """Is told of each open by hand, since an audit hook could never be removed."""

    def __init__(self, folder):
        self.notices, self.files = [], []
        super().__init__(folder, self.notices.append)
        self.path.mkdir(exist_ok=True)

    def open(self, name, mode, line=None):
        self._on_event("open", (self.path / name, mode, os.O_APPEND if mode == "a" else os.O_TRUNC))
        self.files.append(file := (self.path / name).open(mode))
        if line is not None:
            print(line, file=file)
        return file

    def mark(self, version, stored=0):
        super().mark(version, version - 1, stored)

    def die(self):
        """What is in a buffer is lost."""
        with open(os.devnull, "w") as nowhere:  # noqa: PTH123
            for file in self.files:
                with contextlib.suppress(ValueError):
                    os.dup2(nowhere.fileno(), file.fileno())
                file.close()


@settings(max_examples=40, deadline=None)
@given(st.lists(st.tuples(st.sampled_from([None, *range(7)]), st.floats(0, 1)), max_size=6))
@example([(3, 1), (None, 1), (2, 1), (0, 0.5)])
@example([(0, 1), (2, 1)])
def test_files_hold_each_step_once_however_far_each_attempt_goes_back(tmp_path_factory, attempts):
    folder, version = tmp_path_factory.mktemp("rank"), 0
    for steps, share_kept in [*attempts, (5, 1)]:
        attempt, version = Attempt(folder), int(version * share_kept)
        attempt.begin(version)
        attempt.open("headed", "w", "header").close()
        held = [attempt.open("setup", "w", "header")]
        if steps is not None:  # or it dies in the setup
            attempt.on_load()
            if version:
                attempt.end_setup(version)
            held.append(attempt.open("loaded", "w", "header"))
            for step in range(version, version + steps + 1):
                for file in held:
                    print(f"{step}a", file=file)
                attempt.mark_first_call(step)
                for file in held:
                    print(f"{step}b", file=file)
                for name in ("each", "headed", "late")[: 2 + (step >= 3)]:
                    attempt.open(name, "a", step).close()
                attempt.mark(step + 1)
            version += steps  # it died in its last checkpoint
        attempt.die()

    steps = [str(step) for step in range(version + 1)]
    halves = ["header", *(step + half for step in steps for half in "ab")]
    expected = {"each": steps, "late": steps[3:], "headed": ["header", *steps], "setup": halves, "loaded": halves}
    assert {path.name: path.read_text().split() for path in attempt.path.iterdir()} == expected


@pytest.mark.parametrize(
    ("attempts", "kept"),
    [
        (["012", "34", "5"], "012345"),
        (["012", "", "0", "0123"], "0123"),
        (["h012", "0", "0123"], "h0123"),
        (["{0}", "{1}"], "{0}{1}"),
        (["0012", "00121"], "00121"),
        (["101", "1"], "1011"),
        (["111", "111"], "111111"),
    ],
    ids=["resuming", "starting over", "with one header", "records", "labels", "a chance repeat", "equal lines"],
)
def test_a_program_that_never_loads_a_checkpoint_loses_no_line(tmp_path, attempts, kept):
    for lines in attempts:
        (attempt := Attempt(tmp_path)).begin(0)
        for line in lines:
            attempt.open("log", "a", line).close()
    attempt.drop_repeats()
    assert (attempt.path / "log").read_text().split() == [*kept]


def test_a_file_that_each_step_empties_is_not_continued(tmp_path):
    for version, end in ((0, 3), (3, 4)):
        attempt = Attempt(tmp_path)
        attempt.begin(version)
        attempt.end_setup(version)
        for step in range(version, end):
            with attempt.open("latest", "w", step):
                attempt.mark_first_call(step)
                attempt.mark(step + 1)
    assert (attempt.path / "latest").read_text() == "3\n"


@pytest.mark.parametrize(("name", "kept"), [("log", "0\n"), ("log.gz", "")])
def test_a_packed_file_is_not_continued_and_the_job_says_so(tmp_path, name, kept):
    (first := Attempt(tmp_path)).begin(0)
    with first.open(name, "w", 0):
        first.mark(1)
    (second := Attempt(tmp_path)).begin(1)
    with second.open(name, "w"):
        second.end_setup(1)
    assert ((second.path / name).read_text(), bool(second.notices)) == (kept, not kept)


def test_a_rotated_log_that_is_removed_frees_its_room(tmp_path):
    (attempt := Attempt(tmp_path)).begin(0)
    attempt.on_load()
    for step in range(10):
        attempt.open("log", "a", step).close()
        for old, new in [("log.1", "log.2"), ("log", "log.1")][not step :]:
            attempt._on_event("os.rename", (attempt.path / old, attempt.path / new, -1, -1))
            (attempt.path / old).replace(attempt.path / new)
        attempt.mark(step + 1)
    kept = {path.read_text() for path in (tmp_path / "links").iterdir()}
    assert kept == {"7\n", "8\n", "9\n"}


def test_files_that_were_cut_for_a_newcomer_are_whole_again_if_the_gang_restarts(tmp_path):
    for line, replays in (("0", False), ("wrong", True), ("1", False)):
        (attempt := Attempt(tmp_path)).begin(0, replays=replays)
        attempt.open("log", "a", line).close()
    assert (attempt.path / "log").read_text().split() == ["0", "1"]


@pytest.mark.parametrize("triples", [5, pytest.param(200, marks=pytest.mark.long)])
def test_every_habit_ends_with_a_clean_runs_files_wherever_it_dies(triples):
    command = [sys.executable, ROOT / "tests" / "programs" / "filing_deaths.py", str(triples)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("185 files\n", "")


def rewrite_at_each_step(folder, steps, store_every):
    (attempt := Attempt(folder)).begin(0)
    attempt.on_load()
    for step in range(steps):
        attempt.mark_first_call(step)
        attempt.open("model", "w", step).close()
        attempt.mark(step + 1, stored=step - step % store_every)
    return attempt


def test_a_rewritten_file_is_kept_for_the_latest_checkpoint_and_two_stored_ones(tmp_path):
    rewrite_at_each_step(tmp_path, 45, 10)
    assert sorted(path.read_text() for path in (tmp_path / "links").iterdir()) == ["29\n", "39\n", "43\n"]
    (attempt := Attempt(tmp_path)).begin(30)
    assert ((attempt.path / "model").read_text(), attempt.notices) == ("29\n", [])


@pytest.mark.parametrize(("version", "free"), [(20, 1 << 30), (44, 1)], ids=["too old", "no room"])
def test_files_that_are_no_longer_kept_stay_as_they_are_and_the_job_says_so(tmp_path, monkeypatch, version, free):
    usage = shutil.disk_usage(tmp_path)._replace(free=free)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    rewrite_at_each_step(tmp_path, 45, 10)
    (attempt := Attempt(tmp_path)).begin(version)
    assert (attempt.path / "model").read_text() == "44\n" and "no longer kept" in attempt.notices[0]


def test_what_another_thread_saves_is_not_undone(tmp_path):
    first = rewrite_at_each_step(tmp_path, 1, 10)
    first.mark_first_call(1)
    with ThreadPoolExecutor() as pool:
        pool.submit(first.open, "earlier step", "w", 0).result().close()
    first.open("this step", "w", 1).close()
    Attempt(tmp_path).begin(1)
    assert sorted(path.name for path in first.path.iterdir()) == ["earlier step", "model"]


def test_a_new_file_that_the_replay_does_not_make_returns_and_a_folder_keeps_what_others_put_there(tmp_path):
    first = rewrite_at_each_step(tmp_path, 1, 10)
    first.mark_first_call(1)
    first._on_event("os.mkdir", (first.path / "step", 0o777, -1))
    (first.path / "step").mkdir()
    (first.path / "step" / "a peer's").touch()
    for name in ("step/late", "step/again"):
        first.open(name, "w", "first").close()
    (second := Attempt(tmp_path)).begin(1)
    second.end_setup(1)
    assert [path.name for path in (second.path / "step").iterdir()] == ["a peer's"]
    second.mark_first_call(1)
    second.open("step/again", "w", "second").close()
    second.mark(2)
    found = {path.name: path.read_text() for path in (second.path / "step").iterdir()}
    assert found == {"a peer's": "", "late": "first\n", "again": "second\n"}


def test_files_that_were_written_unseen_do_not_pile_up(tmp_path):
    attempt = rewrite_at_each_step(tmp_path, 12, 10)
    for step in range(12, 19):
        attempt.mark_first_call(step)
        (draft := attempt.path / f"{step}.tmp").write_text("unseen")
        os.utime(draft, (time.time() + 1,) * 2)  # a file's time may lag by a tick
        attempt._on_event("os.rename", (draft, attempt.path / "model", -1, -1))
        draft.replace(attempt.path / "model")
        attempt.mark(step + 1, stored=10)
    assert len(list((tmp_path / "links").iterdir())) == 3
    (attempt := Attempt(tmp_path)).begin(10)
    assert ({it.name: it.read_text() for it in attempt.path.iterdir()}, attempt.notices) == ({"model": "9\n"}, [])


def test_a_log_that_was_moved_elsewhere_is_not_cut_there(tmp_path):
    first = rewrite_at_each_step(tmp_path, 0, 10)
    for step in range(2):
        first.mark_first_call(step)
        first.open("log", "a", step).close()
        if not step:
            first.mark(1)
    first._on_event("os.rename", (first.path / "log", tmp_path / "archive", -1, -1))
    (first.path / "log").rename(tmp_path / "archive")
    Attempt(tmp_path).begin(1)
    assert ((first.path / "log").read_text(), (tmp_path / "archive").read_text()) == ("0\n", "0\n1\n")


@pytest.mark.parametrize("loads", [False, True], ids=["its own checkpoint", "a crash report"])
def test_a_retry_finds_what_was_left_for_it(tmp_path, loads):
    (first := Attempt(tmp_path)).begin(0)
    if loads:
        first.on_load()
    first.mark(1)
    try:
        raise MemoryError if loads else OSError
    except (MemoryError, OSError):
        first.open("state", "w", 1).close()
    Attempt(tmp_path).begin(0)
    assert (first.path / "state").read_text() == "1\n"


def test_a_replay_can_remove_once_what_is_gone_for_good(tmp_path):
    def remove(attempt):
        attempt._on_event("os.remove", (attempt.path / "model", -1))
        (attempt.path / "model").unlink()

    first = rewrite_at_each_step(tmp_path, 1, 10)
    first.mark_first_call(1)
    remove(first)
    shutil.rmtree(tmp_path / "links")
    for _ in range(2):
        (later := Attempt(tmp_path)).begin(1)
        remove(later)  # as a setup may, which clears the way
        later.on_load()
        later.end_setup(1)
        later.mark_first_call(1)
    remove(later)
    with pytest.raises(FileNotFoundError):
        remove(later)


def test_a_lock_file_that_is_emptied_still_excludes(tmp_path):
    attempt = rewrite_at_each_step(tmp_path, 2, 10)
    with (attempt.path / "model").open() as holder:
        fcntl.flock(holder, fcntl.LOCK_EX)
        with attempt.open("model", "w") as lock, pytest.raises(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_a_log_for_each_step_costs_each_step_the_same(tmp_path, monkeypatch):
    attempt, costs, looks, stat = rewrite_at_each_step(tmp_path, 0, 10), [], [], os.stat
    monkeypatch.setattr(os, "stat", lambda path, **options: looks.append(path) or stat(path, **options))
    for step in range(1000):
        attempt.mark_first_call(step)
        attempt.open(f"{step:04}", "a", step).close()
        attempt.mark(step + 1)
        if step in (99, 999):
            costs.append((len(looks), (tmp_path / "appends.v1.jsonl").stat().st_size))
    assert all(later < 15 * earlier for earlier, later in zip(*costs, strict=True))

    with (attempt.path / "0000").open("a") as unseen:
        print("another process", file=unseen)
    attempt.mark_first_call(1000)
    attempt.open("0001", "a", "undone").close()
    Attempt(tmp_path).begin(1000)
    assert [(attempt.path / name).read_text() for name in ("0000", "0001")] == ["0\nanother process\n", "1\n"]


def test_a_reader_of_a_large_file_sees_it_rewritten(tmp_path):
    attempt = rewrite_at_each_step(tmp_path, 0, 10)
    attempt.open("model", "w", "old" * 5000).close()
    attempt.mark(1)
    attempt.mark_first_call(1)
    with (attempt.path / "model").open() as reader:
        attempt.open("model", "w", "new").close()
        assert reader.read() == "new\n"
    Attempt(tmp_path).begin(1)
    assert (attempt.path / "model").read_text() == "old" * 5000 + "\n"


def test_a_log_is_not_cut_through_a_link_that_pointed_elsewhere_later(tmp_path):
    attempt = rewrite_at_each_step(tmp_path, 0, 10)
    attempt.open("first", "w", "long" * 100).close()
    (latest := attempt.path / "latest").symlink_to("first")
    attempt.mark(1)
    attempt.mark_first_call(1)
    attempt._on_event("os.remove", (latest, -1))
    latest.unlink()
    latest.symlink_to("second")
    attempt.open("latest", "a", 1).close()
    Attempt(tmp_path).begin(1)
    assert latest.read_text() == "long" * 100 + "\n"
