"""The cases in cases.jsonl, each put through `closeranks plan` as a user would type it.

A "recorded" case holds what Open MPI 5.0.11 answered. A "rules" case is one that it gets wrong, and holds what the
rules in docs/placement.md give.
"""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from controlplane.cli.plan import plan

CASES = [json.loads(line) for line in Path(__file__).with_name("cases.jsonl").read_text().splitlines()]

REFUSALS = {
    "bad_map_by": ["cannot map by"],
    "bad_rank_by": ["cannot rank by"],
    "not_enough_slots": [" free", "room for only"],
    "ppr_too_many": ["room for only", " free", "must be at least 1"],
    "rank_by_needs_object": ["needs a mapping by core or package"],
    "rankfile_bad_host": ["is not among", " free"],
    "rankfile_bad_index": ["is not among"],
    "rankfile_duplicate_rank": ["already did"],
    "rankfile_missing_rank": ["no line for rank"],
    "seq_too_short": ["no line for rank"],
    "seq_unknown_host": ["is not among"],
}


def run(case, folder):
    hostfile, layout = folder / "hosts", folder / "layout"
    hostfile.write_text("".join(f"{node['name']} slots={node['slots']}\n" for node in case["nodes"]))
    [topology] = {f"{node['packages']}x{node['cores_per_package']}" for node in case["nodes"]}
    words = ["--hostfile", str(hostfile), "--topology", topology]
    lines = case.get("sequence") or [f"rank {r['rank']}={r['node']} slot={r['slot']}" for r in case.get("rankfile", [])]
    if lines:
        layout.write_text("\n".join(lines))
    if case["map_by"]:
        words += ["--map-by", case["map_by"] + (f":file={layout}" if lines else "")]
    if case["rank_by"]:
        words += ["--rank-by", case["rank_by"]]
    if case["oversubscribe"]:
        words.append("--oversubscribe")
    words += " : ".join(f"-n {count}" if count else "" for count in case["apps"]).split()
    return CliRunner().invoke(plan, [*words, "--json"], catch_exceptions=False)


def cases_with(key):
    return [pytest.param(case, id=case["id"]) for case in CASES if key in case]


@pytest.mark.parametrize("case", cases_with("expect"))
def test_ranks_go_where_the_case_says(case, tmp_path):
    result = run(case, tmp_path)
    assert result.exit_code == 0, result.output
    fields = case["expect"][0]
    assert [{field: rank[field] for field in fields} for rank in json.loads(result.stdout)] == case["expect"]


@pytest.mark.parametrize("case", cases_with("error"))
def test_a_refusal_is_one_line_with_the_cause(case, tmp_path):
    result = run(case, tmp_path)
    assert (result.exit_code, result.stdout) == (1, "")
    [line] = result.stderr.splitlines()
    assert any(cause in line for cause in REFUSALS[case["error"]]), line
