"""Real processes, kills and delay, on machines that are network namespaces."""

import json
import os

import pytest

from tests.bench.test_commands import python

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="a network namespace needs root")


def rows_of(folder, *arguments):
    finished = python("bench", "local-steps", "--json", folder / "rows.json", *arguments)
    assert finished.returncode == 0, finished.stderr
    return {
        row["contender"]: row for row in json.loads((folder / "rows.json").read_text())["results"]
    }


def test_a_run_outlives_kills_and_a_partition(tmp_path):
    options = "--faults-rounds", 30, "--faults-kills", 2, "--faults-partition", 2
    rows = rows_of(tmp_path, "--suites", "faults", *options)
    assert rows["undisturbed"]["kills"] == 0
    assert (rows["with faults"]["kills"], rows["with faults"]["partitions"]) == (2, 1)
    assert rows["with faults"]["validation loss"] < 4


def test_a_round_crosses_a_link_with_delay(tmp_path):
    options = "--every", 2, "--rows", 1, "--rounds", 1, "--delay", 20, "--contenders", "local"
    rows = rows_of(tmp_path, "--suites", "link", *options)
    # A round sends 3.7M parameters at 1.125 bits, with headers and whatever TCP sends again.
    assert 3700 * 1.125 / 8 < 2 * rows["local"]["kB a step"] < 3 * 3700 * 1.125 / 8
