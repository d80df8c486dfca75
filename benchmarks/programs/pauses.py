"""Prints, as JSON, how long a copy of 100 MiB takes on all ranks at once, and each kind of checkpoint of it."""

import json
import statistics
import time

import numpy as np

import closeranks as cr

cr.init()
cr.load_checkpoint()
model, spare = np.ones(100 << 17), np.ones(100 << 17)
actions = {
    "copy": lambda: np.copyto(spare, model),
    "global": lambda: cr.checkpoint({"weights": model}),
    "local": lambda: cr.checkpoint(None, {"weights": model}),
    "lazy": lambda: cr.checkpoint({"weights": model}, lazy=True),
}
pauses = {name: [] for name in actions}
for name, action in actions.items():
    for _ in range(25):
        model += 1
        cr.barrier()
        began = time.perf_counter()
        action()
        pauses[name].append(cr.allreduce(time.perf_counter() - began, "max"))
if cr.rank() == 0:
    print(json.dumps({name: [statistics.median(times), max(times)] for name, times in pauses.items()}))
