"""Ways in which programs treat their output files. As a job, `filing.py STEPS` runs them all, each in a folder.

A habit is a generator. It first yields for `load_checkpoint`, which sends it the steps that are left. In each step it
then yields for a collective and for the checkpoint.
"""

import contextlib
import json
import logging.handlers
import random
import shutil
import sys
import tempfile

HABITS, READERS = [], []


def habit(function):
    HABITS.append(function)
    return function


def anywhere(work):
    for place in range(3):
        at_place(work, place)


def at_place(work, place=1):
    """A step's work as a habit: before its collective, after that, or after its checkpoint."""

    def run(out):
        for step in (yield):
            for now in range(3):
                if now == place:
                    work(out, step)
                if now < 2:
                    yield

    run.__name__ = f"{work.__name__}-{place}"
    habit(run)
    return work


def append(path, text):
    with path.open("a") as file:
        print(text, file=file)


@anywhere
def with_header(out, step):
    if step % 3 == 1:
        is_new = not (out / "log").exists()
        append(out / "log", "header\n" * is_new + str(step))


@anywhere
def folder_for_each_step(out, step):
    (out / str(step)).mkdir()
    with (out / str(step) / "model").open("x") as file:
        print(step, file=file)


@anywhere
def renamed_folder(out, step):
    (out / "draft" / "inner").mkdir(parents=True)
    (out / "draft" / "inner" / "model").write_text(str(step))
    (out / "draft").rename(out / str(step))


@anywhere
def renamed_file(out, step):
    (out / "draft").write_text(str(step))
    (out / "draft").replace(out / "model")


@anywhere
def last_and_previous(out, step):
    if step:
        (out / "last").replace(out / "previous")
    (out / "last").write_text(str(step))


@anywhere
def last_two(out, step):
    (out / str(step)).mkdir(exist_ok=True)
    (out / str(step) / "model").write_text(str(step))
    if step > 1:
        (out / str(step - 2) / "model").unlink()
        (out / str(step - 2)).rmdir()


@anywhere
def best_by_name(out, step):
    if step % 2:
        for old in out.glob("best-*"):
            shutil.rmtree(old)
        (out / f"best-{step}").mkdir()
        (out / f"best-{step}" / "model").write_text(str(step))


@anywhere
def latest_link(out, step):
    (out / str(step)).write_text(str(step))
    (out / "latest").unlink(missing_ok=True)
    (out / "latest").symlink_to(str(step))


@anywhere
def through_a_temporary_folder(out, step):
    with tempfile.TemporaryDirectory(dir=out) as folder:
        append(out / folder / "model", step)
        shutil.move(out / folder / "model", out / "model")


def history(out, step):
    earlier = json.loads((out / "history").read_text()) if step else []
    (out / "history").write_text(json.dumps([*earlier, step]))


at_place(history, 1)
at_place(history, 2)


@at_place
def back_to_the_best(out, step):
    if step % 2:
        append(out / "read", (out / "best").read_text())
    else:
        (out / "best").write_text(str(step))


@at_place
def history_that_is_open_for_reading(out, step):
    (out / "history").touch()
    READERS.append((out / "history").open())
    earlier = READERS[-1].read()
    (out / "history").write_text(f"{step}{earlier}")


@anywhere
def removals_that_fail(out, step):
    (out / "never" / "draft").unlink(missing_ok=True)
    with contextlib.suppress(FileNotFoundError):
        (out / "stop").unlink()
        append(out / "log", "stopped")
    append(out / "log", (out / "never").exists())


@at_place
def whatever_comes(out, step):
    dice = random.Random(step)
    for _ in range(8):
        path, other, deed = out / str(dice.randrange(8)), out / str(dice.randrange(8)), dice.random()
        if deed < 0.35:
            append(path, step)
        elif deed < 0.6:
            path.write_text(str(step) * dice.choice([1, 5000]))
        elif deed < 0.7:
            path.touch()
        elif deed < 0.8:
            path.unlink(missing_ok=True)
        elif path.exists():
            path.replace(other)


@at_place
def appended_to_under_a_later_name(out, step):
    if step == 0:
        (out / "draft").write_text("draft" * 1000)
        (out / "log").write_text("longer" * 1000)
    elif step == 3:
        append(out / "read", len((out / "log").read_text()))
        (out / "draft").replace(out / "log")
    elif step > 3:
        append(out / "log", step)


@habit
def removed_at_the_top(out):
    if not (out / "unpacked").exists():
        (out / "packed").touch()
        (out / "unpacked").touch()
    (out / "packed").unlink()
    for _ in (yield):
        yield
        yield


@habit
def more_logs_than_are_measured(out):
    (out / "cleared").unlink(missing_ok=True)
    steps = yield
    (out / "headed").write_text("header\n")
    with (out / "held").open("a") as held:
        for step in steps:
            yield
            if step in (0, 4):
                append(out / "cleared", step)
                append(out / "headed", step)
                print(step, file=held)
            for number in range(20):
                append(out / f"{step % 3}-{number}", step)
            yield


@habit
def rotated_log(out):
    handler = logging.handlers.RotatingFileHandler(out / "log", maxBytes=12, backupCount=2)
    for step in (yield):
        yield
        handler.emit(logging.makeLogRecord({"msg": f"at {step}"}))
        yield
    handler.close()


@habit
def cleared_at_the_top(out):
    (out / "log").unlink(missing_ok=True)
    shutil.rmtree(out / "logs", ignore_errors=True)
    (out / "logs").mkdir()
    (out / "models").mkdir()
    if (out / "moved").exists():
        (out / "moved").rename(out / "moved.old")
    with tempfile.TemporaryDirectory(dir=out) as folder:
        append(out / folder / "scratch", "")
    steps = yield
    (out / "later").mkdir()
    for step in steps:
        yield
        for name in ("log", "logs/log", "models/log", "later/log", "moved"):
            append(out / name, step)
        yield


@habit
def held_from_the_top(out):
    is_new = not (out / "log").exists()
    with (out / "log").open("a") as log, (out / "only").open("x") as only:
        log.write("header\n" * is_new)
        for step in (yield):
            yield
            print(step, file=log)
            print(step, file=only)
            yield


@habit
def renamed_at_the_end(out):
    (out / "parts").mkdir(exist_ok=True)
    for step in (yield):
        yield
        (out / "best").write_text(str(step))
        (out / "parts" / str(step)).write_text(str(step))
        yield
    (out / "best").rename(out / "final")
    (out / "parts").rename(out / "whole")


@habit
def written_after_the_last_checkpoint(out):
    for step in (yield):
        yield
        yield
        (out / str(step)).write_text(str(step))
        (out / "best").write_text(str(step))
    (out / max(path.name for path in out.glob("[0-9]"))).rename(out / "newest")
    (out / "best").rename(out / "final")


def advance(habits, value=None):
    for it in habits:
        try:
            it.send(value)
        except StopIteration:
            continue


def begin(folder):
    for it in HABITS:
        (folder / it.__name__).mkdir(exist_ok=True)
    habits = [it(folder / it.__name__) for it in HABITS]
    advance(habits)
    return habits


if __name__ == "__main__":
    import closeranks as cr

    cr.init()
    habits = begin(cr.output_dir()) if cr.rank() == 0 else []
    version, _, _ = cr.load_checkpoint()
    advance(habits, steps := range(version, int(sys.argv[1])))
    for step in steps:
        cr.barrier()
        advance(habits)
        cr.checkpoint(step)
        advance(habits)
