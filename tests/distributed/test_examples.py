"""The examples run and learn. tests/distributed/test_nodes.py starts one with torchrun."""

import importlib
import sys

import torch.distributed as dist

from tests.support.backends import ROOT
from tests.support.ranks import on_ranks

RUNS = [
    ("data_parallel", 12),
    ("tensor_parallel", 12),
    ("pipeline_parallel", 12, "gpipe"),
    ("pipeline_parallel", 12, "1f1b"),
    ("fsdp", 12, "node"),
    ("fsdp", 12, "all"),
    ("batch_size", 22),
]


def each_example(device):
    sys.path.insert(0, str(ROOT / "examples"))
    for name, *arguments in RUNS:
        losses = importlib.import_module(name).train(device, *arguments)
        if dist.get_rank() == 3:
            assert losses[-1] < 0.6 * losses[0], (name, losses)
    return str(importlib.import_module("will_it_pay").forecast(device))


def test_the_examples():
    assert "Modelled milliseconds a step, for 2,048 rows" in on_ranks(each_example, 4)[0]
