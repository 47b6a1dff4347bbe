"""Checks of Accelerate that test_as_stock.py runs on two ranks."""

from functools import partial
from unittest import mock

import accelerate
import pytest
import torch
import torch.distributed as dist
from torch import nn

from scrimp import integrations
from scrimp.codecs import Exact
from scrimp.distributed import ShardedOptimizer
from tests.integrations.as_stock.common import (
    ADVICE,
    adamw,
    assert_near,
    assert_nothing_in_flight,
    export_on_the_first_rank,
    images,
    sgd,
    weights_of,
)
from tests.support.tensors import assert_equal


def prepared(build, is_ours=True, **options):
    accelerator = (integrations if is_ours else accelerate).Accelerator(cpu=True, **options)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(27, 1))
    return accelerator, *accelerator.prepare(model, build(model.parameters()), images())


def loop(accelerator, model, optimizer, batches, steps=None, clip=None):
    for step, x in enumerate(batches, 1):
        with accelerator.accumulate(model):
            accelerator.backward((model(x) - 1).square().mean())
            if clip:
                clip(model.parameters())
            optimizer.step()
            optimizer.zero_grad()
        if step == steps:
            break
    return weights_of(model)


def accelerate_endings(folder):
    def evaluate():
        with torch.inference_mode():
            model.eval()(torch.ones(1, 1, 4, 4))

    def end_training():
        with mock.patch.object(dist, "destroy_process_group"):
            accelerator.end_training()

    endings = [
        evaluate,
        lambda: accelerator.wait_for_everyone(),
        lambda: accelerator.unwrap_model(model.eval()),
        lambda: accelerator.save_model(model, folder / "model"),
        lambda: accelerator.save_state(folder / "state"),
        lambda: accelerator.free_memory(),
        lambda: loop(accelerator, model, optimizer, batches),
        end_training,
    ]
    for end in endings:
        accelerator, model, optimizer, batches = prepared(
            partial(sgd, is_ours=True, double_buffer=True)
        )
        before = loop(accelerator, model, optimizer, batches, steps=2)
        end()
        assert not torch.equal(weights_of(model)[0], before[0])
        assert_nothing_in_flight(model, optimizer.optimizer)


def accelerate_leaves_weights_that_a_backward_or_a_saved_state_needs(_):
    accelerator, model, optimizer, batches = prepared(
        partial(sgd, is_ours=True, double_buffer=True)
    )
    before = loop(accelerator, model, optimizer, batches, steps=2)
    loss = model(torch.ones(1, 1, 4, 4)).sum()
    accelerator.wait_for_everyone()
    accelerator.backward(loss)
    optimizer.state_dict()
    assert_equal(list(accelerator.get_state_dict(model).values()), before)


def accelerate_clipping_that_cannot_work(_):
    parts = prepared(partial(sgd, is_ours=True))
    with pytest.warns(UserWarning, match="gradients were edited"):
        loop(*parts, clip=partial(nn.utils.clip_grad_norm_, max_norm=0.1))
    parts = prepared(partial(sgd, is_ours=True), gradient_accumulation_steps=2)
    with pytest.warns(UserWarning, match="a backward followed the clipping"):
        loop(*parts, clip=partial(parts[0].clip_grad_norm_, max_norm=0.1))


def accelerate_conversion(folder):
    def build(params):
        return ShardedOptimizer(params, torch.optim.AdamW, codec=Exact(), lr=0.01, eps=1e-3)

    ours, theirs = prepared(build), prepared(partial(adamw, is_ours=False), is_ours=False)
    loop(*ours)
    ours[0].save_state(folder / "state")
    with pytest.raises(ValueError, match=ADVICE):
        theirs[0].load_state(folder / "state")
    theirs[0].load_state(export_on_the_first_rank(folder / "state", folder / "plain"))
    assert_near(loop(*theirs), loop(*ours))


CHECKS = [
    accelerate_clipping_that_cannot_work,
    accelerate_conversion,
    accelerate_leaves_weights_that_a_backward_or_a_saved_state_needs,
    accelerate_endings,
]
