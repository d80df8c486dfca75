import pytest

from controlplane.core.sweeps.table import _cell


@pytest.mark.parametrize("text", ["=1+1", " @x", "007", "1-2", "3/4", "1e5", ".5", "12:30", "5%"])
def test_text_that_a_spreadsheet_would_change_stays_text(text):
    assert _cell(text) == "'" + text


@pytest.mark.parametrize("value", ["adam", "7b", "3 layers", "data/1.csv", "", 7, -0.5])
def test_numbers_and_plain_words_are_written_as_they_are(value):
    assert _cell(value) == value
