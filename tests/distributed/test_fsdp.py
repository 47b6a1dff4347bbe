"""compress_fsdp: FSDP2's reduce-scatter, in packets."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable.replicate_with_fsdp import replicate
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.testing import assert_close

import scrimp
from scrimp.codecs import Exact, OneBit
from scrimp.distributed import compress_fsdp
from tests.distributed import divided
from tests.distributed.divided import ADAM, LIMIT, LONG_RUN, SGD, STEPS, run, whole_weights
from tests.support.own_codec import Halves
from tests.support.ranks import on_ranks
from tests.support.tensors import assert_equal, assert_same_tree


def sharded_network(mesh=None, **options):
    model = divided.network()
    # The second block's matrix is cut along its columns.
    fully_shard(model[0], mesh=mesh, **options)
    by_columns = {"shard_placement_fn": lambda p: Shard(1) if p.shape == (15, 48) else None}
    return fully_shard(model, mesh=mesh, **options | by_columns)


def gradients_of(model):
    return [p.grad if p.grad is None else p.grad.full_tensor() for p in model.parameters()]


def against_one_process(device):
    rank, model = dist.get_rank(), sharded_network()
    compress_fsdp(model, Exact())
    optimizer = scrimp.optim.SGD(model.parameters(), max_grad_norm=LIMIT, **SGD)
    reference, _, norms = divided.single_process(4)
    assert_close(run(model, optimizer, rank, range(STEPS)), norms)
    assert_close(whole_weights(model), whole_weights(reference))

    # What arrived and what is still owed add up to the exact gradients, whatever FSDP asks for.
    for codec, factor, forces_sums in ((OneBit(), None, False), (Halves(), 8.0, True)):
        model, reference = sharded_network(), divided.network()
        scaler = torch.amp.GradScaler("cpu", 64.0)
        exchange = compress_fsdp(model, codec, grad_scaler=scaler, warmup_steps=1)
        for module in (model, model[0]) if factor else ():
            module.set_gradient_divide_factor(factor)
            module.set_force_sum_reduction_for_comms(forces_sums)
        for step in range(3):
            scaler.scale(divided.loss_of(model, step, rank)).backward()
            sum(divided.loss_of(reference, step, r) / 4 for r in range(4)).backward()
        owed = exchange.full_state_dict()["pending"]["residuals"]
        # The model's own parameters, which are the second block's, are numbered first.
        owed = [owed[str((number + 6) % 12)] for number in range(12)]
        arrived = [gradient / 64 * (factor or 4) / 4 for gradient in gradients_of(model)]
        assert owed[2].any()
        assert_close(torch._foreach_add(arrived, owed), gradients_of_plain(reference))

    model = sharded_network()
    exchange = compress_fsdp(model)
    run(model, torch.optim.AdamW(model.parameters(), **ADAM), rank, range(LONG_RUN))
    assert 0 < exchange.stats()["relative_error"] < 10 and exchange.stats()["steps"] == LONG_RUN
    return whole_weights(model)


def gradients_of_plain(model):
    return [param.grad for param in model.parameters()]


def test_it_trains_as_one_process_does():
    divided.assert_converged(on_ranks(against_one_process, 4)[0], 4)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.sides, self.frozen = (
            nn.ModuleList(nn.Linear(15, 15) for _ in range(2)),
            nn.Linear(15, 15),
        )
        self.pair = nn.Sequential(nn.Linear(15, 15), nn.Linear(15, 15))
        self.frozen.requires_grad_(False)

    def forward(self, x, side):
        return self.pair(self.frozen(self.sides[side](x))).square().mean()


def branches():
    model = Branches()
    fully_shard(list(model.pair))
    return fully_shard(model)


def beside_fsdps_options(device):
    rank = dist.get_rank()
    # Exact packets give FSDP's own result: in bf16, with accumulation, and with a factor.
    for dtype, factor in ((torch.bfloat16, None), (torch.float16, None), (torch.float32, 1.0)):
        results = []
        for compresses in (True, False):
            model = sharded_network(mp_policy=MixedPrecisionPolicy(dtype, output_dtype=torch.float))
            if compresses:
                compress_fsdp(model, Exact())
            if factor:
                model.set_gradient_divide_factor(factor)
                # gloo has no premultiplied sum of its own.
                model.set_force_sum_reduction_for_comms(not compresses)
            model[0].register_forward_hook(lambda _, __, y, dtype=dtype: y.to(dtype))
            for step in range(2):
                model.set_requires_gradient_sync(step == 1)
                divided.loss_of(model, step, rank).backward()
            results.append([gradient.to(dtype) for gradient in gradients_of(model)])
        assert_close(*results)

    # The two sides are alike in size, and each must keep its own residual.
    model, plain = branches(), branches()
    exchange = compress_fsdp(model, OneBit())
    for side in (0, 1, 0):
        for each in (model, plain):
            each(divided.batch(side, rank)[0], side).backward()
        assert (model.sides[1].weight.grad is None) == (plain.sides[1].weight.grad is None)
    owed = exchange.full_state_dict()["pending"]["residuals"]
    assert sorted(map(int, owed)) == [0, 1, 2, 3, 6, 7, 8, 9]
    ours, theirs = gradients_of(model), gradients_of(plain)
    assert_close({n: ours[int(n)] + owed[n] for n in owed}, {n: theirs[int(n)] for n in owed})

    # An overflow reaches a gradient, and spares the residuals.
    (model(divided.batch(0, rank)[0], 0) * (torch.inf if rank else 1)).backward()
    assert not model.sides[0].weight.grad.full_tensor().isfinite().all()
    assert all(
        r.isfinite().all() for r in exchange.full_state_dict()["pending"]["residuals"].values()
    )

    wide = fully_shard(nn.Linear(1024, 512, bias=False))
    exchange = compress_fsdp(wide)
    before = exchange.stats()["bytes_sent"]
    wide(torch.ones(1, 1024)).sum().backward()
    assert exchange.stats()["bytes_sent"] - before == 1024 * 512 / 2 * 36 / 256
    assert exchange.stats()["compression_ratio"] == pytest.approx(1024 / 36)


def checkpoints_and_refusals(device):
    beside_fsdps_options(device)
    rank, models = dist.get_rank(), [sharded_network() for _ in range(2)]
    first, second = map(compress_fsdp, models)
    divided.loss_of(models[0], 0, rank).backward()
    saved, parts = copy.deepcopy(first.state_dict()), [None, None]
    second.load_state_dict(saved)
    for model in models:
        model.zero_grad()
        divided.loss_of(model, 1, rank).backward()
    assert_equal(*map(gradients_of, models))

    alone = init_device_mesh("cpu", (2, 1), mesh_dim_names=("outer", "inner"))["inner"]
    whole, single = first.full_state_dict(), compress_fsdp(sharded_network(alone))
    for exchange in (single, second):
        exchange.load_state_dict(whole)
        assert_same_tree(exchange.full_state_dict(), whole)

    dist.all_gather_object(parts, saved)
    for wrong, message in [
        (parts[1 - rank], f"but this is rank {rank} of 2"),
        (compress_fsdp(branches()).state_dict(), "residuals of shapes"),
    ]:
        with pytest.raises(ValueError, match=message):
            second.load_state_dict(wrong)
    assert_same_tree(second.full_state_dict(), whole)

    replicated = init_device_mesh("cpu", (2, 1), mesh_dim_names=("nodes", "shard"))
    for model, options, message in [
        (divided.network(), {}, "call fully_shard"),
        (replicate(divided.network()), {}, "is replicated"),
        (models[0], {}, "compressed already"),
        (sharded_network(replicated), {}, r"mesh of shape \(2, 1\).*give ShardedOptimizer"),
        (sharded_network(), {"warmup_steps": rank - 1}, "warmup_steps is -1"),
        (sharded_network(), {"codec": [Exact(), OneBit()][rank]}, "the ranks differ"),
    ]:
        with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
            compress_fsdp(model, **options)


def test_fsdps_options_checkpoints_and_refusals():
    on_ranks(checkpoints_and_refusals, 2)
