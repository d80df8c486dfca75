"""One node's full disk is not the end of a job."""

import contextlib
import os
import subprocess

import pytest
from harness import kinds, latest, write_script

pytestmark = pytest.mark.any_database


def test_a_rank_that_has_no_room_to_start_goes_to_another_node_or_else_says_why(new_cluster, tmp_path):
    cluster = new_cluster("--nodes", 2, "--slots", 2)
    small = cluster.home / "nodes/local1/jobs"
    small.mkdir(parents=True)
    if os.geteuid() or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4k", "small", small]).returncode:
        pytest.skip("needs the right to mount a small disk")
    try:
        with contextlib.suppress(OSError):
            (small / "ballast").write_bytes(bytes(8192))
        script = write_script(tmp_path, "")
        job = cluster.start().run("-n", 2, "--map-by", "node", script, cwd=tmp_path)
        assert kinds(job) == [("disk", "restart")]
        full = job["faults"][0]["node"]
        assert full not in [attempt["node"] for attempt in latest(job)]

        job = cluster.run("-n", 4, script, cwd=tmp_path, state="failed")
        assert full in job["reason"] and "No space left on device" in job["reason"]
        assert [path.name for path in small.iterdir()] == ["ballast"]
    finally:
        cluster.stop()
        subprocess.run(["umount", "--lazy", small], check=True)
