"""The headline's command, on a tiny model and a link with a short delay."""

import json
import os

import pytest

from bench.data import standard_library
from tests.bench.test_commands import python
from tests.memory.language_models import saved_with_a_tokenizer

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="a network namespace needs root")


def test_ours_and_stock_start_alike_and_learn_from_the_same_tokens(tmp_path):
    model = saved_with_a_tokenizer(tmp_path / "model", standard_library()[:100_000])
    options = ["--model", model, "--delay", 2, "--every", 2, "--rounds", 2, "--memory", "8GiB"]
    options += ["--json", tmp_path / "rows.json", "--plot", tmp_path / "loss.png"]
    finished = python("bench", "headline", "--contenders", "scrimp", "stock-accumulating", *options)
    assert finished.returncode == 0, finished.stderr
    ours, stock = json.loads((tmp_path / "rows.json").read_text())["results"]
    assert ours["tokens"] == stock["tokens"] > 0
    assert ours["loss before"] == pytest.approx(stock["loss before"], rel=1e-5)
    assert ours["loss"] < ours["loss before"] and stock["loss"] < stock["loss before"]
    assert (tmp_path / "loss.png").stat().st_size
