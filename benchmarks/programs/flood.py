"""`flood.py print|log` does that without pause. `flood.py time` prints the mean cost of `cr.log`, in seconds."""

import itertools
import sys
import time

import closeranks as cr

CALLS = 100_000

cr.init()
if sys.argv[1] == "time":
    costs_s = []
    for names in (["loss"], ["loss", "accuracy", "rate"]):
        values, began = dict.fromkeys(names, 1 / 3), time.perf_counter()
        for _ in range(CALLS):
            cr.log(**values)
        costs_s.append((time.perf_counter() - began) / CALLS)
    print(*costs_s)
else:
    for step in itertools.count():
        if sys.argv[1] == "log":
            cr.log(loss=step)
        else:
            print(f"step {step} " * 500)
