import json

import pytest
from harness import kinds, wait_for, write_script

pytestmark = pytest.mark.any_database


def submit(cluster, folder, values=(1,), **keys):
    parameters = {"x": {"values": values}, "net": {"parameters": {"depth": {"value": 3}}}}
    file = {"program": "train.py", "method": "grid", "metric": {"name": "loss"}, "parameters": parameters} | keys
    (folder / "sweep.yaml").write_text(json.dumps(file))
    return int(cluster.cli("sweep", "--detach", "sweep.yaml", cwd=folder).stdout)


def finish(cluster, sweep):
    """The trials' jobs, each of which has succeeded."""
    wait_for(lambda: not cluster.api.get(f"sweeps/{sweep}")["active"], 60)
    jobs = [trial["job"] for trial in cluster.api.get(f"sweeps/{sweep}/trials")]
    assert [cluster.wait(job) for job in jobs]
    return jobs


def run(cluster, folder, *args, **keys):
    return finish(cluster, submit(cluster, folder, *args, **keys))


def metrics(cluster, job):
    found = {}
    for point in cluster.api.each(f"jobs/{job}/metrics"):
        found.setdefault(point["name"], []).append(point["value"])
    return found


def test_a_trial_has_its_parameters_and_repeat_and_logs_without_init(cluster, tmp_path):
    script = """
        import json, sys
        import closeranks as cr
        assert cr.params() == json.load(open(sys.argv[1].removeprefix("--config=")))
        print("loss=0.3")
        cr.log(loss=1 / 3, seen=cr.params()["x"] * 100 + cr.params()["net"]["depth"] * 10 + cr.repeat())
        print("loss=0.3")
        (cr.output_dir() / "model").write_text("weights")
    """
    write_script(tmp_path, script)
    command = ["${interpreter}", "${program}", "--config=${args_json_file}"]
    jobs = run(cluster, tmp_path, repeats=2, command=command)
    assert [metrics(cluster, job) for job in jobs] == [{"loss": [1 / 3], "seen": [130 + repeat]} for repeat in (0, 1)]
    assert cluster.outputs(jobs[0]) == {"model": b"weights"}


def test_a_job_that_is_no_trial_has_no_parameters_and_its_prints_are_no_metrics(cluster, tmp_path):
    write_script(tmp_path, "import closeranks as cr; print('loss=1', cr.params(), cr.repeat())")
    job = cluster.run("-n", 1, "train.py", cwd=tmp_path)["id"]
    assert "loss=1 {} 0" in cluster.logs(job)
    assert metrics(cluster, job) == {}


def test_what_a_gang_logs_counts_and_not_what_it_prints(cluster, tmp_path):
    script = """
        import closeranks as cr
        cr.init()
        for step in (3, 6):
            print(f"loss={1 / step:.1f}")
            cr.log(loss=cr.allreduce(0.5 / step))
    """
    write_script(tmp_path, script)
    (job,) = run(cluster, tmp_path, ranks=2)
    assert metrics(cluster, job) == {"loss": [1 / 3, 1 / 6] * 2}


def test_a_shell_script_prints_its_metric_and_a_retry_does_not_double_it(cluster, tmp_path):
    script = """\
        #!/bin/sh
        echo "epoch=1 loss=0.5, val_loss=9"
        echo "epoch=2 loss=1e-3, val_loss=9"
        [ -e tried ] || { touch tried; kill -9 $$; }
        printf loss=0.25
    """
    write_script(tmp_path, script, "train.sh").chmod(0o755)
    (job,) = run(cluster, tmp_path, program="train.sh", command=["./train.sh"])
    assert kinds(cluster.job(job)) == [("signal", "restart")]
    assert metrics(cluster, job) == {"loss": [0.5, 0.001, 0.25]}


def test_trials_read_the_submit_folder_and_write_into_neither_it_nor_each_other(cluster, tmp_path):
    script = """
        import os, pathlib, sys
        import closeranks as cr
        x = str(cr.params()["x"])
        os.mkdir("fresh")
        for name in ("checkpoint.pt", "out/log.txt", "tracked.txt"):
            with open(name, "a") as file:
                file.write(x)
        pathlib.Path(__file__).with_name("beside.txt").open("x").write(x)
        print("loss=" + open("data/ignored.txt").read())
        os.remove("data/ignored.txt")
    """
    files = {"checkpoint.pt": "old", "out/log.txt": "old", "tracked.txt": "old", "data/ignored.txt": "7"}
    for name, text in (files | {".gitignore": "*.pt\nout\ndata", "train.py": script}).items():
        write_script(tmp_path, text, name)
    command = ["${interpreter}", "${program}", "checkpoint.pt"]  # which makes it an input too
    jobs = run(cluster, tmp_path, [1, 2, 3, 4], parallel=2, command=command)
    for x, job in enumerate(jobs, 1):
        written = dict.fromkeys(("checkpoint.pt", "out/log.txt", "tracked.txt"), b"old%d" % x)
        assert cluster.outputs(job) == written | {"beside.txt": b"%d" % x}
        assert metrics(cluster, job) == {"loss": [7]}
    assert {name: (tmp_path / name).read_text() for name in files} == files
    assert not {"fresh", "beside.txt"} & {path.name for path in tmp_path.iterdir()}


WANDB = """
    import os, sys

    def refuse(event, args):
        if event == "socket.getaddrinfo" or (event == "socket.connect" and args[0].family.name != "AF_UNIX"):
            os._exit(9)
        if event == "subprocess.Popen" and "wandb" in str(args[1]):
            os._exit(8)

    sys.addaudithook(refuse)
    import numpy as np
    import wandb

    wandb.login()
    with wandb.init(project="p", mode="online", config={"x": 0, "epochs": 2, "net": {"width": 8, "depth": 1}}) as run:
        wandb.config.update({"x": -1})
        assert dict(wandb.config) == {"x": 5, "epochs": 2, "net": {"width": 8, "depth": 3}}
        assert wandb.init() is run and isinstance(run, wandb.Run)
        for epoch in range(wandb.config.epochs):
            loss = np.float32(run.config["x"] - epoch)
            wandb.log({"val": {"loss": loss}, "note": "7", "row": np.ones(3)}, step=epoch)
        run.log({"train/acc": 0.5}, commit=False)
        run.summary["best"] = run.summary["val"]["loss"]
        wandb.summary.update({"best": 3})
        with open(os.path.join(wandb.run.dir, "model.pt"), "w") as file:
            file.write("weights")
"""


@pytest.mark.parametrize("command", [["${interpreter}", "${program}"], ["sh", "-c", "python train.py"]])
def test_a_script_for_wandb_gets_its_parameters_and_reports_without_any_network(cluster, tmp_path, command):
    write_script(tmp_path, WANDB)
    (tmp_path / "wandb").mkdir()  # as earlier runs leave it
    (job,) = run(cluster, tmp_path, [5], metric={"name": "val.loss"}, command=command)
    assert metrics(cluster, job) == {"val.loss": [5, 4], "train/acc": [0.5], "best": [4, 3]}
    assert cluster.outputs(job) == {"wandb/files/model.pt": b"weights"}


def test_a_program_of_a_trial_keeps_its_own_sitecustomize(cluster, tmp_path):
    write_script(tmp_path, "print('loss=1')", "site/sitecustomize.py")
    write_script(tmp_path, "import sitecustomize; assert sitecustomize.__file__.endswith('site/sitecustomize.py')")
    (job,) = run(cluster, tmp_path, env={"PYTHONPATH": "site"})
    assert metrics(cluster, job) == {"loss": [1]}


def test_a_trial_whose_node_has_gone_starts_over_on_another_and_doubles_nothing(new_cluster, tmp_path):
    cluster = new_cluster("--nodes", 0).start()
    script = """
        import os, signal
        print("loss=2")
        if os.environ["CLOSERANKS_ATTEMPT"] == "0":
            signal.pause()
        print("loss=1")
    """
    write_script(tmp_path, script)
    first = cluster.join("first")
    sweep = submit(cluster, tmp_path)
    job = wait_for(lambda: cluster.api.get(f"sweeps/{sweep}/trials"))[0]["job"]
    cluster.join("second")
    wait_for(lambda: metrics(cluster, job))
    first.terminate()
    assert finish(cluster, sweep) == [job]
    assert metrics(cluster, job) == {"loss": [2, 1]}
