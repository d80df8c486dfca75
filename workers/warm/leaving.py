"""Ends a forked rank without taking the template's modules apart, which copies most of their memory.

All that the interpreter's own exit does for a program is to run the finalizers of its objects. So the program's modules
are dropped, and if that leaves nothing with a finalizer, the process can go.
"""

from __future__ import annotations

import gc
import itertools
import socket
import sys
import threading
import weakref
from importlib.machinery import ExtensionFileLoader

from closeranks import linux, supervisor


def leave_early(preloaded: int) -> None:
    """Returns where the ordinary exit is needed. The first `preloaded` of `sys.modules` are the template's."""
    names = [*itertools.islice(reversed(sys.modules), max(0, len(sys.modules) - preloaded)), "__main__"]
    others = [it for it in threading.enumerate()[1:] if it.name != supervisor.LISTENER]
    if others or "torch" in sys.modules or any(map(_is_foreign, names)):
        return
    try:
        dropped = {name: weakref.ref(sys.modules[name]) for name in [*names, "__mp_main__"] if name in sys.modules}
    except TypeError:  # not a module
        return
    for name in dropped:
        del sys.modules[name]
    gc.collect()
    # The template's own objects are frozen, and so not listed.
    if any(hasattr(kind, "__del__") and kind is not socket.socket for kind in set(map(type, gc.get_objects()))):
        sys.modules.update({name: module for name, ref in dropped.items() if (module := ref()) is not None})
        return
    supervisor.flush_output()
    linux.exit_as_c()


def _is_foreign(name: str) -> bool:
    """Compiled code may have something to do at exit that Python does not see."""
    loader = getattr(sys.modules.get(name), "__dict__", {}).get("__loader__")
    return isinstance(loader, ExtensionFileLoader) and name not in sys.stdlib_module_names
