"""The ledgers of the jobs that have not ended, which the reconciler keeps from one step to the next.

It is their only writer, but for users' wishes. A job is read again when a wish wakes the reconciler, and on its timer.
"""

from collections import Counter
from collections.abc import Collection, Iterable

from django.db.models import Q

from controlplane.core.terms import ACTIVE_STATES, JobState
from controlplane.models import Job
from controlplane.services.fleet import Fleet
from controlplane.services.ledger import Ledger

QUEUE_DEPTH = 1000  # waiting jobs held at a time, by priority and age


class Books:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self.ledgers: dict[int, Ledger] = {}
        self._has_whole_queue, self._held = False, 0  # when it was last read

    def add(self, jobs: Iterable[Job], now: float) -> list[Ledger]:
        added = {job.id: Ledger(job, self._fleet, now) for job in jobs}
        self.ledgers |= added
        return list(added.values())

    def read(self, wanted: Q, now: float) -> list[Ledger]:
        return self.add(Job.objects.filter(wanted), now)

    def get(self, ids: Collection[int], now: float) -> list[Ledger]:
        # The web server prunes checkpoints without a word, and so may have taken the one that a job started from.
        if missing := [id for id in ids if id not in self.ledgers or self.ledgers[id].job.start_checkpoint_id]:
            self.read(Q(id__in=missing), now)
        return [self.ledgers[id] for id in ids if id in self.ledgers]

    def read_queue(self, now: float) -> None:
        queued = Job.objects.filter(state=JobState.QUEUED).order_by("-policy__priority", "id")
        first = set(queued.values_list("id", flat=True)[:QUEUE_DEPTH])
        self._has_whole_queue = len(first) < QUEUE_DEPTH
        self.ledgers = {id: it for id, it in self.ledgers.items() if id in first or not it.is_new}
        if missing := first - self.ledgers.keys():
            self.read(Q(id__in=missing), now)
        self._held = len(self.ledgers)

    def contenders(self, now: float, also: Collection[int]) -> tuple[list[Ledger], set[int]]:
        """The jobs that bear on who gets a slot, oldest first; and those of them behind which others were left out.

        Of new jobs that are alike, no more can start than there are free slots, and the next one waits for them all.
        """
        if not self._has_whole_queue and len(self.ledgers) < self._held // 2:
            self.read_queue(now)
        active = [it for it in self.ledgers.values() if it.job.state in ACTIVE_STATES]
        seated = Counter(rank.node_id for it in active if not it.is_new for rank in it.ranks if rank.seated)
        free = sum(max(0, node.slots - seated[id]) for id, node in self._fleet.rows.items())
        lines: dict[bytes, list[Ledger]] = {}
        chosen, last = [], set()
        for ledger in sorted(active, key=lambda it: it.job.id):
            line = lines.setdefault(ledger.kind, []) if ledger.is_new else []
            if len(line) <= free or ledger.job.id in also:
                line.append(ledger)
                chosen.append(ledger)
            else:
                last.add(line[-1].job.id)
        return chosen, last

    def close_ended(self, ledgers: Iterable[Ledger]) -> None:
        for ledger in ledgers:
            if ledger.job.state not in ACTIVE_STATES:
                self.ledgers.pop(ledger.job.id, None)
