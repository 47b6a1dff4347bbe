"""Offloading inside ShardedOptimizer changes no bit."""

import io

import pytest
import torch
import torch.distributed as dist

import scrimp
from scrimp._swap.tensor import is_offloaded
from scrimp.distributed import ShardedOptimizer
from tests.memory.swap_models import Language
from tests.support import backends, swapping
from tests.support.ranks import on_ranks
from tests.support.tensors import assert_equal

OPTIONS = ({}, {"state_bits": 16, "overlap": True}, {"state_bits": 8, "double_buffer": True})


def train(route, options, offloads_state, offloads_weights):
    torch.manual_seed(dist.get_rank())
    model, file = Language(128).to(route.device), io.BytesIO()
    if offloads_weights:
        scrimp.memory.offload_weights(model, route.to)
    options = options | {"offload": route.to if offloads_state else None, "bucket_size": 1 << 17}
    for half in range(2):
        optimizer = ShardedOptimizer(
            model.parameters(), scrimp.optim.AdamW, max_grad_norm=0.1, **options
        )
        if half:
            optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        for step in range(2):
            model(4 * half + 2 * step + dist.get_rank()).backward()
            optimizer.step()
            optimizer.zero_grad()
        arrays = [state["exp_avg"] for state in optimizer.state.values()]
        assert any(map(is_offloaded, arrays)) == offloads_state
        if not half:
            torch.save(optimizer.state_dict(), file)
    optimizer.flush()
    return model.state_dict(), optimizer.full_state_dict()["state"]


def on_route(work, name, *arguments):
    backends.require(name.partition("-")[0])
    on_ranks(work, 2, name, *arguments, fresh=name.startswith("cuda"))


def compare(_, name, options, directory):
    with swapping.use(name, directory) as route:
        expected = train(route, options, False, False)
        assert_equal(train(route, options, True, False), expected)
        assert_equal(train(route, options, True, True), expected)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *(("cpu-file", options) for options in OPTIONS),
        ("emulated-pinned", OPTIONS[-1]),
        *(pytest.param("cuda-pinned", options, marks=pytest.mark.cuda) for options in OPTIONS),
    ],
    ids=str,
)
def test_offloaded_state_and_weights(name, options, tmp_path):
    on_route(compare, name, options, tmp_path)


def refused(_, name, directory):
    with swapping.use(name, directory) as route:
        params = [torch.ones(1, requires_grad=True, device=route.device)]
        with pytest.raises(TypeError, match=r"does not take offload=.*scrimp\.optim"):
            ShardedOptimizer(params, torch.optim.Adam, offload=route.to)
        with pytest.raises(TypeError, match="does not take state_bits=8"):
            ShardedOptimizer([{"params": params, "state_bits": 8}], torch.optim.Adam)
        layer = scrimp.memory.offload_weights(torch.nn.Linear(99, 99), route.to, route.device)
        with pytest.raises(RuntimeError, match="cannot take an offloaded tensor"):
            dist.broadcast(layer.weight.detach(), 0)


@pytest.mark.parametrize(
    "name", backends.parameters(["cpu-file", "emulated-pinned", "cuda-pinned"])
)
def test_what_cannot_take_offloaded_tensors_is_refused(name, tmp_path):
    on_route(refused, name, tmp_path)


def step_shards(device, directory):
    from torch.distributed.fsdp import fully_shard

    results = []
    for to in (None, directory):
        torch.manual_seed(0)
        model, saved = fully_shard(torch.nn.Linear(256, 301).to(device)), None
        for _ in range(2):
            optimizer = scrimp.optim.AdamW(model.parameters(), max_grad_norm=1.0, offload=to)
            if saved:
                optimizer.load_state_dict(torch.load(io.BytesIO(saved.getvalue())))
            model(torch.full((2, 256), 1.0 + dist.get_rank())).square().sum().backward()
            optimizer.step()
            torch.save(optimizer.state_dict(), saved := io.BytesIO())
        moment = optimizer.state[model.weight]["exp_avg"].to_local()
        assert is_offloaded(moment) == bool(to)
        results.append([model.weight.to_local(), moment.clone()])
    assert_equal(*results)


def test_a_plain_optimizer_offloads_fsdp2s_shards(tmp_path):
    on_ranks(step_shards, 2, tmp_path)
