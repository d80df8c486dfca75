"""Asks for `bayes`'s points. Optuna has a process of its own, so the reconciler neither loads nor awaits it."""

import json
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from django.db import transaction

from controlplane.core.sweeps.space import Params
from controlplane.services import bus
from controlplane.services.sweeps import control

TRIES = 3


class Question(NamedTuple):
    sweep: int
    file: int
    context: str
    number: int  # of the point


class Adviser:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "adviser")  # the only one to touch the process
        self._process: subprocess.Popen[str] | None = None
        self._asked: dict[int, tuple[Question, Future[Params]]] = {}

    def start(self) -> None:
        """Ahead of the first question, since loading Optuna takes a second."""
        if self._process is None:
            self._thread.submit(self._running)

    def stop(self) -> None:
        self._asked.clear()
        if self._process is not None:
            self._thread.submit(self._end)

    def answer(self, question: Question) -> Params | None:
        """None until it has come, which wakes the reconciler."""
        asked, future = self._asked.get(question.sweep, (None, None))
        if future is None or asked != question:
            transaction.on_commit(lambda: self._send(question))  # the history is read from the database
        elif future.done():
            return self._asked.pop(question.sweep)[1].result()
        return None

    def _send(self, question: Question) -> None:
        future = self._thread.submit(self._ask, question)
        future.add_done_callback(lambda _: bus.wake_now(control.WAKE))
        self._asked[question.sweep] = question, future

    def _running(self) -> "subprocess.Popen[str]":
        if self._process is None:  # it leaves when its input closes, and so with this process, however that ends
            command = [sys.executable, "-P", "-m", "controlplane.advising"]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        return self._process

    def _end(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            process.communicate()

    def _ask(self, question: Question) -> Params:
        for _ in range(TRIES):
            process = self._running()
            assert process.stdin is not None and process.stdout is not None
            try:
                print(json.dumps(question), file=process.stdin, flush=True)
                return dict(json.loads(process.stdout.readline()))
            except (BrokenPipeError, ValueError):
                self._end()
        raise RuntimeError("Optuna's process keeps ending")
