"""One loop for both launchers: `stepping.py closeranks|gloo FOLDER PAUSE_S`.

After each collective a rank appends its pid and the time to a file of its own. The loop ends once FOLDER/enough exists.
"""

import os
import sys
import time
from pathlib import Path

library, folder, pause_s = sys.argv[1], Path(sys.argv[2]), float(sys.argv[3])

if library == "gloo":
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    model = torch.zeros(1000)
    allreduce, checkpoint = dist.all_reduce, lambda model: None
else:
    import numpy as np

    import closeranks as cr

    cr.init()
    version, model, _ = cr.load_checkpoint()
    model = model if version else np.zeros(1000, np.float32)
    allreduce, checkpoint = cr.allreduce, cr.checkpoint

with (folder / f"rank-{os.environ['RANK']}").open("a", buffering=1) as times:
    while not model[0]:
        model[0] = (folder / "enough").exists()
        allreduce(model)
        print(os.getpid(), time.time(), file=times)
        checkpoint(model)
        time.sleep(pause_s)
