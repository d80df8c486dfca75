"""The two server processes: `python -m controlplane.serve web FD|HOST:PORT` and `... reconciler`."""

import gc
import os
import socket
import sys

from controlplane import boot
from controlplane.home import Home


def _web(home: Home, where: str) -> None:
    import uvicorn
    from django.urls import get_resolver

    host, _, port = where.rpartition(":")
    listener = socket.create_server((host, int(port))) if host else socket.socket(fileno=int(where))
    config = uvicorn.Config(
        "dashboard.asgi:application",
        loop="asyncio",
        lifespan="off",
        log_config=None,
        access_log=False,
        timeout_graceful_shutdown=1,
        ssl_certfile=os.environ.get("CLOSERANKS_TLS_CERT"),
        ssl_keyfile=os.environ.get("CLOSERANKS_TLS_KEY"),
    )
    config.load()
    get_resolver().reverse_dict  # noqa: B018  # loads the views now, and not during the first request
    boot.migrate(home)
    gc.freeze()
    uvicorn.Server(config).run([listener])


def _reconciler(home: Home) -> None:
    boot.migrate(home)
    from controlplane.services.reconciler import Reconciler

    reconciler = Reconciler()
    gc.freeze()
    reconciler.run()


if __name__ == "__main__":
    {"web": _web, "reconciler": _reconciler}[sys.argv[1]](boot.configure(), *sys.argv[2:])  # type: ignore[operator]
