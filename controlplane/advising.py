"""The process that finds `bayes`'s points for the reconciler: a question on each line in, a point on each line out."""

import json
import os
import sys
import time

from controlplane import boot

LATEST, BEST = 1000, 50  # the trials that a suggestion learns from. TPE's time grows with their number


def _suggest(sweep: int, file: int, context: str, number: int) -> object:
    from controlplane.core.sweeps import tpe
    from controlplane.core.sweeps.progress import TrialState
    from controlplane.models import Trial
    from controlplane.services.sweeps.files import plan_of

    plan = plan_of(file)
    goal, space = plan.spec.goal, plan.spec.contexts[context].space
    assert goal is not None
    trials = Trial.objects.filter(sweep=sweep, repeat=0, context=context, planned=True)
    trials = trials.exclude(state=TrialState.CANCELLED).only("params_json", "state", "value", "bands_json")
    chosen = {it.id: it for it in trials.order_by("-id")[:LATEST]}
    if len(chosen) == LATEST:
        best = trials.filter(state=TrialState.SUCCEEDED).order_by("-value" if goal.maximize else "value", "id")
        chosen |= {it.id: it for it in best[:BEST]}
    history = [
        tpe.Past(params, TrialState(it.state), goal.score(it.value), len(json.loads(it.bands_json)))
        for _, it in sorted(chosen.items())
        if space.holds(params := it.params)  # the file may have been submitted again since the question
    ]
    return tpe.suggest(space, history, f"{plan.seed} {number} {context}")


def main() -> None:
    os.nice(5)
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    boot.configure()
    import optuna  # noqa: F401  # while the first trials run
    from django.db import DatabaseError, InterfaceError, connection

    asker = os.getppid()
    for line in sys.stdin:
        while os.getppid() == asker:
            try:
                print(json.dumps(_suggest(*json.loads(line))), flush=True)
                break
            except (DatabaseError, InterfaceError):
                connection.close()
                time.sleep(0.5)
            except BrokenPipeError:
                os._exit(0)


if __name__ == "__main__":
    main()
