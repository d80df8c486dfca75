import re

from playwright.sync_api import expect

DEVICES = "".join(f"card-{number} variable=CARDS handle={number} model=StandIn\n" for number in range(2))


def test_the_overview_tells_what_ran_what_broke_why_and_at_what_cost(
    new_cluster, new_page, submit_gated, gate, tmp_path, check_usable
):
    cluster = new_cluster("--slots", 2).start()
    page = new_page(cluster)
    expect(page.locator("#runs .empty")).to_contain_text("closeranks run")
    expect(page.locator("#troubles")).to_be_hidden()

    failed = submit_gated(cluster, "-n", 1, "--name", "doomed", source="import closeranks; closeranks.fail('no data')")
    expect(page.locator(f"#trouble-job-{failed}")).to_contain_text(re.compile("failed.*doomed.*no data", re.S))
    first, second = (submit_gated(cluster, "-n", 2, "--kill", "1,1,0,0") for _ in range(2))
    expect(page.locator(f"#queued-{second}")).to_contain_text(re.compile("2 ranks.*slot", re.S))
    expect(page.locator("#nodes .slots a span")).to_have_text([str(first)] * 2)

    (tmp_path / "devices").write_text(DEVICES)
    remote = cluster.join("birch", "--slots", 2, "--device-file", tmp_path / "devices")
    birch = page.locator("#nodes li", has_text="birch")
    expect(birch.get_by_role("img", name=f"of job {second}")).to_have_count(2)
    gate.touch()
    for id in (first, second):
        expect(page.locator(f"#job-{id}")).to_contain_text(re.compile("1 fault.*succeeded", re.S))
    cluster.cli("report", "birch", "it runs hot", "--device", "card-1")
    expect(birch.get_by_role("img", name="card-1: unhealthy")).to_have_text("✕")
    expect(page.locator("#faults li").first).to_contain_text("it runs hot")
    expect(page.locator("#figures")).to_contain_text(
        re.compile(r"2 of 3 ended\s+1 failed\s+Faults\s+4.*s lost in \d", re.S)
    )
    check_usable(page)

    seen = cluster.api.get("overview")
    assert (seen["jobs"]["succeeded"], seen["jobs"]["failed"], seen["faults"]) == (2, 1, 4)
    lost_s = sum(2 * cluster.job(id)["faults"][0]["recover_s"] for id in (first, second))
    assert abs(seen["goodput"]["lost_rank_s"] - lost_s) < 0.01
    assert 0 < cluster.api.get(f"jobs/{first}/goodput")["share"] < 1
    assert cluster.api.get("failing-nodes")[0] == {
        "node": "birch",
        "of_machine": 1,
        "of_programs": 0,
        "kinds": {"device": 1},
    }
    assert [it["health"] for it in cluster.api.get("occupancy")[0]["devices"]] == ["healthy", "unhealthy"]

    birch.get_by_role("link", name="birch").click()
    expect(page.locator("#summary")).to_contain_text(re.compile("card-1 is unhealthy since .*it runs hot"))
    expect(page.locator("#jobs tbody tr")).to_have_count(1)
    assert [job["id"] for job in cluster.api.get("nodes/birch/jobs")] == [second]
    expect(page.locator("#load")).to_contain_text(re.compile(r"Memory [1-9]\d*%"))
    assert 0 < cluster.api.get("nodes/birch/load")[0]["memory_percent"] <= 100
    check_usable(page)
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Drain").press("Enter")
    expect(page.locator(".title .state")).to_have_text("drained")
    page.get_by_role("button", name="Release").press("Enter")
    expect(page.locator(".title .state")).to_have_text("online")
    expect(page.locator("#devices .state")).to_have_text(["healthy"] * 2)

    page.get_by_role("link", name="Faults", exact=True).click()
    expect(page.locator("#failing ol li").first).to_contain_text(re.compile("birch.*device . 1", re.S))
    page.get_by_role("link", name="Overview").click()
    remote.kill()
    expect(page.locator("#troubles")).to_contain_text(re.compile("lost.*birch.*heartbeats", re.S))
    page.get_by_role("link", name="1 lost").click()
    expect(page.locator("#nodes li").first).to_contain_text(re.compile("birch.*lost"))
    check_usable(page)


def test_the_command_on_a_nodes_page_joins_a_machine(new_cluster, new_page):
    cluster = new_cluster("--nodes", 0).start()
    cluster.api.post("users", {"name": "pat"})
    operator = new_page(cluster, "/nodes", user="pat")
    expect(operator.locator("#joining")).to_contain_text("An admin can make the token")
    expect(operator.locator("[data-post]")).to_have_count(0)

    page = new_page(cluster, "/nodes")
    expect(page.locator("#nodes")).to_contain_text("No node has joined")
    page.get_by_role("button", name="Make a token").click()
    expect(page.locator("#joining var")).not_to_have_text("TOKEN")
    _, *words = page.locator("#joining pre").inner_text().split()
    cluster.joined.append(cluster.popen(*words, env={"CLOSERANKS_HOME": f"{cluster.home}-joiner"}))
    for viewer in (page, operator):
        expect(viewer.locator("#nodes .state")).to_have_text("online")
    operator.locator("#nodes .name").click()
    expect(operator.locator("h1")).to_contain_text("Node")
    expect(operator.locator("[data-post]")).to_have_count(0)


def test_faults_and_jobs_are_filtered_and_half_typed_text_survives_an_update(
    cluster, new_page, submit_gated, gate, check_usable
):
    source = "import closeranks as cr; cr.init(); raise OSError('a bad shard')"
    broken = submit_gated(cluster, "-n", 1, "--name", "Broken & sad", source=source)
    node = cluster.wait(broken, "failed")["faults"][0]["node"]
    page = new_page(cluster, "/faults")
    page.get_by_label("Job", exact=True).press_sequentially(str(broken))
    drilled = submit_gated(cluster, "-n", 2, "--kill", "1,1,0,0")
    gate.touch()
    expect(page.locator("#faults li").first).to_contain_text(re.compile(r"drill.*rank 1.*replace.*recovered in", re.S))
    page.keyboard.press("Enter")
    expect(page.locator("#faults .kind")).to_have_text(["exception"] * 2)
    page.get_by_text("Traceback", exact=True).first.click()
    expect(page.locator("#faults pre").first).to_contain_text("OSError: a bad shard")
    check_usable(page)
    for query, count in ((f"job={drilled}&kind=drill", 1), (f"job={broken}&node={node}", 2), ("node=none", 0)):
        page.goto(f"{cluster.url}/faults?{query}")
        expect(page.locator("#faults li")).to_have_count(count)
    expect(page.locator("#faults .empty")).to_contain_text("No fault matches")

    page.get_by_role("link", name="Jobs", exact=True).click()
    page.get_by_label("Name").fill("broken &")
    page.get_by_label("State").select_option("failed")
    page.wait_for_url(re.compile("state=failed"))
    expect(page.locator("#jobs tbody tr")).to_have_text([re.compile("Broken & sad.*a bad shard", re.S)])
    check_usable(page)
    page.get_by_label("State").select_option("succeeded")
    expect(page.locator("#jobs .empty")).to_contain_text("No job matches")

    for path in (
        "/?hours=3",
        "/jobs?state=odd",
        "/jobs?cursor=x",
        "/jobs?name=%00",
        "/faults?job=1e99",
        "/jobs/1?rank=-1",
    ):
        assert page.request.get(cluster.url + path).status == 422, path
    assert page.request.get(f"{cluster.url}/nodes/none%00").status == 404
