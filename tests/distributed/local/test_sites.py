"""Ranks that share a fast link train together, and only their site's delta crosses the slow one."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import scrimp
from scrimp.codecs import Exact
from scrimp.distributed import LocalSteps, ShardedOptimizer
from tests.distributed.local.helpers import assert_all_equal, network, simulate, train, weights
from tests.distributed.local.test_saving import through_a_file
from tests.support.ranks import on_ranks
from tests.support.tensors import assert_equal


def build(kind, sites, **options):
    model = network()
    if kind == "fsdp":
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("sites", "site"))["site"]
        group = mesh.get_group()
        fully_shard(model, mesh=mesh)
    else:
        group = dist.new_subgroups_by_enumeration(sites)[0]
    if kind == "ddp":
        model = nn.parallel.DistributedDataParallel(model, process_group=group)
    if kind == "sharded":
        settings = {"codec": Exact(), "process_group": group, "lr": 0.01}
        inner = ShardedOptimizer(model.parameters(), scrimp.optim.AdamW, **settings)
    else:
        inner = scrimp.optim.AdamW(model.parameters(), lr=0.01)
    return model, LocalSteps(inner, 4, site_group=group, **options)


def exact(_, kind, sites):
    model, optimizer = build(kind, sites, codec=Exact())
    train(model, optimizer, range(8))
    return weights(model), optimizer.stats()["bytes_sent"]


@pytest.mark.parametrize(
    ("kind", "sites"),
    [("ddp", [[0, 1, 2], [3]]), ("sharded", [[0, 2], [1, 3]]), ("fsdp", [[0, 1], [2, 3]])],
)
def test_a_site_is_one_worker_and_sends_its_delta_once(kind, sites):
    found, sent = zip(*on_ranks(exact, 4, kind, sites), strict=True)
    assert_all_equal(found)
    assert_close(found[0], simulate([4, 4], 2, sites=sites), rtol=0, atol=5e-5)
    once = 2 * 4 * sum(weight.numel() for weight in found[0])
    # The rest is padding, and the messages with which the ranks start.
    assert once < sum(sent[rank] for rank in sites[0]) < 1.3 * once


def compressed(_, kind):
    sites = [[0, 1], [2, 3]]
    model, optimizer = build(kind, sites, overlap=True, fragments=2)
    train(model, optimizer, range(7))
    local = optimizer.state_dict()
    own = through_a_file(local["local_steps"])
    second, resumed = build(kind, sites, overlap=True, fragments=2)
    resumed.load_state_dict(
        scrimp._torch_private.tree_map_only(torch.Tensor, torch.clone, local) | {"local_steps": own}
    )
    for pair in ((model, optimizer), (second, resumed)):
        train(*pair, range(7, 10))
        pair[1].flush()
    assert_equal(weights(second), weights(model))
    full = optimizer.full_state_dict()
    assert_equal(
        [each["anchor"] for _, each in sorted(full["local_steps"]["full"]["params"].items())],
        weights(model),
    )
    third, fresh = build(kind, sites)
    fresh.load_state_dict(full)
    assert_equal(weights(third), weights(model))
    return weights(model)


@pytest.mark.parametrize("kind", ["ddp", "sharded", "fsdp"])
def test_overlap_and_checkpoints(kind):
    assert_all_equal(on_ranks(compressed, 4, kind))


def waiting(_):
    model, optimizer = build("ddp", [[0, 1], [2, 3]])
    train(model, optimizer, range(4 if dist.get_rank() < 2 else 12))
    optimizer.flush()
    return optimizer.rounds


def test_every_rank_counts_the_rounds_that_its_site_waited_through():
    assert on_ranks(waiting, 4) == [3] * 4


def poisoned(_):
    model, optimizer = build("fsdp", None)
    train(model, optimizer, range(3))
    if dist.get_rank() == 3:
        model[0].bias.detach().to_local().fill_(torch.inf)
    optimizer.flush()
    assert optimizer.stats()["resets"] == dist.get_rank() // 2
    return weights(model)


@pytest.mark.filterwarnings("ignore:.*inf or NaN")
def test_one_bad_shard_sends_its_whole_site_back():
    assert_all_equal(on_ranks(poisoned, 4))
