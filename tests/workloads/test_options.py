import subprocess
import sys

import pytest

from closeranks.built_ins.options import BUILT_INS


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([__file__], "required: -k"),
        (["absent.csv", "-k", "2"], "no such file: absent.csv"),
        (["/dev/null", "-k", "2"], "not a regular file"),
        (["part-{rank}", "-k", "2"], "no such file: part-0"),
        ([__file__, "-k", "0"], "'0' is not a whole number of 1 or more"),
        ([__file__, "-k", "2.5"], "'2.5' is not a whole number"),
        ([__file__, "-k", "2", "--tolerance", "nan"], "'nan' is not a number of 0 or more"),
        ([__file__, "-k", "2", "--init", "kmeans++"], "neither k-means++, random nor an existing file"),
        ([__file__, "-k", "2", "--sede", "1"], "unrecognized arguments: --sede"),
    ],
)
def test_a_wrong_option_gets_one_line_and_status_2(arguments, message, capsys):
    with pytest.raises(SystemExit) as exit_:
        BUILT_INS["kmeans"]().parse_args(arguments)
    (line,) = capsys.readouterr().err.splitlines()
    assert exit_.value.code == 2
    assert line.startswith("kmeans: ")
    assert message in line


def test_help_needs_nothing_beyond_the_standard_library(pytestconfig):
    program = "from closeranks.built_ins.options import BUILT_INS; BUILT_INS['kmeans']().print_help()"
    shown = subprocess.check_output([sys.executable, "-S", "-c", program], cwd=pytestconfig.rootpath, text=True)
    assert shown.startswith("usage: kmeans")
