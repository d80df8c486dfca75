import csv
import textwrap

import pytest
from harness import wait_for, write_script

# Notes each start in a file of the test's own, and then does what the test has added.
PREAMBLE = """\
import json, os, sys, time
import closeranks as cr
p = cr.params()
with open({starts!r}, "a") as starts:
    starts.write(json.dumps(p, sort_keys=True) + "\\n")
def wait_for(name):
    while not os.path.exists({folder!r} + "/" + name):
        time.sleep(0.01)
"""


class Project:
    """A folder with train.py and sweep.yaml, as a user has it."""

    def __init__(self, cluster, folder):
        self.cluster, self.folder = cluster, folder

    def program(self, source):
        preamble = PREAMBLE.format(starts=str(self.folder / "starts.log"), folder=str(self.folder))
        write_script(self.folder, preamble + textwrap.dedent(source))

    def file(self, text):
        write_script(self.folder, "program: train.py\n" + textwrap.dedent(text), "sweep.yaml")

    def run(self, *options, code=0):
        return self.cluster.cli("sweep", "sweep.yaml", "--csv", "results.csv", *options, cwd=self.folder, code=code)

    def start(self, *options):
        return int(self.cluster.cli("sweep", "sweep.yaml", "--detach", *options, cwd=self.folder).stdout)

    @property
    def id(self):
        return self.cluster.api.get("sweeps", name=f"{self.folder.name}/sweep")[0]["id"]

    @property
    def rows(self):
        with (self.folder / "results.csv").open(newline="") as file:
            return list(csv.DictReader(file))

    @property
    def trials(self):
        return list(self.cluster.api.each(f"sweeps/{self.id}/trials"))

    @property
    def starts(self):
        path = self.folder / "starts.log"
        return path.read_text().splitlines() if path.exists() else []

    def until(self, condition):
        def now():
            return self.cluster.api.get(f"sweeps/{self.id}")

        return wait_for(lambda: condition(found := now()) and found, 60, lambda: (now(), self.trials))

    def finished(self):
        return self.until(lambda it: it["state"] == "finished")


@pytest.fixture
def project(cluster, tmp_path):
    yield Project(cluster, tmp_path)
    for sweep in cluster.api.get("sweeps"):
        if sweep["active"]:
            cluster.cli("sweeps", "cancel", sweep["id"])


@pytest.fixture
def new_project(tmp_path_factory):
    return lambda cluster: Project(cluster, tmp_path_factory.mktemp("project"))
