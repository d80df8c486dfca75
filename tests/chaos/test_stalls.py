"""A process or Redis stands still in the middle of something."""

import json
import subprocess
import sys

import pytest
import redis
from harness import wait_for

STALLS = """
import asyncio, os, signal, sys
from pathlib import Path
from workers.processes import Children
from workers.starting import environment, templates
from workers.warm.request import BARE, Request

async def main(folder, is_spare):
    children = Children()
    pool = templates.Templates(folder, children)
    variables = environment.for_template(os.environ, sys.executable, pool.first, folder, {})
    await (template := pool.warm_up(sys.executable, variables, (BARE,))).ready
    template.spares_wanted = is_spare
    pool._add_spare(template)
    slow = template.spares[0] if is_spare else template

    def says(word):
        return Request("executable", "/bin/echo", [word], ".", ".", {}, [])

    os.kill(slow.pid, signal.SIGSTOP)
    patience, templates.FORK_S = templates.FORK_S, 0.1
    assert not templates._ask_for_rank(slow.sock, says("given up"), [1, 2, 2]).pid
    templates.FORK_S = patience
    os.kill(slow.pid, signal.SIGCONT)
    os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)  # for the process that would have been that rank
    await (await pool.fork(sys.executable, variables, says("tried again"), [1, 2, 2], (BARE,)))[1]

asyncio.run(main(Path(sys.argv[1]), int(sys.argv[2])))
"""


@pytest.mark.parametrize("is_spare", "01")
def test_a_rank_whose_start_was_given_up_never_runs(tmp_path, is_spare):
    command = [sys.executable, "-c", STALLS, tmp_path, is_spare]
    assert subprocess.check_output(command, text=True, timeout=60) == "tried again\n"


@pytest.mark.any_database
def test_keys_of_a_job_whose_expulsion_was_cut_short_are_deleted(new_cluster):
    cluster = new_cluster("--nodes", 0).start()
    password = json.loads((cluster.home / "secrets.json").read_text())["redis_password"]
    with redis.Redis(port=int((cluster.home / "redis.port").read_text()), password=password) as server:
        [lease] = wait_for(lambda: server.keys("*:lease"))
        server.set(left := lease.replace(b"lease", b"job:7:0:0:mark"), "")
        cluster.processes("serve reconciler")[0].kill()
        wait_for(lambda: not server.exists(left))
