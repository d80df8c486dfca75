import re

from playwright.sync_api import expect

# Takes as many steps as the gate's size says.
STEPPED = """
    import pathlib, sys, time
    import closeranks as cr

    def train(visit):
        gate = pathlib.Path(sys.argv[1])
        while not gate.exists() or gate.stat().st_size <= visit.epoch * cr.world_size() + visit.step:
            time.sleep(0.01)

    cr.init()
    for _ in cr.Rotator(int, epochs=2, seed=3).run(train):
        pass
"""


def expect_blocks(page, row, step):
    ranks = [(home + row["shifts"][step]) % len(row["homes"]) for home in row["homes"]]
    expect(page.locator("#position")).to_have_text(f"Epoch {row['epoch']}, step {step}")
    assert page.locator(".block title").all_text_contents() == [
        f"Block {block} is on rank {rank}" for block, rank in enumerate(ranks)
    ]


def test_blocks_move_as_the_job_runs_and_a_past_epoch_can_be_read(cluster, new_page, check_usable, submit_gated, gate):
    id = submit_gated(cluster, "-n", 3, "--kill", "1,1,0,0", source=STEPPED)
    page = new_page(cluster, f"/jobs/{id}/rotation")
    expect(page.locator("#grid .chip.planned")).to_have_count(9)
    table = cluster.api.get(f"jobs/{id}/rotation/table")
    expect_blocks(page, table[0], 0)
    place = page.locator(".block").first.bounding_box()

    gate.write_text("1")
    expect_blocks(page, table[0], 1)
    expect(page.locator("#grid .times")).to_have_count(3)
    page.wait_for_function("x => document.querySelector('.block').getBoundingClientRect().x != x", arg=place["x"])
    check_usable(page)

    gate.write_text("123456")
    expect(page.locator("#heading .state")).to_have_text("succeeded")
    expect_blocks(page, table[1], 2)
    expect(page.locator("#grid tbody tr").nth(1)).to_contain_text("attempt 1")

    page.get_by_label("Previous epoch").press("Enter")
    expect_blocks(page, table[0], 0)
    expect(page.locator("#grid .times")).to_have_text([re.compile(r"\d .?s \+ \d")] * 9)
    stored = cluster.api.get(f"jobs/{id}/rotation", epoch=0)["steps"]
    by_rank = sorted(stored, key=lambda it: (it["rank"], it["step"]))
    expect(page.locator("#grid td .chip")).to_have_text([f"block {it['block']}" for it in by_rank])
    page.get_by_label("Step", exact=True).press("ArrowRight")
    expect_blocks(page, table[0], 1)
    assert page.evaluate("window.neverReloaded")

    page.reload()
    expect_blocks(page, table[0], 1)
    page.get_by_text("Replay the epoch").click()
    expect_blocks(page, table[0], 2)
    page.get_by_role("button", name="Follow").click()
    expect_blocks(page, table[1], 2)


def test_a_large_gang_is_shown_a_window_at_a_time(cluster, new_page, submit_gated, gate):
    gate.write_text("1" * 36)
    id = cluster.wait(submit_gated(cluster, "-n", 18, source=STEPPED))["id"]
    page = new_page(cluster, f"/jobs/{id}")
    page.get_by_text("See the rotation").click()
    expect(page.locator("#connection")).to_have_text("Live")
    expect(page.locator("#grid .paging")).to_contain_text("Ranks 0-15 and steps 16, 17")
    page.get_by_text("Later ranks").click()
    expect(page.locator("#grid tbody th")).to_have_text(["16", "17"])


def test_a_job_without_a_rotator_says_so(cluster, new_page):
    page = new_page(cluster, f"/jobs/{cluster.run('-n', 1, 'true')['id']}/rotation")
    expect(page.locator(".empty")).to_contain_text("No rotation")
