"""Who in a job is waiting for whom, by what the nodes last reported."""

from controlplane.core.terms import JobState
from controlplane.core.waits import Signs, Waits, who_waits
from controlplane.models import Job
from controlplane.services.goodput import Seconds


def of_job(job: Job) -> Waits:
    ranks = job.ranks.filter(number__lt=job.size)
    if job.state != JobState.RUNNING or not ranks.filter(attempt__waiting_since__isnull=False).exists():
        return who_waits(())
    signs = (Seconds(f"attempt__{sign}_since") for sign in ("waiting", "stopped", "idle"))
    return who_waits(map(Signs._make, ranks.values_list("number", "attempt__phase", "attempt__ending", *signs)))
