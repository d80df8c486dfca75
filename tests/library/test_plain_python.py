"""Under plain `python`, a program is a world of one."""

import subprocess
import sys

import pytest
from harness import ROOT, clean_environment


def python(*words, cwd=None):
    return subprocess.run(
        [sys.executable, *map(str, words)], cwd=cwd, env=clean_environment(), capture_output=True, text=True
    )


def test_every_call_works_and_outputs_go_to_the_current_folder(tmp_path):
    done = python(ROOT / "tests/programs/mixed.py", 3, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "steps-0.txt").read_text() == "0\n1\n2\n"
    assert "version 2: first=" in done.stderr


def test_it_loads_nothing_but_numpy():
    done = python("-c", "import closeranks as cr, sys; cr.init(); cr.barrier(); print(*sys.modules)")
    assert "numpy" in done.stdout
    assert not {"redis", "django", "celery", "msgspec"} & set(done.stdout.split())


@pytest.mark.parametrize(
    ("calls", "message"),
    [
        ("cr.rank()", "call closeranks.init() first"),
        ("cr.init(); cr.finalize(); cr.barrier()", "finalize() has been called"),
        ("cr.init(); cr.fail('no data')", "no data"),
        ("cr.init(); cr.allreduce(1, 'mean')", "unknown op 'mean'"),
        ("cr.init(); cr.allreduce(np.ones(1), 'bit_or')", "cannot combine an array of float64"),
        ("cr.init(); cr.allreduce(np.broadcast_to(1, 3))", "read-only"),
        ("cr.init(); cr.allreduce({})", "not a dict"),
        ("cr.init(); cr.broadcast(1, root=1)", "root=1 is not a rank"),
        ("cr.init(); cr.alltoall([1, 2])", "one item for each"),
        ("cr.init(); cr.log(loss='high')", "a metric is a number"),
    ],
)
def test_a_wrong_call_says_what_is_wrong(calls, message):
    done = python("-c", f"import closeranks as cr, numpy as np; {calls}")
    assert done.returncode == 1
    assert message in done.stderr.splitlines()[-1]
