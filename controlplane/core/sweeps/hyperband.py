"""Early stopping by W&B's rule: at each band, only the best 1/eta of the trials that have got there go on."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from controlplane.core.sweeps.document import Entry

MOST_BANDS = 100


@dataclass(frozen=True)
class Hyperband:
    bands: tuple[int, ...]  # a band's score is the one that follows so many others
    eta: float
    strict: bool  # judge a trial by its score at the band, and not by its best so far

    def thresholds(self, peers: Iterable[Sequence[float]]) -> list[float]:
        """From each trial's scores at the bands that it has passed. A lower score is better."""
        at_band: list[list[float]] = [[] for _ in self.bands]
        for passed in peers:
            for scores, score in zip(at_band, passed, strict=False):
                scores.append(score)
        return [sorted(scores)[int(len(scores) / self.eta)] if scores else math.inf for scores in at_band]

    def stops(self, passed: Sequence[float], best: float, thresholds: Sequence[float]) -> bool:
        return bool(passed) and (passed[-1] if self.strict else best) > thresholds[len(passed) - 1]


def read(entry: Entry) -> Hyperband:
    given = entry.mapping(("type", "min_iter", "max_iter", "s", "eta", "strict"))
    entry.required("type").choice(["hyperband"])
    eta = float(min(given["eta"].number(above=1), 1000)) if "eta" in given else 3.0
    if "max_iter" in given and ("s" in given or "min_iter" not in given):
        last = given["max_iter"].whole(1)
        bands = [last / eta**power for power in range(1, entry.required("s").whole(1, MOST_BANDS) + 1)]
    elif "min_iter" in given:
        first, last = given["min_iter"].whole(1), given["max_iter"].whole(1) if "max_iter" in given else 2**40
        bands = [band for power in range(MOST_BANDS) if (band := first * eta**power) <= last]
    else:
        entry.refuse("needs `min_iter`, or `max_iter` and `s`")
    if not (whole := sorted({int(band) for band in bands if band >= 1})):
        entry.refuse("leaves no iteration at which to stop a trial. Raise `max_iter`")
    return Hyperband(tuple(whole), eta, "strict" in given and given["strict"].flag())
