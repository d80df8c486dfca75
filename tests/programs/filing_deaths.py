"""Runs the habits of filing.py with no cluster, each attempt in a process of its own, and prints what differs.

An attempt dies at a collective or in a checkpoint. The next starts from the last checkpoint, the stored one or none.
"""

import os
import random
import sys
import tempfile
import traceback
from pathlib import Path

import filing

from closeranks.runtime.outputs.aside import OUTPUTS
from closeranks.runtime.outputs.folder import OutputFolder

STEPS, STORED = 6, 2


def attempt(folder, version, death):
    """`death` counts half steps."""
    outputs = OutputFolder(folder, print)
    outputs.begin(version)
    outputs.watch()
    habits = filing.begin(outputs.path)
    outputs.on_load()
    if version:
        outputs.end_setup(version)
    filing.advance(habits, range(version, STEPS))
    for step in range(version, STEPS + 1):
        outputs.mark_first_call(step)
        if death == 2 * step or step == STEPS:
            os._exit(0)
        filing.advance(habits)
        outputs.mark(step + 1, step, STORED * (step >= STORED))
        if death == 2 * step + 1:
            os._exit(0)
        filing.advance(habits)


def run(deaths):
    with tempfile.TemporaryDirectory() as temporary:
        (outputs := Path(temporary, OUTPUTS)).mkdir()
        version = 0
        for death, back_to in [*deaths, (-1, 0)]:
            death = death if death < 0 else max(death, 2 * version)
            if not (pid := os.fork()):
                try:
                    attempt(outputs.parent, version, death)
                finally:
                    traceback.print_exc()
                    os._exit(1)
            os.waitpid(pid, 0)
            version = min(death // 2, back_to) if death // 2 >= STORED or back_to == STEPS else 0
        return {str(it.relative_to(outputs)): it.read_text() for it in outputs.rglob("*") if it.is_file()}


clean, dice = run([]), random.Random(0)
singles = [(death, back_to) for death in range(2 * STEPS + 1) for back_to in (STEPS, STORED, 0)]
for deaths in [*([it] for it in singles), *(dice.choices(singles, k=3) for _ in range(int(sys.argv[1])))]:
    if differences := run(deaths).items() ^ clean.items():
        print(deaths, sorted(differences), flush=True)
print(len(clean), "files")
