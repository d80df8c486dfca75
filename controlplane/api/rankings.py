"""The route for a sweep's trials in any order."""

from django.http import HttpResponse
from ninja import Query, Router
from pydantic import Field

from controlplane.api.auth import UserRequest
from controlplane.api.responses import Id, Text, find, link_next
from controlplane.api.sweeps import TrialOut, TrialsQuery
from controlplane.models import Sweep, Trial
from controlplane.services.sweeps import columns

router = Router(tags=["sweeps"])


class RankingQuery(TrialsQuery):
    cursor: str = Field("", pattern="^[0-9]{0,9}$", description="How many trials to skip.")
    sort: Text = Field(
        "",
        description="`value`, `context`, `repeat`, `state`, `job`, `params.NAME` or `metrics.NAME`, with a minus for "
        f"descending. Of the metrics beside the sweep's own, the first {columns.MOST_METRICS} can be named.",
    )


@router.get("/sweeps/{id}/ranking", response=list[TrialOut])
def rank_trials(request: UserRequest, response: HttpResponse, id: Id, query: Query[RankingQuery]) -> list[Trial]:
    """The best first, or by `sort`. While the sweep runs, trials move between pages."""
    trials = columns.trials_of(find(Sweep.objects.all(), f"sweep {id}", id=id))
    rows = trials.in_order(trials.having(query.context, query.state), query.sort)
    start = int(query.cursor or 0)
    end = start + query.limit
    link_next(request, response, str(end) if end < len(rows) else None)
    return trials.fetch(rows[start:end])
