"""Users' own programs: how they start, what they see, and what they leave."""

import json
import os
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from harness import ROOT, is_gone, kinds, latest, wait_for, write_script


def test_a_script_runs_in_the_submit_directory_with_its_neighbours_and_arguments(cluster, tmp_path):
    write_script(tmp_path, "VALUE = 'beside'", "code/helper.py")
    write_script(
        tmp_path,
        """
        import os, sys, helper, closeranks as cr
        cr.init()
        print(helper.VALUE, sys.argv[1:], os.getcwd(), os.environ["RANK"], cr.world_size(), __name__)
        print("to stderr", file=sys.stderr)
        """,
        "code/train.py",
    )
    done = cluster.cli("run", "-n", 2, "code/train.py", "-n", "a b", "--output", "$HOME", cwd=tmp_path)
    assert f"[1] beside ['-n', 'a b', '--output', '$HOME'] {tmp_path} 1 2 __main__" in done.stdout
    assert "[0] to stderr" in done.stderr
    assert cluster.url in done.stderr


def test_modules_executables_and_several_apps(cluster, tmp_path):
    summed = "import closeranks as cr, os; cr.init(); print('{}', os.environ['CLOSERANKS_APP_RANK'], cr.allreduce(1))"
    write_script(tmp_path, summed.format("module"), "package/__main__.py")
    write_script(tmp_path, summed.format("shell"), "inner.py")
    write_script(tmp_path, "#!/bin/sh\npython inner.py\n", "outer.sh").chmod(0o755)
    done = cluster.cli("run", "-n", 2, "-m", "package", ":", "-n", 1, "./outer.sh", cwd=tmp_path)
    assert sorted(done.stdout.splitlines()) == ["[0] module 0 3", "[1] module 1 3", "[2] shell 0 3"]


@pytest.mark.parametrize("before", [[], ["python", "-u"], [sys.executable]])
def test_a_replacement_runs_the_snapshot_and_not_the_edited_file(cluster, tmp_path, before):
    script = write_script(
        tmp_path,
        """
        import closeranks as cr, pathlib
        cr.init()
        pathlib.Path("train.py").write_text("raise SystemExit(5)")
        cr.barrier()
        cr.barrier()
        """,
    )
    assert kinds(cluster.run("-n", 2, "--kill", "1,0,1,0", *before, script, cwd=tmp_path)) == [("drill", "replace")]


def test_a_script_that_raises_shows_its_traceback_once(cluster, tmp_path):
    write_script(tmp_path, "import closeranks as cr\ncr.init()\ndef step():\n    raise ValueError('no data')\nstep()")
    done = cluster.cli("run", "-n", 4, "train.py", cwd=tmp_path, code=1)
    shown = done.stdout + done.stderr
    assert shown.count("Traceback") == 1
    assert 'File "train.py", line 4, in step' in shown
    assert "launcher" not in shown
    assert "same exception came twice" in shown.splitlines()[-1]
    id = cluster.api.get("jobs")[0]["id"]
    assert "ValueError: no data" in cluster.logs(id, "--attempt", 0)
    assert "ValueError: no data" in cluster.logs(id, "--attempt", 1)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-n 2 missing.py", "missing.py: no such file"),
        ("-n 2 kmeans missing.data -k 2", "no such file: missing.data"),
        ("-n 2 kmeans train.py -k 2 --sed 1", "--sed"),
        ("-n 2 --retires 1 train.py", "--retires"),
        ("-n 0 train.py", "-n takes"),
        ("-n 2", "name a program"),
        ("-n 2 --kill 1,2 train.py", "RANK,VERSION,CALL,ATTEMPT"),
        ("-n 2 --kill 2,0,0,0 train.py", "the ranks are 0 to 1"),
        ("-n 2 --map-by sideways train.py", "sideways"),
        ("-n 2 --env NOT_SET_HERE train.py", "NOT_SET_HERE"),
        ("-n 2 --output train.py/out train.py", "Not a directory"),
    ],
)
def test_a_missing_file_or_a_wrong_option_gets_one_line(cluster, tmp_path, words, message):
    write_script(tmp_path, "")
    done = cluster.cli("run", *words.split(), cwd=tmp_path, code=None)
    assert done.returncode != 0
    [line] = done.stderr.splitlines()
    assert message in line


def test_bad_data_ends_a_built_in_at_once_with_its_line(cluster, tmp_path):
    (tmp_path / "points.csv").write_text("1,2\n3,4\n5,oops\n7,8\n")
    job = cluster.run("-n", 2, "kmeans", "points.csv", "-k", 2, cwd=tmp_path, state="failed")
    assert kinds(job) == [("gave_up", "fail")]
    assert "line 3" in job["reason"]


def make_environment(folder, with_numpy):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    (packages / "only_here.py").write_text("VALUE = 1")
    for path in Path(np.__file__).parents[1].glob("numpy*") if with_numpy else ():
        (packages / path.name).symlink_to(path)
    return packages


def test_ranks_use_the_active_environment_which_needs_only_numpy(cluster, tmp_path):
    packages = make_environment(tmp_path / "env", with_numpy=True)
    write_script(tmp_path, "import only_here, closeranks as cr\ncr.init()\nprint(cr.allreduce(only_here.VALUE))")
    active = {"VIRTUAL_ENV": str(tmp_path / "env")}
    job = cluster.run("-n", 2, "--kill", "1,0,0,0", "train.py", cwd=tmp_path, env=active)
    assert cluster.logs(job["id"], "--rank", 1) == "2\n"
    assert all(attempt["warm"] for attempt in latest(job))

    (packages / "only_here.py").write_text("VALUE = 21")
    (packages / "installed_later.py").touch()
    assert "[0] 42" in cluster.cli("run", "-n", 2, "train.py", cwd=tmp_path, env=active).stdout


def test_a_script_without_the_library_needs_not_even_numpy(cluster, tmp_path):
    make_environment(tmp_path / "env", with_numpy=False)
    write_script(tmp_path, "import only_here, sys\nprint(sys.prefix)")
    assert cluster.cli("run", "-n", 1, "--python", "env", "train.py", cwd=tmp_path).stdout == f"{tmp_path / 'env'}\n"


@pytest.mark.parametrize("name", ["workers.py", "dashboard/plots.py", "controlplane/__init__.py", "secrets.py"])
def test_a_users_module_is_theirs_whatever_its_name(cluster, tmp_path, name):
    write_script(tmp_path, "MINE = True", name)
    module = name.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
    write_script(tmp_path, f"import closeranks as cr, {module}\ncr.init()\nassert cr.allreduce({module}.MINE)")
    cluster.run("-n", 2, "--retries", 0, "train.py", cwd=tmp_path)


PROBE = """
    import os
    {before}
    import atexit, json, multiprocessing, random, signal, tempfile, threading, time
    import numpy as np, threadpoolctl

    def twice(x):
        return 2 * x

    if __name__ == "__main__":
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            doubled = pool.apply(twice, (4,))
        x = np.random.default_rng(0).random((300, 300))
        print(json.dumps(dict(
            doubled=doubled,
            hash=hash("text"),
            product=float((x @ x).sum()),
            threads=[it["num_threads"] for it in threadpoolctl.threadpool_info()],
            promotion=np._core.multiarray._get_madvise_hugepage(),
            temp=tempfile.gettempdir(),
            zone=time.tzname,
            signals=[str(signal.getsignal(it)) for it in (signal.SIGTERM, signal.SIGCHLD, signal.SIGINT)],
            blocked=list(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
        )))
        print("draws", np.random.random(), random.random())
        unflushed = open(f"unflushed-{{os.environ['RANK']}}", "w")
        unflushed.write("kept")
        atexit.register(print, "atexit ran")
        threading.Timer(0.05, print, ["thread ran"]).start()
"""


@pytest.mark.any_database
@pytest.mark.parametrize(
    "before", ["", "os.environ['OMP_NUM_THREADS'] = '2'", "os.environ['NUMPY_MADVISE_HUGEPAGE'] = '0'"]
)
def test_a_warm_start_behaves_as_plain_python_does(cluster, tmp_path, before):
    write_script(tmp_path, PROBE.format(before=before))
    given = {"TZ": "EST5", "TMPDIR": str(tmp_path)}
    options = [word for name, value in given.items() for word in ("--env", f"{name}={value}")]
    job = cluster.run("-n", 2, *options, "train.py", cwd=tmp_path)
    warm = [cluster.logs(job["id"], "--rank", rank).splitlines() for rank in (0, 1)]
    assert all(attempt["warm"] for attempt in latest(job))
    assert (tmp_path / "unflushed-1").read_text() == "kept"

    fixed = {"PYTHONHASHSEED": "0", "OMP_NUM_THREADS": str(job["ranks"][0]["threads"]), "RANK": "0"}
    cold = subprocess.check_output(
        [sys.executable, "train.py"], cwd=tmp_path, env=os.environ | given | fixed, text=True
    )
    assert json.loads(warm[0][0]) == json.loads(cold.splitlines()[0]) | {"temp": "*****"}
    assert warm[0][2:] == cold.splitlines()[2:] == ["thread ran", "atexit ran"]
    assert not set(warm[0][1].split()[1:]) & set(warm[1][1].split())


def test_outputs_are_merged_and_a_clash_loses_neither_file(cluster, tmp_path):
    write_script(
        tmp_path,
        """
        import closeranks as cr, pathlib
        cr.init()
        (cr.output_dir() / "same.txt").write_text("same")
        (cr.output_dir() / "deep").mkdir()
        (cr.output_dir() / "deep" / "clash é.txt").write_text(str(cr.rank()))
        (pathlib.Path(__file__).parent / "beside.txt").write_text("beside the script")
        """,
    )
    cluster.cli("run", "-n", 2, "--output", "out", "train.py", cwd=tmp_path)
    fetched = {str(it.relative_to(tmp_path / "out")): it.read_text() for it in (tmp_path / "out").rglob("*.txt")}
    assert fetched == {
        "same.txt": "same",
        "deep/clash é.txt": "0",
        "deep/clash é.rank1.txt": "1",
        "beside.txt": "beside the script",
    }


def test_values_given_with_env_reach_the_ranks_and_are_masked_everywhere_else(cluster, tmp_path):
    write_script(tmp_path, "import os\nassert os.environ['KEY'][::-1] == 'drowssap-gnol'\nraise OSError(os.environ)")
    job = cluster.run("-n", 1, "--env", "KEY", "train.py", cwd=tmp_path, env={"KEY": "long-password"}, state="failed")
    shown = json.dumps([job, cluster.events(job["id"]), cluster.logs(job["id"])])
    assert "KEY" in shown
    assert not any(
        secret in shown
        for secret in ["long-password", *json.loads((cluster.home / "secrets.json").read_text()).values()]
    )


STUBBORN = """
    import os, pathlib, signal, subprocess, time
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    subprocess.run("setsid sh -c 'sleep 600 & echo $!' > orphan.tmp && mv orphan.tmp orphan", shell=True)
    time.sleep(600)
"""


def test_ctrl_c_cancels_and_leaves_no_process_not_even_one_that_fled(cluster, tmp_path):
    run = cluster.popen("run", "-n", 1, "--grace", 0.3, write_script(tmp_path, STUBBORN), cwd=tmp_path)
    id = int(run.stderr.readline().split()[1])
    wait_for((tmp_path / "orphan").exists)
    run.send_signal(signal.SIGINT)
    assert "cancelled" in run.communicate(timeout=30)[1]
    assert run.returncode == 1
    for pid in (int((tmp_path / "orphan").read_text()), latest(cluster.wait(id, "cancelled"))[0]["pid"]):
        wait_for(lambda pid=pid: is_gone(pid))


def test_a_closed_terminal_does_not_cancel(cluster, tmp_path):
    script = write_script(tmp_path, "import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)")
    run = cluster.popen("run", "-n", 1, script, cwd=tmp_path)
    id = int(run.stderr.readline().split()[1])
    run.send_signal(signal.SIGHUP)
    run.communicate()
    (tmp_path / "go").touch()
    cluster.wait(id)


def test_metrics_that_are_not_finite_stay_valid_json(cluster, tmp_path):
    source = "import closeranks as cr\ncr.init()\nfor it in 'nan', 'inf', '-inf', '1.5': cr.log(loss=float(it))"
    job = cluster.run("-n", 1, write_script(tmp_path, source))
    assert [it["value"] for it in cluster.api.get(f"jobs/{job['id']}/metrics")] == ["NaN", "Infinity", "-Infinity", 1.5]


def test_a_long_log_arrives_whole_and_in_order(cluster, tmp_path):
    script = write_script(
        tmp_path, "import sys\nfor i in range(100_000): print(i)\nsys.stdout.buffer.write(b'\\xff end')"
    )
    assert cluster.cli("run", "-n", 1, script).stdout.splitlines() == [*map(str, range(100_000)), "\ufffd end"]


def test_the_example_learns_its_weights_through_a_kill(cluster):
    done = cluster.cli("run", "-n", 4, "--kill", "2,40,0,0", ROOT / "examples" / "linear_regression.py")
    assert done.stdout == "[0] weights: [ 2.  -1.   0.5]\n"
    assert "Rank 2 went on" in done.stderr


def test_a_linked_script_finds_its_neighbours_also_in_spawned_children(cluster, tmp_path):
    write_script(tmp_path, "def one(): return 1", "real/workers/numbers.py")
    source = """
        import multiprocessing, sys
        from workers.numbers import one
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.apply_async(one).get(20), *sys.argv[1:])
    """
    (tmp_path / "link.py").symlink_to(write_script(tmp_path, source, "real/train.py"))
    done = cluster.cli("run", "-n", 1, "--retries", 0, "link.py", "--sep", ":", "x", ":", cwd=tmp_path)
    assert done.stdout == "1 --sep : x :\n"
    assert "output file" not in done.stderr


def test_an_exit_code_comes_with_the_last_error_line(cluster, tmp_path):
    script = write_script(tmp_path, "import argparse; argparse.ArgumentParser().parse_args()")
    job = cluster.run("-n", 1, "--retries", 0, script, "--rate", state="failed")
    assert "unrecognized arguments: --rate" in job["reason"]
