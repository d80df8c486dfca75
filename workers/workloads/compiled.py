"""Numba kernels for the built-ins: compiled once on a machine, and loaded when their module is imported.

A node imports a built-in in a template of its own, so a rank forked from it finds every kernel ready.
"""

import fcntl
import functools
import hashlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import platformdirs

Function = TypeVar("Function", bound=Callable[..., Any])

# NumPy's error model leaves out the checks for a zero divisor, which keep loops from being vectorised.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy"}


def kernel(*signatures: Any, **options: Any) -> Callable[[Function], Function]:
    """Compile a function that Python calls, for these signatures alone: other types raise rather than compile.

    It must stand below the helpers that it calls, and they must be in its own folder or in instructions.py.
    """

    def compile_or_load(function: Function) -> Function:
        build = functools.partial(numba.njit, list(signatures), **_OPTIONS | options)
        folder = _cache_folder(Path(inspect.getfile(function)).parent)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock = (folder / "lock").open("w")
        except OSError:  # an account with no home to write in
            return cast(Function, build()(function))
        with lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # of processes that start together, one compiles and the others load
            numba.config.CACHE_DIR = str(folder)  # type: ignore[attr-defined]
            return cast(Function, build(cache=True)(function))

    return compile_or_load


def helper(**options: Any) -> Callable[[Function], Function]:
    """Mark a function that only kernels call. It is compiled into them, and costs nothing once they are cached."""
    without_wrappers: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Callable[[Function], Function], numba.njit(**_OPTIONS | without_wrappers | options))


@functools.cache
def _cache_folder(sources: Path) -> Path:
    """Numba notices a change only in a kernel's own file, so the folder is named after the files beside it too."""
    paths = [Path(__file__), Path(__file__).with_name("instructions.py"), *sorted(sources.glob("*.py"))]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in paths))
    return platformdirs.user_cache_path("closeranks") / "kernels" / digest.hexdigest()[:16]
