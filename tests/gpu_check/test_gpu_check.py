"""`make gpu-check` without a GPU."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.gpu_check import building, stages
from tests.gpu_check.__main__ import main
from tests.support import backends


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Runs stages that are Python snippets or commands. Returns the status, summary and log."""

    def run(*choices, **scripts):
        def commands(name, _):
            script = scripts[name]
            return [[sys.executable, "-c", script] if isinstance(script, str) else script]

        monkeypatch.setattr(stages, "commands", commands)
        status = main([*choices, "--rehearse", "--out", str(tmp_path / "out")])
        summary, log = ((tmp_path / "out" / n).read_text() for n in ("summary.txt", "log.txt"))
        return status, [line.partition(" after")[0] for line in summary.splitlines()[1:]], log

    return run


def test_the_default_fits_in_eight_minutes():
    assert building.PROBE_LIMIT + sum(stages.LIMITS[name] for name in stages.DEFAULT) < 8 * 60
    assert stages.DEFAULT[:3] == ("build", "selfcheck", "kernels")


def test_all_stages_together_write_at_most_eight_files(tmp_path):
    setting = stages.Setting(tmp_path, "90")
    words = [w for name in stages.LIMITS for c in stages.commands(name, setting) for w in c]
    written = {str(word) for word in words if str(tmp_path) in str(word)}
    # A kill can leave each one's draft behind. The other two files are the log and the summary.
    assert written and 2 * len(written) + 2 <= 8


def test_the_sanitizer_gets_every_kind_of_kernel(tmp_path):
    memcheck = stages.commands("sanitize", stages.Setting(tmp_path, "90"))[-1]
    for kind in ("activation", "balanced", "codec", "local", "muon", "step"):
        assert f"tests/ops/test_{kind}_kernels.py" in memcheck


def test_a_failing_stage_lets_the_next_one_run(check):
    status, summary, log = check("swap", "nccl", swap="1 / 0", nccl="print(6 * 7)")
    assert (status, summary) == (1, ["swap: FAILED with status 1", "nccl: passed"])
    assert "ZeroDivisionError" in log and "\n42\n" in log


def test_a_failing_build_ends_the_run(check):
    status, summary, _ = check("build", "nccl", build="exit(3)")
    assert status == 1
    assert summary == ["build: FAILED with status 3", "nccl: not run, for want of a build"]


def test_the_limit_ends_a_stage_and_all_that_it_started(check):
    script = """
import os, subprocess, time
for setup in (None, os.setpgrp):
    print("child", subprocess.Popen(["sleep", "60"], preexec_fn=setup).pid)
time.sleep(60)
"""
    status, summary, log = check("tests:2", "swap", tests=script, swap="pass")
    assert (status, summary) == (1, ["tests: TIMED OUT", "swap: passed"])
    children = [Path(f"/proc/{pid}/cmdline") for pid in re.findall(r"child (\d+)", log)]
    assert len(children) == 2 and not any(c.exists() and c.read_bytes() for c in children)


def test_a_traceback_outlives_a_killed_pytest(check, tmp_path):
    (tmp_path / "test_absent.py").write_text("import an_absent_module")
    (tmp_path / "test_dying.py").write_text(
        "import os\ndef test_wrong(): assert 6 * 7 == 43\ndef test_dies(): os.kill(os.getpid(), 9)"
    )
    status, _, log = check("tests", tests=stages.pytest_command("-q", tmp_path))
    assert status == 1 and "an_absent_module" in log and "assert (6 * 7) == 43" in log


@pytest.mark.parametrize(
    ("choice", "message"),
    [("kernel", "choose from build, "), ("tests:0", "no time limit"), ("nccl build", "first")],
)
def test_a_wrong_choice_is_refused(check, capsys, choice, message):
    with pytest.raises(SystemExit, match="2"):
        check(*choice.split())
    assert message in capsys.readouterr().err


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch sees a GPU")
def test_without_a_gpu_nothing_passes(tmp_path):
    with pytest.raises(SystemExit, match="sees no GPU"):
        main(["selfcheck", "--out", str(tmp_path)])


def test_a_later_call_reuses_the_build_with_the_trees_python(tmp_path, monkeypatch):
    monkeypatch.setattr(building, "SITE", tmp_path)
    monkeypatch.setattr(building, "_STAMP", stamp := tmp_path / "stamp")
    with pytest.raises(SystemExit, match="name the stage `build` first"):
        building.reuse()
    stamp.write_text(building._native_digest())
    assert building.reuse() == [] and (tmp_path / "scrimp/_ops.py").exists()
    stamp.write_text("of other sources")
    assert "csrc has changed" in building.reuse()[0]


def test_a_rehearsal(tmp_path):
    backends.emulator()
    # The other default stages are tests that the suite runs anyway. The limits suit a busy machine.
    names = ["build", "selfcheck", "kernels"]
    chosen = " ".join(f"{name}:300" for name in names)
    options = f"PYTHON={sys.executable}", f"OUT={tmp_path}", f"STAGES={chosen}"
    subprocess.run(["make", "gpu-check", "REHEARSE=1", *options], cwd=backends.ROOT, check=True)
    assert {f.name for f in tmp_path.iterdir()} == {"summary.txt", "log.txt", "kernels.json"}
    assert re.findall(r"(\w+): passed", (tmp_path / "summary.txt").read_text()) == names
    rows = json.loads((tmp_path / "kernels.json").read_text())["results"]
    assert {row["dtype"] for row in rows} == {"float32", "bfloat16"}
