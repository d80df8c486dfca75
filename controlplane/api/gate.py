"""Django reads a request's whole body to disk before any view sees it. This lets only a known sender make it do so."""

import errno
import json
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.conf import settings
from django.db import connection

from controlplane.models import Token
from controlplane.services import accounts, nodes

Message = Mapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
Application = Callable[[Any, Any, Any], Awaitable[None]]


class _TooLarge(Exception):
    pass


def _may_upload(scope: Message) -> bool:
    token = dict(scope["headers"]).get(b"authorization", b"").decode("latin-1").partition(" ")[2]
    try:
        return scope["method"] == "PUT" and bool(nodes.holder_of(token) or accounts.find(Token.Kind.API, token))
    finally:
        connection.close()


def gate(application: Application) -> Application:
    limit = settings.DATA_UPLOAD_MAX_MEMORY_SIZE

    async def guarded(scope: Any, receive: Receive, send: Send) -> None:
        size, more = 0, True

        async def counting() -> Message:
            nonlocal size, more
            message = await receive()
            before, size, more = size, size + len(message.get("body", b"")), message.get("more_body", False)
            if before <= limit < size:
                async with ThreadSensitiveContext():
                    if not await sync_to_async(_may_upload)(scope):
                        raise _TooLarge
            return message

        try:
            await application(scope, counting, send)
        except _TooLarge:
            await _refuse(send, 413, f"only an upload with a valid token may be larger than {limit >> 20} MiB")
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            while more:  # the sender reads no answer until it has sent everything
                await counting()
            await _refuse(send, 507, "the control plane's disk is full")

    return guarded


async def _refuse(send: Send, status: int, detail: str) -> None:
    await send({"type": "http.response.start", "status": status, "headers": [(b"content-type", b"application/json")]})
    await send({"type": "http.response.body", "body": json.dumps({"detail": detail, "fields": {}}).encode()})
