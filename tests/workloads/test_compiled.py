"""Kernels are compiled once on a machine, and again when their sources change."""

import importlib
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.any_database

HELPER = """
from workers.workloads.compiled import helper

@helper()
def scale(x):
    return x * {}
"""
PROGRAM = """
from scaling import scale
from workers.workloads.compiled import kernel

@kernel("f8(f8)")
def scaled(x):
    return scale(x)

print(scaled(1.0), "loaded" if scaled.stats.cache_hits else "compiled")
"""


@pytest.fixture
def sources(tmp_path):
    folder = tmp_path / "sources"
    folder.mkdir()
    (folder / "scaling.py").write_text(HELPER.format(2))
    (folder / "program.py").write_text(PROGRAM)
    return folder


def run_together(count, sources, cache):
    command, environment = [sys.executable, "-B", sources / "program.py"], os.environ | {"XDG_CACHE_HOME": str(cache)}
    processes = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) for _ in range(count)]
    return sorted(process.communicate()[0].strip() for process in processes)


def test_one_of_the_processes_that_start_together_compiles_until_a_helper_changes(sources, tmp_path):
    assert run_together(2, sources, tmp_path / "cache") == ["2.0 compiled", "2.0 loaded"]
    assert sorted(path.name for path in sources.iterdir()) == ["program.py", "scaling.py"]
    (sources / "scaling.py").write_text(HELPER.format(3))
    assert run_together(1, sources, tmp_path / "cache") == ["3.0 compiled"]


def test_kernels_run_where_no_cache_can_be_written(sources):
    assert run_together(1, sources, sources / "program.py" / "cache") == ["2.0 compiled"]


@pytest.mark.parametrize("name", ["kmeans", "mf"])
def test_a_built_in_compiles_nothing_in_a_second_process(name):
    importlib.import_module(f"workers.workloads.{name}")
    program = f"""
from numba.core import event
with event.install_recorder("numba:run_pass") as passes:
    import workers.workloads.{name}
print(len(passes.buffer))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "0\n"
