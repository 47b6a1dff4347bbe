"""The commands run and report. What they measure is never judged here."""

import argparse
import json
import os
import shutil
import subprocess
import sys

import pytest
import torch

from bench.data import FASHION_MNIST, load_text
from scrimp import _C
from scrimp.bench.report import publish
from tests.support.backends import ROOT, missing


def python(*arguments):
    command = [sys.executable, "-m", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)


def results(tmp_path, *arguments):
    finished = python(*arguments, "--json", tmp_path / "results.json")
    assert finished.returncode == 0, finished.stderr
    document = json.loads((tmp_path / "results.json").read_text())
    assert document["machine"]["torch"] == torch.__version__ and "-----" in finished.stdout
    return document["results"]


def test_convergence(tmp_path):
    if not FASHION_MNIST.exists():
        missing("Debian's dataset-fashion-mnist")
    options = (
        "--suites",
        "convnet",
        "--seeds",
        "1",
        "--steps",
        "30",
        "--plot",
        tmp_path / "plot.png",
    )
    exact, default = results(tmp_path, "bench", "convergence", *options)
    assert min(exact["accuracy, %"], default["accuracy, %"]) > 40
    assert exact["MB sent by a rank"] > 20 * default["MB sent by a rank"]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_an_interrupted_run_keeps_what_it_has_measured(tmp_path, capsys):
    def rows():
        yield {"contender": "first", "ms": 1.5}
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        publish(rows(), argparse.Namespace(device=torch.device("cpu"), json=tmp_path / "rows"))
    document = json.loads((tmp_path / "rows").read_text())
    assert document["results"] == [{"contender": "first", "ms": 1.5}] and not document["complete"]
    assert "first" in capsys.readouterr().out


def test_results_are_written_through_a_symbolic_link(tmp_path):
    (link := tmp_path / "latest").symlink_to("rows")
    publish([{"ms": 1.5}], argparse.Namespace(device=torch.device("cpu"), json=link))
    assert link.is_symlink()
    assert json.loads((tmp_path / "rows").read_text())["results"] == [{"ms": 1.5}]


def test_only_the_chosen_runs_are_made(tmp_path):
    options = "--suites", "optimizers", "--seeds", 1, "--steps", 1, "--runs", "8-bit state"
    rows = results(tmp_path, "bench", "convergence", *options)
    assert [row["run"] for row in rows] == ["8-bit state"]


@pytest.mark.parametrize(
    ("runs", "error"),
    [
        (["8-bit state", "4bit"], "no runs ['4bit']; choose from ['torch fp32', "),
        (["8-bit state"], "the suites ['muon'] have none of the runs ['8-bit state']"),
    ],
)
def test_a_wrong_choice_of_runs_is_refused_before_any_work(runs, error):
    options = "--suites", "optimizers", "muon", "--steps", 1, "--runs", *runs
    finished = python("bench", "convergence", *options)
    assert finished.returncode == 1 and error in finished.stderr
    assert not finished.stdout


@pytest.mark.parametrize(
    "command", ["headline --plot", "convergence --plot", "memory --finetune-plot"]
)
def test_a_picture_that_cannot_be_drawn_is_refused_before_any_work(command):
    finished = python("bench", *command.split(), "loss.txt")
    assert finished.returncode == 2 and "end its name in .png" in finished.stderr


@pytest.mark.skipif(os.geteuid() != 0, reason="a network namespace needs root")
def test_linux_counts_the_bytes_on_the_link(tmp_path):
    options = "--rows", "8", "--rounds", "1", "--contenders", "scrimp-default"
    _, default = results(tmp_path, "bench", "link", *options)
    assert default["MB a step"] == pytest.approx(2 * 45.1 * 36 / 256, rel=0.02)


def test_the_demo():
    launch = (
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        2,
    )
    finished = python(*launch, "-m", "bench.demo", "--steps", 20)
    assert finished.returncode == 0, finished.stderr
    rows = {line.split()[0]: line.split()[1:] for line in finished.stdout.splitlines() if line}
    assert float(rows["exact"][1]) > 20 * float(rows["1-bit"][1]) and float(rows["1-bit"][0]) < 6.5
    assert float(rows["1-bit"][1]) > 5 * float(rows["local"][1]) and float(rows["local"][0]) < 6.5


def test_pipelines(tmp_path):
    options = "--suites", "search", "small", "--steps", 2, "--seeds", 1
    search, exact, default, *_ = results(tmp_path, "bench", "pipeline", *options)
    assert search["ms"] > 0 and default["fewer bytes"] > 5 * exact["fewer bytes"]


def test_methods(tmp_path):
    if not FASHION_MNIST.exists():
        missing("Debian's dataset-fashion-mnist")
    assert len(results(tmp_path, "bench", "methods", "--quick", "--seeds", 1)) > 30


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_loads_as_people_save_it(tmp_path, encoding):
    text = "Où est la gare?\n" * 1000
    (tmp_path / "plain").write_text(text, "utf-8")
    (tmp_path / "saved").write_text(text, encoding, newline="\r\n")
    assert torch.equal(load_text(tmp_path / "saved").train, load_text(tmp_path / "plain").train)


@pytest.mark.parametrize(
    ("content", "message"), [(b"too short", "has 2 words"), (b"\x80", "not UTF-8")]
)
def test_unusable_text_is_refused(tmp_path, content, message):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        load_text(tmp_path / "text")


def test_instructions_are_counted_for_each_case(tmp_path):
    if "avx2" not in _C.instruction_sets():
        pytest.skip("this processor has no avx2")
    if not shutil.which("valgrind"):
        missing("valgrind")
    rows = results(tmp_path, "bench", "instructions")
    counts = {row["case"]: row["instructions a block"] for row in rows}
    # A block is 32 vectors, and AdamW needs 16 operations for each before it loads or stores any.
    assert 16 * 32 < counts["adamw"] < counts["adamw-8bit"]
    assert 32 < counts["decode-onebit"] < counts["decode-mean4-onebit"]


def test_host_time(tmp_path):
    rows = results(tmp_path, "bench", "host-time", "--rounds", 3)
    assert [row["contender"] for row in rows if row["ms"] > 0][::2] == ["scrimp", "torch fused"]
