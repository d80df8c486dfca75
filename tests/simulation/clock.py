"""Simulated time, and the network that it drives."""

import heapq
import itertools
from dataclasses import dataclass

EPOCH = 1_800_000_000.0


class Clock:
    """Stands in for the `time` module."""

    def __init__(self):
        self.now, self._due, self._order = EPOCH, [], itertools.count()

    def time(self):
        return self.now

    monotonic = time

    def after(self, delay_s, event, *arguments):
        heapq.heappush(self._due, (self.now + delay_s, next(self._order), event, arguments))

    def next_event(self, until):
        """Moves on to it, or else to `until`."""
        if not self._due or self._due[0][0] > until:
            self.now = max(self.now, until)
            return None
        self.now, _, event, arguments = heapq.heappop(self._due)
        return event, arguments


@dataclass(frozen=True)
class Weather:
    loss: float
    repeats: float
    lateness: float


class Line:
    """One direction between a node and Redis."""

    MOST_LOST_IN_A_ROW = 2  # or else a node that is well could be silent for as long as a lost one
    LATEST_S = 1.5

    def __init__(self, world):
        self._world, self._lost = world, 0

    def carry(self, deliver, *message):
        world = self._world
        rng, weather = world.rng, world.weather
        if self._lost < self.MOST_LOST_IN_A_ROW and rng.random() < weather.loss:
            self._lost += 1
            world.tally["messages lost"] += 1
            return
        self._lost = 0
        late = rng.random() < weather.lateness
        world.tally["messages late"] += late
        world.clock.after(rng.uniform(0, self.LATEST_S) if late else 0.001, deliver, *message)
        if rng.random() < weather.repeats:
            world.tally["messages repeated"] += 1
            world.clock.after(rng.expovariate(0.4), deliver, *message)
