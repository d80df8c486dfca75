"""`goodput.py STEPS FOLDER`: steps of 100 ms on a model of 1 MiB. Prints the share of the time that went to them.

A step sleeps, as if an accelerator worked, so that four ranks do not need four cores.
"""

import os
import sys
import time
from pathlib import Path

import numpy as np

import closeranks as cr

cr.init()
Path(sys.argv[2], str(cr.rank())).write_text(str(os.getpid()))
began = cr.broadcast(time.time())
version, model, _ = cr.load_checkpoint()
model = model if version else np.zeros(1 << 18, np.float32)
own_s = []
for _ in range(version, int(sys.argv[1])):
    step_began = time.perf_counter()
    time.sleep(0.1)
    gradient = np.ones_like(model)
    own_s.append(time.perf_counter() - step_began)
    model += cr.allreduce(gradient)
    cr.checkpoint(model)
assert model[0] == int(sys.argv[1]) * cr.world_size()
if cr.rank() == 0:
    print(int(sys.argv[1]) * np.median(own_s or [0.1]) / (time.time() - began))
