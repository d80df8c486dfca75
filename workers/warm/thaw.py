"""Makes a forked rank behave as a cold one would, or finds that it cannot."""

from __future__ import annotations

import builtins
import os
import sys
import time
from collections.abc import Callable
from typing import Any

from .request import THREAD_VARIABLES, Request

# Variables that NumPy and the libraries under it read once, on import.
READ_ON_IMPORT = ("NPY_", "NUMPY_", "OPENBLAS_", "GOTO", "MKL_", "OMP_", "KMP_", "BLIS_")


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)  # noqa: PTH116  # hundreds of these precede each fork, and Path would double their cost
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


def _read_on_import() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith(READ_ON_IMPORT)}


class Preloaded:
    def __init__(self, at_start: set[str]) -> None:
        self._names = {name.partition(".")[0] for name in sys.modules.keys() - at_start} - {"workers", "closeranks"}
        files = (vars(module).get("__file__") for module in list(sys.modules.values()) if hasattr(module, "__dict__"))
        self._stamps = {path: _stamp(path) for path in (*filter(None, files), *sys.path)}
        threadpoolctl = sys.modules.get("threadpoolctl")
        self._pools = threadpoolctl.ThreadpoolController() if threadpoolctl else None

    def outdated(self) -> bool:
        """Whether a package has been installed, upgraded or removed since the imports."""
        return any(_stamp(path) != stamp for path, stamp in self._stamps.items())

    def hides(self, own_modules: set[str]) -> bool:
        return not self._names.isdisjoint(own_modules)

    def thaw(self, request: Request, start_cold: Callable[[], None]) -> None:
        if request.kind != "built_in":
            for name in [name for name in sys.modules if name.partition(".")[0] == "workers"]:
                del sys.modules[name]
        time.tzset()
        if module := sys.modules.get("tempfile"):
            module.tempdir = None  # type: ignore[attr-defined]
        if module := sys.modules.get("numpy.random"):
            module.seed()
        if module := sys.modules.get("multiprocessing.process"):
            module.current_process().authkey = os.urandom(32)
        self._limit_threads()
        if "numpy" in sys.modules:
            self._watch_first_import(start_cold)

    def _limit_threads(self) -> None:
        for pool in self._pools.lib_controllers if self._pools else ():
            wanted = os.environ.get(f"{pool.internal_api.upper()}_NUM_THREADS") or os.environ.get("OMP_NUM_THREADS", "")
            cores = len(os.sched_getaffinity(0))
            threads = min(int(wanted), cores) if wanted.isdigit() and int(wanted) else cores
            if threads != pool.num_threads:
                pool.set_num_threads(threads)

    def _watch_first_import(self, start_cold: Callable[[], None]) -> None:
        """A script may set such variables before it imports NumPy, which has been imported already."""
        before, real_import = _read_on_import(), builtins.__import__

        def watching_import(name: str, *args: Any, **kwargs: Any) -> Any:
            if builtins.__import__ is watching_import and name.partition(".")[0] == "numpy":
                builtins.__import__ = real_import
                changed = {variable for variable, _ in before.items() ^ _read_on_import().items()}
                if changed.difference(THREAD_VARIABLES):
                    start_cold()
                if changed:
                    self._limit_threads()
            return real_import(name, *args, **kwargs)

        builtins.__import__ = watching_import
