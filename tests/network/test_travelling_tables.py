"""A built-in's table in several files, on nodes that cannot see it."""

import numpy as np
import pytest


@pytest.mark.any_database
@pytest.mark.parametrize("source", ["../data", "{folder}", "{folder}/part-{{rank}}.csv"])
def test_shards_travel_and_are_not_mixed_with_a_nodes_own_files_of_the_same_name(lab, tmp_path, source):
    folder, here = tmp_path / "data", tmp_path / "project"
    folder.mkdir()
    here.mkdir()
    for number in range(2):
        (folder / f"part-{number}.csv").write_text(f"x,y\n{number},10\n{number},20\n")
    for host in lab.hosts:
        host.run("mkdir", "-p", folder)
        for number in range(3):
            host.write(folder / f"part-{number}.csv", "x,y\n7,7\n")
    job = lab.run("-n", 2, "--map-by", "node", "kmeans", source.format(folder=folder), "-k", 1, cwd=here)
    outputs = lab.outputs(job["id"])
    assert np.loadtxt(outputs["centroids.csv"].splitlines(), delimiter=",").tolist() == [0.5, 15]
    assert len(outputs["labels.csv"].split()) == 4
