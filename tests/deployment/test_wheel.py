"""The wheel, installed outside the checkout."""

import json
import subprocess
import sys
import urllib.request
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
from harness import ROOT, kinds
from packaging.requirements import Requirement

pytestmark = pytest.mark.any_database


def python(*words, interpreter=sys.executable):
    done = subprocess.run([interpreter, *words], cwd="/", capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def dependencies(distribution, extras=()):
    for requirement in map(Requirement, distribution.requires or ()):
        if not requirement.marker or any(requirement.marker.evaluate({"extra": it}) for it in ("", *extras)):
            yield (needed := metadata.distribution(requirement.name))
            yield from dependencies(needed, requirement.extras)


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """It has the project from the wheel alone, and links to the tests' copies of just what the wheel asks for."""
    folder = tmp_path_factory.mktemp("installed")
    interpreter = folder / "env" / "bin" / "python"
    python("-m", "build", "--no-isolation", "--outdir", folder, ROOT)  # through the sdist, which is so tried too
    python("-m", "venv", "--without-pip", folder / "env")
    python("-m", "pip", "--python", interpreter, "install", "--no-deps", "--no-index", *folder.glob("*.whl"))
    packages = Path(python("-c", "import sysconfig; print(sysconfig.get_path('purelib'))", interpreter=interpreter))
    (installed,) = metadata.distributions(path=[str(packages)])
    tops = {file.parts[0]: it for it in dependencies(installed) for file in it.files}
    for top in tops.keys() - {"..", "__pycache__"}:
        (packages / top).symlink_to(tops[top].locate_file(top))
    return folder / "env"


def test_k_means_gives_the_same_bytes_with_faults_and_the_dashboard_has_its_files(environment, new_cluster, tmp_path):
    home = new_cluster(command=str(environment / "bin" / "closeranks"))
    np.savetxt(tmp_path / "s1.data", np.random.default_rng(0).integers(0, 10**6, (5000, 2)), fmt="%d")
    kmeans = ("kmeans", "s1.data", "-k", 15, "--seed", 1)

    home.cli("run", "-n", 4, "--output", "clean", *kmeans, cwd=tmp_path)
    home.cli("run", "-n", 4, "--output", "faulty", "--kill", "1,1,0,0", "--kill", "0,2,0,0", *kmeans, cwd=tmp_path)

    clean, faulty = ((tmp_path / name / "centroids.csv").read_bytes() for name in ("clean", "faulty"))
    assert clean == faulty
    job = json.loads(home.cli("show", 2, "--json").stdout)
    assert kinds(job) == [("drill", "replace")] * 2
    assert [len(rank["attempts"]) for rank in job["ranks"]] == [2, 2, 1, 1]

    static = ROOT / "dashboard" / "static"
    files = [path for path in static.rglob("*") if path.is_file()]
    assert files
    for path in files:
        with urllib.request.urlopen(f"{home.url}/static/{path.relative_to(static)}") as response:
            assert response.read() == path.read_bytes()
    with urllib.request.urlopen(home.url) as page:  # the login page, which takes templates
        assert b"/static/" in page.read()
