from __future__ import annotations

import signal
from typing import NamedTuple

PACKAGE = "_closeranks_warm"
STACK_SIGNAL = signal.SIGRTMIN + 7
THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


class Request(NamedTuple):
    """One rank process to start. Descriptors for its stdout, its stderr and its stacks come with it."""

    kind: str  # an AppKind's value
    target: str
    args: list[str]
    code: str  # the folder of the job's snapshot
    directory: str
    environment: dict[str, str]
    cores: list[int]


class Started(NamedTuple):
    pid: int  # 0 if the template is out of date and has exited
    warm: bool
