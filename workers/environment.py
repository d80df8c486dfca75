"""The variables that a rank starts with."""

import os
from collections.abc import Mapping
from pathlib import Path

from closeranks.messages.node import Assignment, AttemptOrder
from workers.processes import FOLDER_VARIABLE
from workers.warm.request import THREAD_VARIABLES

# The node's own settings include its join token, and the environment that it was started in is not the job's.
_NODES_OWN = ("CLOSERANKS_", "DJANGO_SETTINGS_MODULE", "VIRTUAL_ENV", "CONDA_PREFIX", *THREAD_VARIABLES)
# Beginnings of the names of variables that are read before any Python code runs.
READ_AT_START = ("PYTHON", "LD_", "LC_", "LANG", "MALLOC_", "GLIBC_")


def for_template(
    node: Mapping[str, str], python: str, supplied: Path, folder: Path, given: Mapping[str, str]
) -> dict[str, str]:
    """What an interpreter reads as it starts, and so cannot differ between the ranks of one template."""
    inherited = {name: value for name, value in node.items() if not name.startswith(_NODES_OWN)}
    ours = {"PYTHONHASHSEED": "0", "PYTHONUNBUFFERED": "1", FOLDER_VARIABLE: str(folder)}
    environment = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"} | inherited | ours | dict(given)
    for name, first in (("PATH", Path(python).parent), ("PYTHONPATH", supplied)):
        environment[name] = os.pathsep.join(filter(None, (str(first), environment.get(name))))
    return environment


def for_rank(assignment: Assignment, order: AttemptOrder) -> dict[str, str]:
    numbers = {
        "RANK": order.rank,
        "WORLD_SIZE": len(assignment.roster),
        "LOCAL_RANK": order.local_rank,
        "LOCAL_WORLD_SIZE": len(assignment.seated),
        "OMP_NUM_THREADS": assignment.program.env.get("OMP_NUM_THREADS", order.threads),
        "CLOSERANKS_JOB": assignment.job,
        "CLOSERANKS_ATTEMPT": order.number,
        "CLOSERANKS_APP": order.app,
        "CLOSERANKS_APP_RANK": order.app_rank,
        "CLOSERANKS_NODE_RANK": order.node_rank,
    }
    return {name: str(value) for name, value in numbers.items()} | order.device_variables
