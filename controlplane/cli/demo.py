"""`closeranks demo`: a cluster, a browser, and jobs that lose ranks."""

import contextlib
import os
import shutil
import signal
import subprocess
import threading
import time
import webbrowser
from functools import partial
from pathlib import Path

import click

from closeranks import linux
from closeranks.client import Client
from closeranks.errors import Error
from closeranks.finding import SELF, TOKEN_VARIABLE, URL_VARIABLE, of_home
from closeranks.home import DEFAULT_PORT, Home
from controlplane.cli.accounts import login_link

JOBS = {
    "k-means, two ranks killed": "--kill 1,1,0,0 --kill 0,2,0,0 kmeans points.npy -k 12",
    "classifier, three ranks killed": "--kill 2,60,0,0 --kill 0,140,0,0 --kill 2,220,0,1 classifier.py",
}


@click.command()
@click.option("--port", type=click.IntRange(0, 65535), default=DEFAULT_PORT, show_default=True)
@click.option("--browser/--no-browser", default=True, help="Open the dashboard.")
@click.option("--stay/--no-stay", default=True, help="Keep the cluster running after the jobs, until Ctrl-C.")
def demo(port: int, browser: bool, stay: bool) -> int:
    """Start everything, open the dashboard, and run jobs that lose ranks and recover.

    \b
      closeranks demo --no-browser
    """
    home, cluster = Home(), None
    if not (running := home.running()) or running.background:
        tie = partial(linux.die_with, os.getpid(), signal.SIGTERM)
        cluster = subprocess.Popen([*SELF, "up", "--port", str(port)], preexec_fn=tie, start_new_session=True)
    try:
        while not (running := home.running()) or running.background:
            if cluster is None or cluster.poll() is not None:
                raise Error("the demo has no control plane")
            time.sleep(0.05)
        found = of_home(home, running)
        client = Client(found.url, found.token)
        if browser:  # in a thread, since a text browser would not return
            threading.Thread(target=webbrowser.open, args=(login_link(client),), daemon=True).start()
        environment = os.environ | {URL_VARIABLE: client.url, TOKEN_VARIABLE: home.secrets.admin_token}
        folder, failures = _lay_out(home), 0
        for name, words in JOBS.items():
            print(f"\n$ closeranks run -n 4 {words}", flush=True)
            command = [
                *SELF,
                "run",
                "-n",
                "4",
                "--oversubscribe",
                "--devices-per-rank",
                "0",
                "--name",
                name,
                *words.split(),
            ]
            failures += subprocess.call(command, cwd=folder, env=environment) != 0
        if cluster is not None and stay:
            print(f"\nThe dashboard is at {client.url}. Ctrl-C stops the demo.", flush=True)
            with contextlib.suppress(KeyboardInterrupt):
                cluster.wait()
        return failures
    finally:
        if cluster is not None:
            cluster.terminate()
            cluster.wait()


def _lay_out(home: Home) -> Path:
    import numpy as np

    folder, random = home.path / "demo", np.random.default_rng(0)
    folder.mkdir(exist_ok=True)
    centres = random.uniform(-10, 10, (12, 4))
    np.save(folder / "points.npy", centres[random.integers(12, size=100_000)] + random.normal(0, 3, (100_000, 4)))
    shutil.copyfile(Path(__file__).with_name("demo_classifier.py"), folder / "classifier.py")
    return folder
