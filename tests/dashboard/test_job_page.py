import re
import tarfile
import time

from harness import latest
from playwright.sync_api import expect

HOSTILE = "<img src=x onerror=alert(1)><script>alert(2)</script>"

# Does what the file `go` says, each time that it appears.
OBEDIENT = """
    import math, pathlib, sys, time
    import closeranks as cr

    cr.init()
    orders, done = pathlib.Path(sys.argv[1]), 0
    while True:
        for order in orders.read_text().split("\\n")[done:-1] if orders.exists() else []:
            exec(order)
            done += 1
        time.sleep(0.01)
"""


def order(gate, statement):
    with gate.open("a") as file:
        print(statement, file=file)


def test_an_open_page_shows_two_faults_and_their_recoveries(cluster, new_page, submit_gated, gate, check_usable):
    id = submit_gated(cluster, "-n", 4, "--kill", "1,1,0,0", "--kill", "0,2,0,0")
    page = new_page(cluster, f"/jobs/{id}")
    before = latest(cluster.level(id))
    expect(page.locator("#rank-1")).to_contain_text(f"pid {before[1]['pid']} · attempt 0")
    expect(page.locator("#faults")).to_contain_text("Nothing has gone wrong")

    gate.touch()
    expect(page.locator("#summary .state")).to_have_text("succeeded")
    stories = [re.compile(rf"drill.*detected in \d.*recovered in \d.*Rank {rank} on", re.S) for rank in (0, 1)]
    expect(page.locator("#faults li")).to_have_text(stories)
    expect(page.locator("#events .recovered")).to_have_count(2)
    for rank, attempt in enumerate(latest(cluster.job(id))):
        lane, replaced = page.locator(f"#rank-{rank}"), int(rank < 2)
        expect(lane).to_contain_text(f"{attempt['node']} · pid {attempt['pid']} · attempt {replaced}")
        expect(lane.locator(".mark")).to_have_count(replaced)
        expect(lane.locator("rect.lost")).to_have_count(replaced)
    assert page.locator("#rank-1 rect.lost").bounding_box()["width"] >= 3
    expect(page.locator("#metrics figcaption strong")).to_have_text("total")
    expect(page.get_by_role("log")).to_contain_text("rank 3 is done")
    assert page.evaluate("window.neverReloaded")

    with page.expect_download() as output:
        page.get_by_role("link", name="total #1.txt").click()
    assert output.value.path().read_text() == "20.0"
    with page.expect_download() as checkpoint:
        page.get_by_role("link", name="Version 5").click()
    with tarfile.open(checkpoint.value.path()) as archive:
        assert archive.getnames() == ["global.safetensors"]

    check_usable(page)


def test_the_buttons_kill_cancel_and_resume_for_those_who_may(cluster, new_page, submit_gated, gate):
    id = submit_gated(cluster, "-n", 2)
    cluster.level(id)
    cluster.api.post("users", {"name": "onlooker"})
    onlooker = new_page(cluster, f"/jobs/{id}", user="onlooker")
    expect(onlooker.locator(".lanes li")).to_have_count(2)
    expect(onlooker.locator("[data-post]")).to_have_count(0)
    onlooker.close()

    page = new_page(cluster, f"/jobs/{id}")
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Kill rank 1").press("Enter")
    expect(page.locator("#rank-1")).to_contain_text("attempt 1")
    page.get_by_role("button", name="Cancel job").click()
    expect(page.locator("#summary .state")).to_have_text("cancelled")
    gate.touch()
    page.get_by_role("button", name="Resume job").click()
    expect(page.locator("#summary .state")).to_have_text("succeeded")


def test_hostile_text_stays_text_and_a_fold_stays_open(cluster, new_page, submit_gated, gate):
    id = submit_gated(cluster, "-n", 1, "--name", HOSTILE, source=OBEDIENT)
    page = new_page(cluster, f"/jobs/{id}")
    order(gate, f"text = {HOSTILE!r}; print(text); cr.log(**{{text: 1}}); (cr.output_dir() / text[:28]).touch()")
    order(gate, "assert cr.attempt(), text")
    page.get_by_text("Traceback", exact=True).click()
    order(gate, "cr.fail('enough')")
    expect(page.locator("#faults li")).to_have_count(2)
    expect(page.locator("#faults li").last.locator("pre")).to_be_visible()
    for place in ("h1", "#faults li:last-child pre", "#events", "#log", "#metrics"):
        expect(page.locator(place)).to_contain_text(HOSTILE)
    expect(page.locator("#files")).to_contain_text(HOSTILE[:28])
    expect(page.locator("main img, main script")).to_have_count(0)

    assert "default-src 'self'" in page.goto(cluster.url).headers["content-security-policy"]
    expect(page.locator(f"#job-{id}")).to_contain_text(HOSTILE)
    expect(page.locator("main img, main script")).to_have_count(0)


def test_charts_draw_any_number_and_keep_their_zoom(cluster, new_page, submit_gated, gate):
    id = submit_gated(cluster, "-n", 1, source=OBEDIENT)
    page = new_page(cluster, f"/jobs/{id}")
    order(gate, "for it in (1, math.nan, 2, math.inf, -math.inf, 1e308, -1e308, 3): cr.log(wild=it, void=math.nan)")
    wild = page.locator("figure", has_text="wild")
    expect(wild).to_contain_text("8 values · 3 NaN or infinite")
    expect(page.locator("figure", has_text="void")).to_contain_text("8 NaN or infinite")
    has_curve = """figure => {
        const canvas = figure.querySelector("canvas");
        const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        return data.some((red, at) => at % 4 === 0 && data[at + 1] > red + 80);
    }"""
    page.wait_for_function(has_curve, arg=wild.element_handle())

    area = wild.locator(".u-over")
    area.hover(position={"x": 20, "y": 50})
    page.mouse.down()
    area.hover(position={"x": 80, "y": 50})
    page.mouse.up()
    order(gate, "cr.log(wild=4)")
    expect(wild).to_contain_text("9 values")
    zoomed = wild.locator("canvas").evaluate("canvas => canvas.toDataURL()")
    order(gate, "cr.log(wild=5)")
    expect(wild).to_contain_text("10 values")
    assert wild.locator("canvas").evaluate("canvas => canvas.toDataURL()") == zoomed
    page.get_by_role("button", name="Reset zoom").click()
    assert wild.locator("canvas").evaluate("canvas => canvas.toDataURL()") != zoomed


def test_a_flood_of_values_is_sampled_and_then_read_whole(cluster, new_page, submit_gated, gate, in_django):
    id = submit_gated(cluster, "-n", 1, source=OBEDIENT)
    page = new_page(cluster, f"/jobs/{id}")
    expect(page.locator("#metrics")).to_contain_text("No metrics yet")
    flood = f"""
        from controlplane.models import Metric
        same = dict(job_id={id}, name="loss", rank=0, version=0, value=1)
        Metric.objects.bulk_create(Metric(position=it, at={time.time()} + it / 1e4, **same) for it in range(12_000))
    """
    in_django(cluster, flood)  # in one transaction, so that the page cannot keep up by luck
    order(gate, "print('news', flush=True)")
    expect(page.locator("#metrics")).to_contain_text("the newest are sampled")
    order(gate, "sys.exit()")
    expect(page.locator("#metrics")).to_contain_text("12,000 values · thinned")
    expect(page.locator("#metrics")).not_to_contain_text("sampled")


def test_the_log_follows_keeps_its_scroll_filters_and_survives_a_flood(cluster, new_page, submit_gated, gate):
    id = submit_gated(cluster, "-n", 2, source=OBEDIENT)
    page = new_page(cluster, f"/jobs/{id}")
    log = page.get_by_role("log")
    order(gate, "for line in range(50): print('line', line, 'of', cr.rank(), flush=True)")
    expect(log.locator("div")).to_have_count(100)
    assert log.evaluate("box => box.scrollTop") > 0
    log.evaluate("box => box.scrollTop = 40")
    order(gate, "print('later', flush=True)")
    expect(log.locator("div")).to_have_count(102)
    assert log.evaluate("box => box.scrollTop") == 40

    page.get_by_label("Rank", exact=True).fill("1")
    expect(log.locator("div")).to_have_count(51)
    expect(log).not_to_contain_text("of 0")

    order(gate, "cr.rank() and print('flood\\n' * 20_000 + 'the end', flush=True)")
    expect(log).to_contain_text("the end")
    expect(page.locator("#log .note")).to_be_visible()
    assert log.locator("div").count() <= 2000
