"""Requests that schemathesis makes up from the schema. The cluster has no node, so no made-up job ever runs."""

import os
import subprocess
import sys
from pathlib import Path

from harness import ROOT

EXAMPLES = os.environ.get("CLOSERANKS_TEST_EXAMPLES", "4")  # for each route


def test_no_request_makes_the_server_fail(new_cluster, tmp_path):
    sys.path.append(str(ROOT))
    from benchmarks.large_home import fill

    cluster = new_cluster("--nodes", 0)
    ids = fill(cluster, 0.0001)
    cluster.start()
    cluster.api.post(
        "sweeps", {"name": "x", "text": "command: ['true']\nmethod: grid\nparameters: {x: {values: [1, 2]}}\n"}
    )
    known = {"id": [1, ids.curved, ids.chatty], "name": ["rack-00", "someone"]}
    cluster.api.post("users", {"name": "someone", "role": "admin"})
    settings = "".join(f"[dictionaries.{name}]\nvalues = {values}\n" for name, values in known.items())
    settings += "[parameters]\n" + "".join(
        f'"path.{it}" = {{dictionary = "{it}", probability = 0.8}}\n' for it in known
    )
    (tmp_path / "schemathesis.toml").write_text(settings)
    command = [
        *(Path(sys.executable).with_name("schemathesis"), "run", f"{cluster.url}/api/v1/openapi.json"),
        *("--header", f"Authorization: Bearer {cluster.api.found.token}", "--checks", "not_a_server_error"),
        *("--phases", "fuzzing", "--max-examples", EXAMPLES, "--seed", "1", "--generation-database", "none"),
        *("--suppress-health-check", "all", "--no-shrink", "--no-color", "--exclude-path", "/api/v1/demo"),
    ]
    done = subprocess.run(command, cwd=tmp_path, env=cluster.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + cluster.log.read_text()[-6000:]
    assert "Traceback" not in cluster.log.read_text() and " generated" in done.stdout
