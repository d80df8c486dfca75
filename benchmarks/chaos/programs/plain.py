"""A script without the library. It keeps its own checkpoint file, and starts a process that it never ends."""

import hashlib
import os
import subprocess
import time
from pathlib import Path

STEPS = 20

subprocess.Popen(["sleep", "3600"], start_new_session=True)
own, draft = (Path(f"state-{os.environ['RANK']}{suffix}") for suffix in (".txt", ".part"))
trail = own.read_text().split() if own.exists() else [os.environ["RANK"]]
while len(trail) <= STEPS:
    time.sleep(0.1)
    trail.append(hashlib.sha256(trail[-1].encode()).hexdigest())
    draft.write_text("\n".join(trail))
    draft.replace(own)
    print("step", len(trail), flush=True)
