"""The ranks' output folders become one."""

from pathlib import PurePosixPath

from hypothesis import given
from hypothesis import strategies as st

from controlplane.core.outputs import Offered, merge

parts = st.sampled_from(["a", "a.txt", "a.rank1", "a.rank1.txt", "a.rank1.rank1", ".a", "a."])
paths = st.lists(parts, min_size=1, max_size=2).map("/".join)


def test_a_copy_is_dropped_and_a_rival_gains_its_source():
    files = [Offered("log.txt", digest, f"rank{rank}") for rank, digest in enumerate("xxy")]
    assert merge(files) == ["log.txt", None, "log.rank2.txt"]


sources, aparts = st.sampled_from(["rank0", "rank1"]), st.sampled_from(["", "", "a/"])


@given(st.lists(st.builds(Offered, paths, st.sampled_from("xyz"), sources, aparts), min_size=4))
def test_no_file_is_lost_or_overwritten(files):
    kept = [(name, file) for name, file in zip(merge(files), files, strict=True) if name is not None]
    names = {name for name, _ in kept}
    assert len(names) == len(kept)
    assert sorted(file[:2] for _, file in kept) == sorted({file[:2] for file in files})
    assert not names & {str(parent) for name in names for parent in PurePosixPath(name).parents}
    for name, file in kept:
        assert PurePosixPath(name).parent in [PurePosixPath(it + file.name).parent for it in ("", file.apart)]
