"""What a rank needs because of PyTorch. Nothing here imports it."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import socket
import sys
import time
from pathlib import Path
from typing import Any

STORE_WAIT_S = 10
# How long an error that only echoes a peer's death is held back, for that death to be reported first.
ECHO_S = 5
_ECHO = re.compile(
    r"gloo.*(Connection (closed|reset|refused)|Broken pipe|Socket closed)|Gloo connectFullMesh failed"
    r"|DistNetworkError: (?!The server socket)|ncclRemoteError|remote process exited|retrieving ncclUniqueId"
)


def is_echo(text: str) -> bool:
    """Whether an error is the one that Gloo, NCCL or the store raise when another rank has gone."""
    return _ECHO.search(text) is not None


def prepare_template() -> None:
    """A rank that dials the store before rank 0 listens sleeps for about half a second. So it looks first."""
    rendezvous: Any = sys.modules.get("torch.distributed.rendezvous")
    create = getattr(rendezvous, "_create_c10d_store", None)
    if create is None:
        return

    @functools.wraps(create)
    def create_when_served(hostname: str, port: int, rank: int, *args: Any, **kwargs: Any) -> Any:
        if rank:
            _await_listener(hostname, port)
        return create(hostname, port, rank, *args, **kwargs)

    rendezvous._create_c10d_store = create_when_served


def _await_listener(host: str, port: int) -> None:
    began = time.monotonic()
    with contextlib.suppress(OSError, OverflowError):  # torch has its own words for any other trouble
        while (waited_s := time.monotonic() - began) < STORE_WAIT_S:
            with contextlib.suppress(ConnectionRefusedError):
                socket.create_connection((host, port), STORE_WAIT_S).close()
                return
            time.sleep(0.001 + waited_s / 20)


def reseed() -> None:
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def limit_threads() -> None:
    """As many as torch would have chosen on import. MKL, where it is built in, allows one for each physical core."""
    torch = sys.modules.get("torch")
    if torch is None:
        return
    given = (os.environ.get(name, "") for name in ("MKL_NUM_THREADS", "OMP_NUM_THREADS"))
    wanted = next((int(text) for text in given if text.isdigit() and int(text)), 0)
    if not wanted or (wanted > 1 and torch.backends.mkl.is_available()):
        wanted = min(wanted or sys.maxsize, _physical_cores())
    if wanted != torch.get_num_threads():
        torch.set_num_threads(wanted)


def _physical_cores() -> int:
    lists = (Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") for cpu in os.sched_getaffinity(0))
    return len({path.read_text() if path.exists() else path for path in lists})
