from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from django.template.loader import render_to_string

Context = Mapping[str, object]


class Part:
    """One for each open page, so it may remember what that page has."""

    reread_s: float = 15  # with no announcement, since those are lost while Redis is down

    def read(self) -> object | None:
        """What the page does not have yet, if anything."""
        raise NotImplementedError

    def ask(self, wish: bytes) -> None:
        """Takes a choice from the browser, as JSON. Most parts offer none."""


@dataclass
class Fragment(Part):
    """A part that is HTML.

    `stamp` is a cheap value that changes whenever the content does. A context with a true `ticking` shows a time that
    is still running, and is reread every second.
    """

    template: str
    context: Callable[[], Context]
    stamp: Callable[[], object] = object
    _stamped: object = field(default_factory=object, init=False)
    _sent: str | None = field(default=None, init=False)

    def render(self) -> str:
        context = self.context()
        self.reread_s = 1 if context.get("ticking") else Part.reread_s
        return render_to_string(f"dashboard/parts/{self.template}.html", context)

    def read(self) -> str | None:
        if (stamp := self.stamp()) == self._stamped:
            return None
        self._stamped, before, self._sent = stamp, self._sent, self.render()
        return None if self._sent == before else self._sent


@dataclass(frozen=True)
class Page:
    template: str
    parts: Mapping[str, Part]
    context: Context = field(default_factory=dict)
    job: int | None = None  # the only one whose changes concern it
