import pytest

from controlplane.core.faults import is_progress


@pytest.mark.parametrize(
    ("uses_library", "new_versions", "ran_s", "expected"),
    [(True, 1, 0, True), (True, 0, 9999, False), (True, -3, 0, False), (False, 0, 599, False), (False, 0, 600, True)],
)
def test_progress_is_a_new_version_or_without_the_library_ten_minutes(uses_library, new_versions, ran_s, expected):
    assert is_progress(uses_library, new_versions, ran_s) is expected
