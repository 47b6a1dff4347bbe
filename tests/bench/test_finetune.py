"""The fine-tuning suite, on a model that is small enough for a test."""

import argparse

import pytest
import torch

from bench.data import standard_library
from bench.memory import finetune
from tests.memory.language_models import saved_with_a_tokenizer


def test_it_reports_a_run_and_a_refusal_and_draws(tmp_path):
    pytest.importorskip("matplotlib")
    name = saved_with_a_tokenizer(tmp_path / "model", standard_library()[: 1 << 16])
    finetune.add_arguments(parser := argparse.ArgumentParser())
    parser.set_defaults(device=torch.device("cpu"), directory=str(tmp_path))
    options = f"model={name} jobs=full steps=1 plot={tmp_path}/plot.png".split()
    limits = ["--finetune-full-limits", "10", "150"]
    arguments = parser.parse_args([*(f"--finetune-{option}" for option in options), *limits])
    stock, refused, limited = finetune.run(arguments)
    assert stock["% of stock"] == 100 and "the least is" in refused["measures"]
    assert limited["peak, MiB"] <= limited["limit, MiB"]
    assert limited["worst loss, % off"] < 0.01
    assert (tmp_path / "plot.png").stat().st_size
