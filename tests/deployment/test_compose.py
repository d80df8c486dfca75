import json
import re
import tomllib

import psutil
import pytest
from deployment.compose_runner import DOCKERFILE, Project, load, mounts
from harness import ROOT, kinds, latest, wait_for

COMPOSE = load()
SERVICES = COMPOSE["services"]
BUILT = [service for service in SERVICES.values() if "build" in service]


def test_the_build_context_has_all_that_the_wheel_is_made_of():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needed = {"pyproject.toml", "constraints.txt", project["project"]["readme"]}
    needed |= set(project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"])
    assert needed <= set(re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    for service in BUILT:
        assert (ROOT / service["build"]["context"]).samefile(ROOT)
        assert set(service["build"]["args"]) == set(re.findall(r"^ARG (\w+)", DOCKERFILE, re.MULTILINE))


def test_the_images_user_is_not_root_and_owns_each_volume():
    (user,) = re.findall(r"^USER (\w+)", DOCKERFILE, re.MULTILINE)
    owned = re.search(rf"install -d -o {user} -g {user} (.+)", DOCKERFILE)[1].split()
    assert user != "root"
    assert {path for service in BUILT for path in mounts(service)} == set(owned)


def test_each_service_waits_only_for_what_can_come_true():
    for service in SERVICES.values():
        assert ("healthcheck" in service) == (service["restart"] != "no")
        for needed, how in service.get("depends_on", {}).items():
            assert (how["condition"] == "service_completed_successfully") != ("healthcheck" in SERVICES[needed])


def test_only_the_web_server_is_published_and_on_loopback():
    published = {name: service["ports"] for name, service in SERVICES.items() if "ports" in service}
    assert published == {"web": ["127.0.0.1:8470:8470"]}


def test_nodes_scale_and_cannot_reach_the_database():
    node = SERVICES["node"]
    assert node["init"] and node["shm_size"]
    assert not {"container_name", "hostname"} & node.keys()
    assert not set(node.get("networks", ["default"])) & set(SERVICES["postgres"]["networks"])


@pytest.fixture
def project(tmp_path, postgres):
    project = Project(tmp_path, postgres)
    yield project
    project.down()


def assert_nodes_have_only_the_join_token(project):
    secrets = json.loads((project.volume("home") / "secrets.json").read_text())
    secrets["postgres"] = (project.volume("postgres-secret") / "password").read_text().strip()
    volumes = [project.volume(name) for name in mounts(SERVICES["node"]).values()]
    seen = b"".join(path.read_bytes() for volume in volumes for path in volume.rglob("*") if path.is_file())
    seen += repr([node.env for node in project.containers["node"]]).encode()
    assert [name for name, secret in secrets.items() if secret.encode() in seen] == ["join_token"]
    running = [psutil.Process(it.process.pid) for it in project.all() if it.process and it.process.poll() is None]
    public = repr([process.cmdline() for process in running]) + project.logs()
    assert not [name for name, secret in secrets.items() if secret in public]


def test_the_services_own_commands_make_a_cluster(project, summing):
    project.up()
    for container in project.all():
        if "healthcheck" in container.service:
            container.await_condition("service_healthy")
    (web,), (secrets,) = project.containers["web"], project.containers["secrets"]

    def ask(*words):
        return json.loads(web.exec("closeranks", *words, "--json"))

    link = rf"http://localhost:{project.web_port}/login/\w+\n"
    assert re.search(link, web.log.read_text())
    assert re.fullmatch(link, web.exec("closeranks", "link"))
    assert re.fullmatch(r"\w+\n", web.exec("closeranks", "token"))

    web.exec("closeranks", "run", "-n", "2", "--map-by", "node", "--kill", "1,2,0,0", "--output", "out", summing)
    job = ask("show", str(ask("jobs")[0]["id"]))
    assert kinds(job) == [("drill", "replace")]
    assert {attempt["node"] for attempt in latest(job)} == {"node", "node-2"}
    assert (project.folder / "web-0" / "out" / "total").read_text() == "2"
    assert_nodes_have_only_the_join_token(project)

    # Another `up` runs the one-shot service again, and a restarted node is the node that it was.
    secrets.start()
    secrets.await_condition("service_completed_successfully")
    restarted = project.containers["node"][0]
    restarted.stop()
    wait_for(lambda: {node["state"] for node in ask("nodes")} == {"online", "stopped"})
    restarted.start()
    wait_for(lambda: [node["state"] for node in ask("nodes")] == ["online", "online"], what=project.logs)
    assert "Traceback" not in project.logs()
