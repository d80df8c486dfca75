"""The node's Celery worker. Its one task hands an order to the supervisor, so it is short and safe to repeat."""

import signal
import socket
import sys
import warnings

import msgspec
from celery import Celery, signals
from celery.exceptions import SecurityWarning

from closeranks import linux, tls
from closeranks.messages.node import ORDER_TASK, ORDERS_KEY, Welcome


def main() -> None:
    linux.die_with(int(sys.argv[1]), signal.SIGKILL)
    supervisor = socket.socket(fileno=int(sys.argv[2]))
    app = Celery("closeranks")

    @app.task(name=ORDER_TASK, ignore_result=True)  # type: ignore[untyped-decorator]
    def hand_over(order: str) -> None:
        supervisor.sendall(order.encode() + b"\n")

    @signals.worker_ready.connect  # type: ignore[untyped-decorator]
    def say_ready(**_: object) -> None:
        supervisor.sendall(b"\n")

    worker_class = app.Worker  # loads most of Celery while the supervisor is still joining
    if not (line := supervisor.makefile().readline()):  # the node was stopped before it had joined
        return
    welcome = msgspec.json.decode(line, type=Welcome)
    app.conf.update(
        broker_url=tls.verified(welcome.redis_url),
        # An order that is lost is sent again by the reconciler, so Celery need not track what is unacknowledged.
        broker_transport_options={"global_keyprefix": welcome.key_prefix, "ack_emulation": False},
        broker_connection_max_retries=None,
        broker_connection_retry_on_startup=True,
        task_default_queue=ORDERS_KEY,
        worker_enable_remote_control=False,
        worker_redirect_stdouts=False,
    )
    # Celery warns of running as root because of pickle, which this worker does not accept.
    warnings.simplefilter("ignore", SecurityWarning)
    worker_class(
        pool_cls="solo",
        concurrency=1,
        loglevel="CRITICAL",
        quiet=True,
        without_gossip=True,
        without_heartbeat=True,
        without_mingle=True,
    ).start()


if __name__ == "__main__":
    main()
