"""The WebSocket that keeps a page up to date. It has the address of the page itself."""

import asyncio
import contextlib
import io
import logging
import time
from collections.abc import Callable, Collection
from importlib import import_module
from typing import Any, TypeVar

import msgspec
from channels.generic.websocket import AsyncWebsocketConsumer
from django.conf import settings
from django.contrib import auth
from django.core.exceptions import DisallowedHost
from django.core.handlers.asgi import ASGIRequest
from django.db import connection
from django.http import HttpRequest
from django.urls import Resolver404, resolve

from controlplane.services.errors import Refusal
from dashboard import relay
from dashboard.pacing import Allowance
from dashboard.pages.parts import Page, Part

T = TypeVar("T")

HEARTBEAT_S = 2
LOGGED_OUT = 4401
SERVER_ERROR = 1011

logger = logging.getLogger(__name__)
_encoder = msgspec.json.Encoder(enc_hook=str.__str__)  # templates give a subclass of str, which msgspec refuses


class Wish(msgspec.Struct):
    """What a browser may send: a choice that concerns one part, such as the rank whose log it wants."""

    part: str
    wish: msgspec.Raw


async def _in_thread(work: Callable[[], T]) -> tuple[T, float]:
    """Also gives the processor time that it took. No page waits for another's thread."""

    def timed() -> tuple[T, float]:
        began = time.thread_time()
        try:
            result = work()
        finally:
            connection.close()
        return result, time.thread_time() - began

    return await asyncio.to_thread(timed)


def _is_logged_in(request: HttpRequest) -> bool:
    # A fresh store, since a used one answers from memory.
    store = import_module(settings.SESSION_ENGINE).SessionStore
    request.session = store(request.COOKIES.get(settings.SESSION_COOKIE_NAME))
    request.user = auth.get_user(request)
    return request.user.is_authenticated


def _admit(request: HttpRequest) -> Page | None:
    with contextlib.suppress(DisallowedHost, Resolver404, Refusal):
        # Browsers send our cookie from any port of this host, and ALLOWED_HOSTS may allow every host.
        if request.headers.get("Origin") == f"{request.scheme}://{request.get_host()}" and _is_logged_in(request):
            arguments = dict(resolve(request.path_info).kwargs)
            if build := arguments.pop("build", None):
                page: Page = build(request, **arguments)
                return page
    return None


def _news_of(name: str, part: Part) -> str | None:
    news = part.read()
    return None if news is None else _encoder.encode({"part": name, "news": news}).decode()


class PageConsumer(AsyncWebsocketConsumer):  # type: ignore[misc]
    channel_layer_alias = None  # the relay listens for all pages

    _feeding: asyncio.Task[None] | None = None

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            if self._feeding is not None:
                self._feeding.cancel()

    async def connect(self) -> None:
        scheme = "https" if self.scope["scheme"] == "wss" else "http"
        self._request = ASGIRequest(self.scope | {"method": "GET", "scheme": scheme}, io.BytesIO())
        page, _ = await _in_thread(lambda: _admit(self._request))
        if page is None:
            await self.close()
            return
        self._page, self._stale = page, {name: asyncio.Event() for name in page.parts}
        await self.accept()
        self._feeding = asyncio.create_task(self._feed())

    async def receive(self, text_data: str | None = None, bytes_data: bytes | None = None) -> None:
        with contextlib.suppress(msgspec.DecodeError, KeyError):
            asked = msgspec.json.decode(text_data or "", type=Wish)
            self._page.parts[asked.part].ask(bytes(asked.wish))
            self._stale[asked.part].set()

    def _changed(self, jobs: Collection[int] | None) -> None:
        if jobs is None or self._page.job is None or self._page.job in jobs:
            for stale in self._stale.values():
                stale.set()

    async def _feed(self) -> None:
        code = LOGGED_OUT
        try:
            with relay.listening(self._changed):
                async with asyncio.TaskGroup() as group:
                    followers = [group.create_task(self._follow(name)) for name in self._page.parts]
                    await self._beat_while_logged_in()
                    for follower in followers:
                        follower.cancel()
        except Exception:
            logger.exception("The page %s could not be kept up to date", self._request.path)
            code = SERVER_ERROR
        await self._say({"type": "websocket.close", "code": code})

    async def _beat_while_logged_in(self) -> None:
        while (await _in_thread(lambda: _is_logged_in(self._request)))[0]:
            with contextlib.suppress(OSError):  # a page is most wanted when the disk is full
                settings.HOME.activity.touch()
            await self._say({"type": "websocket.send", "text": "{}"})
            await asyncio.sleep(HEARTBEAT_S)

    async def _follow(self, name: str) -> None:
        part, stale, allowance = self._page.parts[name], self._stale[name], Allowance()
        first = True
        while True:
            stale.clear()
            text, cost_s = await _in_thread(lambda: _news_of(name, part))
            if text is not None:
                await self._say({"type": "websocket.send", "text": text})
            # The first read takes in the job's whole history, and is the price of opening the page.
            await asyncio.sleep(allowance.pause_s(time.monotonic(), 0 if first else cost_s))
            first = False
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(part.reread_s):
                    await stale.wait()

    async def _say(self, message: dict[str, Any]) -> None:
        # The server raises one of these if the browser has just gone, and tells us so next.
        with contextlib.suppress(OSError, RuntimeError):
            await self.base_send(message)
