"""Commands for jobs that exist."""

import itertools
import sys
import time
from pathlib import Path
from typing import Any

import click

from closeranks.client import Client
from closeranks.wording import duration_text, ranges, size_text
from controlplane.cli.connect import connect
from controlplane.cli.follow import ENDED, Follower, fetch, print_lines, say
from controlplane.cli.tables import Row, age, json_option, printable, show_json, show_rows

PAGE = 1000
_job_argument = click.argument("job", type=click.IntRange(0))
_limit_option = click.option(
    "--limit", type=click.IntRange(0), help="The newest so many; 0 for all. A table's default is 50."
)
_FOLDER = click.Path(file_okay=False, path_type=Path)


def _newest(client: Client, route: str, limit: int | None, as_json: bool, **filters: object) -> list[Row]:
    wanted = limit or (50 if limit is None and not as_json else sys.maxsize)
    return list(itertools.islice(client.each(route, limit=min(PAGE, wanted), **filters), wanted))


@click.command()
@click.option("--state", help="Only jobs that are queued, running, succeeded, failed, cancelled and so on.")
@_limit_option
@json_option
def jobs(state: str | None, limit: int | None, as_json: bool) -> None:
    """List jobs, the newest first."""
    columns = {"job": "id", "name": "name", "owner": "owner", "ranks": "size", "state": "state", "version": "version"}
    more = {
        "submitted": lambda job: age(job["created_at"]),
        "reason": lambda job: job["reason"].partition("\n")[0][:120],
    }
    rows = _newest(connect().client, "jobs", limit, as_json, state=state)
    show_rows(rows, columns | more, as_json, "No jobs. `closeranks run -n 2 train.py` starts one.")


@click.command()
@_job_argument
@json_option
def show(job: int, as_json: bool) -> None:
    """Show a job with its ranks and faults."""
    client = connect().client
    found = client.get(f"jobs/{job}")
    if as_json:
        show_json(found)
        return
    print(printable(f"Job {job}, {found['owner']}'s: {found['command']}"))
    print(printable(f"{found['state'].capitalize()}, at version {found['version']}. {found['reason']}\n"))
    attempts = [rank | attempt for rank in found["ranks"] for attempt in rank["attempts"][-1:]]
    columns = {"rank": "rank", "attempt": "number", "node": "node", "pid": "pid", "phase": "phase", "ending": "ending"}
    show_rows(attempts, columns | {"devices": lambda rank: ",".join(rank["devices"])}, if_none="No rank has started.")
    if found["faults"]:
        print()
        _show_faults(found["faults"])
    _say_notices(client, job)
    if found["cause"] and found["cause"]["traceback"]:
        print(printable("\n" + found["cause"]["traceback"].rstrip()))


def _say_notices(client: Client, job: int) -> None:
    """They tell of what is missing, among other things."""
    for event in client.get(f"jobs/{job}/events", limit=10_000):
        if event["kind"] == "notice":
            say(event["text"])


def _show_faults(rows: list[Row], as_json: bool = False) -> None:
    columns: dict[str, Any] = {"fault": "id", "job": "job", "when": lambda it: age(it["began_at"]), "kind": "kind"}
    columns |= {"node": "node", "ranks": lambda it: ranges(it["ranks"]), "action": "action"}
    columns["detected"] = lambda it: duration_text(it["detect_s"])
    columns["recovered"] = lambda it: None if it["recover_s"] is None else duration_text(it["recover_s"])
    show_rows(rows, columns | {"cause": lambda it: it["cause"].partition("\n")[0][:120]}, as_json, "No faults.")


@click.command()
@click.argument("job", type=click.IntRange(0), required=False)
@click.option("--node", help="Only faults on this node.")
@click.option("--kind", help="Only faults of this kind, such as node_lost.")
@_limit_option
@json_option
def faults(limit: int | None, as_json: bool, **filters: object) -> None:
    """List faults, the newest first: all, or one JOB's."""
    _show_faults(_newest(connect().client, "faults", limit, as_json, **filters), as_json)


@click.command()
@_job_argument
@click.option("--rank", type=click.IntRange(0), help="Only this rank's lines.")
@click.option("--attempt", type=click.IntRange(0), help="Only this attempt's lines.")
@click.option("-f", "--follow", is_flag=True, help="Go on until the job ends.")
def logs(job: int, rank: int | None, attempt: int | None, follow: bool) -> None:
    """Print what a job's ranks have printed, tracebacks included."""
    client, cursor = connect().client, ""
    while True:
        ended = not follow or client.get(f"jobs/{job}")["state"] in ENDED
        page = client.get(f"jobs/{job}/logs", cursor=cursor, rank=rank, attempt=attempt)
        print_lines([line | {"stream": "out"} for line in page["lines"]], rank is None, tracebacks=True)
        cursor = page["cursor"]
        if not page["more"]:
            if ended:
                return
            time.sleep(0.3)


@click.command()
@_job_argument
@click.argument("folder", type=_FOLDER, required=False)
@click.option("--checkpoint", is_flag=True, help="The newest stored checkpoint, and not the outputs.")
@click.option("--code", is_flag=True, help="The snapshot of its code, and not the outputs.")
def download(job: int, folder: Path | None, checkpoint: bool, code: bool) -> None:
    """Fetch a job's outputs into FOLDER, by default job-JOB."""
    client, route = connect().client, f"jobs/{job}/{'code' if code else 'outputs'}.tar"
    if checkpoint:
        whole = [it for it in client.get("checkpoints", job=job) if not it["damaged"]]
        if not whole:
            raise click.ClickException(f"job {job} has no stored checkpoint")
        route = f"checkpoints/{max(whole, key=lambda it: (it['generation'], it['version']))['id']}.tar"
    elif (state := client.get(f"jobs/{job}")["state"]) not in ENDED and not code:
        raise click.ClickException(f"job {job} is {state}, and its outputs are collected when it ends")
    fetch(client, route, folder or Path(f"job-{job}"))
    _say_notices(client, job)


@click.command()
@_job_argument
@json_option
def checkpoints(job: int, as_json: bool) -> None:
    """List a job's stored checkpoints."""
    columns: dict[str, Any] = {
        "version": "version",
        "generation": "generation",
        "stored": lambda it: age(it["stored_at"]),
    }
    columns["size"] = lambda it: size_text(sum(shard["size"] for shard in it["shards"]))
    columns["state"] = lambda it: "damaged" if it["damaged"] else "whole"
    show_rows(connect().client.get("checkpoints", job=job), columns, as_json, "No stored checkpoints.")


@click.command()
@click.argument("ids", metavar="JOB...", type=click.IntRange(0), nargs=-1, required=True)
@click.option("--detach", is_flag=True, help="Do not wait for the ranks to stop.")
def cancel(ids: tuple[int, ...], detach: bool) -> None:
    """Stop jobs in order. `resume` continues one from the checkpoint that this stores."""
    client = connect().client
    for job in ids:
        client.post(f"jobs/{job}/cancel")
    for job in () if detach else ids:
        while (state := client.get(f"jobs/{job}")["state"]) not in ENDED:
            time.sleep(0.1)
        print(f"Job {job} {state}.")


@click.command()
@_job_argument
@click.option("--output", type=_FOLDER, help="Fetch the outputs into this folder at the end.")
@click.option("--detach", is_flag=True, help="Do not follow it.")
def resume(job: int, output: Path | None, detach: bool) -> int:
    """Continue a cancelled or failed job from its newest stored checkpoint, and follow it."""
    connection = connect()
    follower = None if detach else Follower(connection, job, from_now=True)
    connection.client.post(f"jobs/{job}/resume")
    return follower.to_the_end(output) if follower else 0


@click.command()
@_job_argument
@click.argument("rank", type=click.IntRange(0))
def kill(job: int, rank: int) -> None:
    """Kill one rank's process, as a drill that costs no retry."""
    connect().client.post(f"jobs/{job}/ranks/{rank}/kill")
