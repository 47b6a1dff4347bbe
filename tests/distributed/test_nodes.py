"""An example under torchrun, on machines that are network namespaces."""

import os
import subprocess

import pytest

from tests.bench.test_commands import python


@pytest.mark.skipif(os.geteuid() != 0, reason="a network namespace needs root")
def test_each_node_has_its_own_address_and_link():
    def namespaces():
        return subprocess.check_output(["ip", "netns", "list"])

    before = namespaces()
    finished = python(
        "bench", "nodes", "--nodes", 2, "--", "examples/data_parallel.py", "--steps", 50
    )
    assert finished.returncode == 0, finished.stderr
    rows = {line.split()[0]: line.split()[1:] for line in finished.stdout.splitlines() if line}
    assert float(rows["loss"][2]) < 0.5 * float(rows["loss"][0])
    # What the second rank says that it sent crossed its link, with the transport's headers.
    counted, carried = float(rows["loss"][9]), float(rows["10.77.0.2"][0])
    assert counted < carried < 1.3 * counted
    assert namespaces() == before
