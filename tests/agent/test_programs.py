import subprocess

import pytest

from fleet_agent import programs


def test_both_streams_and_the_status_are_returned():
    result = programs.run(["sh", "-c", r"printf 'a\377'; seq 99999 >&2; exit 3"], 60)
    assert (result.returncode, result.stdout, result.stderr[-6:]) == (3, "a\ufffd", "99999\n")


def test_a_program_that_never_stops_printing_is_ended():
    with pytest.raises(OSError, match="printed over 16 MiB"):
        programs.run(["yes"], 60)


@pytest.mark.parametrize("script", ["exec sleep 600", "exec sleep 600 >&- 2>&-"])
def test_a_program_that_hangs_is_ended(script):
    with pytest.raises(subprocess.TimeoutExpired):
        programs.run(["sh", "-c", script], 0.05)
