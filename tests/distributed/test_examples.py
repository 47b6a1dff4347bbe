"""The examples run and learn. tests/distributed/test_nodes.py starts one with torchrun."""

import importlib
import sys
from unittest import mock

import pytest
import torch.distributed as dist

import scrimp
from tests.support.backends import ROOT
from tests.support.ranks import on_ranks

RUNS = [
    ("data_parallel", 12),
    ("tensor_parallel", 12),
    ("pipeline_parallel", 12, "gpipe"),
    ("pipeline_parallel", 12, "1f1b"),
    ("pipelines_side_by_side", 4, "sharded"),
    ("pipelines_side_by_side", 4, "local"),
    ("fsdp", 12, "node"),
    ("fsdp", 12, "all"),
    ("batch_size", 22),
    ("local_steps", 3),
]


def example(name):
    with mock.patch.object(sys, "path", [str(ROOT / "examples"), *sys.path]):
        return importlib.import_module(name)


def train(device, name, *arguments):
    losses = example(name).train(device, *arguments)
    if dist.get_rank() == 3:
        assert losses[-1] < 0.6 * losses[0], losses


@pytest.mark.parametrize("run", RUNS, ids=lambda run: "-".join(map(str, run)))
def test_an_example_learns(run):
    on_ranks(train, 4, *run)


def interrupted(device, join, folder):
    def train(rounds, folder, cut):
        # Timings choose the cut, and the losses depend on it, since what crosses it is compressed.
        def partition(*arguments, measure=scrimp.pipeline.partition, **options):
            cuts = measure(*arguments, **options)
            cuts.load_state_dict(cuts.state_dict() | {"starts": ["0", cut]})
            return cuts

        with mock.patch.object(scrimp.pipeline, "partition", partition):
            return example("pipelines_side_by_side").train(device, rounds, join, folder)

    whole = train(4, None, cut="2")
    # The resumed run would cut elsewhere, and has to keep the saved cut.
    assert [*train(2, folder, cut="2"), *train(4, folder, cut="1")] == whole
    return len(whole)


@pytest.mark.parametrize(("join", "steps"), [("sharded", [12, 12]), ("local", [36, 12])])
def test_pipelines_side_by_side_resume_exactly(join, steps, tmp_path):
    assert on_ranks(interrupted, 4, join, tmp_path) == [0, steps[0], 0, steps[1]]


def forecast(device):
    return str(example("will_it_pay").forecast(device))


def test_the_forecast():
    assert "Modelled milliseconds a step, for 2,048 rows" in on_ranks(forecast, 4)[0]
