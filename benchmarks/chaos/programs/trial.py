"""A trial whose early values differ from its result."""

import time
from pathlib import Path

import closeranks as cr

a = cr.params()["a"]
for left in (2, 1, 0):
    time.sleep(0.1)
    print(f"loss={a * a + left}", flush=True)
Path("result.txt").write_text(str(a * a))
