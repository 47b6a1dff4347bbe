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


def test_with_exact_packets_it_trains_as_one_process_does():
    on_ranks(against_one_process, 4)


def conserving_run(device, codec, factor):
    model, reference = sharded_network(), divided.network()
    scaler = torch.amp.GradScaler("cpu", 64.0)
    exchange = compress_fsdp(model, codec, grad_scaler=scaler, warmup_steps=1)
    for module in (model, model[0]) if factor else ():
        module.set_gradient_divide_factor(factor)
        module.set_force_sum_reduction_for_comms(True)
    for step in range(3):
        scaler.scale(divided.loss_of(model, step, dist.get_rank())).backward()
        sum(divided.loss_of(reference, step, r) / 4 for r in range(4)).backward()
    owed = exchange.full_state_dict()["pending"]["residuals"]
    # The model's own parameters, which are the second block's, are numbered first.
    owed = [owed[str((number + 6) % 12)] for number in range(12)]
    arrived = [gradient / 64 * (factor or 4) / 4 for gradient in gradients_of(model)]
    assert owed[2].any()
    assert_close(torch._foreach_add(arrived, owed), [p.grad for p in reference.parameters()])


@pytest.mark.parametrize(("codec", "factor"), [(OneBit(), None), (Halves(), 8.0)])
def test_what_arrived_and_what_is_owed_add_up_to_the_exact_gradients(codec, factor):
    on_ranks(conserving_run, 4, codec, factor)


def long_run(device):
    model = sharded_network()
    exchange = compress_fsdp(model)
    run(model, torch.optim.AdamW(model.parameters(), **ADAM), dist.get_rank(), range(LONG_RUN))
    assert 0 < exchange.stats()["relative_error"] < 10 and exchange.stats()["steps"] == LONG_RUN
    return whole_weights(model)


def test_the_default_codec_converges():
    divided.assert_converged(on_ranks(long_run, 4)[0], 4)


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


def accumulated_in(device, dtype, factor):
    results = []
    for compresses in (True, False):
        model = sharded_network(mp_policy=MixedPrecisionPolicy(dtype, output_dtype=torch.float))
        if compresses:
            compress_fsdp(model, Exact())
        if factor:
            model.set_gradient_divide_factor(factor)
            # gloo has no premultiplied sum of its own.
            model.set_force_sum_reduction_for_comms(not compresses)
        model[0].register_forward_hook(lambda _, __, y: y.to(dtype))
        for step in range(2):
            model.set_requires_gradient_sync(step == 1)
            divided.loss_of(model, step, dist.get_rank()).backward()
        results.append([gradient.to(dtype) for gradient in gradients_of(model)])
    assert_close(*results)


@pytest.mark.parametrize(
    ("dtype", "factor"), [(torch.bfloat16, None), (torch.float16, None), (torch.float32, 1.0)]
)
def test_exact_packets_give_fsdps_own_result(dtype, factor):
    on_ranks(accumulated_in, 2, dtype, factor)


def through_branches(device):
    rank = dist.get_rank()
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


def test_residuals_follow_their_parameters_and_outlast_an_overflow():
    on_ranks(through_branches, 2)


def counted_run(device):
    wide = fully_shard(nn.Linear(1024, 512, bias=False))
    exchange = compress_fsdp(wide)
    before = exchange.stats()["bytes_sent"]
    wide(torch.ones(1, 1024)).sum().backward()
    # The first step also agrees on a byte for each column of each shard.
    assert exchange.stats()["bytes_sent"] - before == 1024 * 512 / 2 * 36 / 256 + 2 * 1024
    assert exchange.stats()["compression_ratio"] == pytest.approx(1024 / 36)


def test_the_bytes_are_counted():
    on_ranks(counted_run, 2)


def with_checkpoints(device):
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


def test_checkpoints_resume_reshard_and_are_checked():
    on_ranks(with_checkpoints, 2)


def compressed_network():
    compress_fsdp(model := sharded_network())
    return model


def hybrid_network():
    return sharded_network(init_device_mesh("cpu", (2, 1), mesh_dim_names=("nodes", "shard")))


# Each message, and the arguments that earn it on a rank.
REFUSALS = {
    "call fully_shard": lambda _: (divided.network(), {}),
    "is replicated": lambda _: (replicate(divided.network()), {}),
    "compressed already": lambda _: (compressed_network(), {}),
    r"mesh of shape \(2, 1\).*give ShardedOptimizer": lambda _: (hybrid_network(), {}),
    "warmup_steps is -1": lambda rank: (sharded_network(), {"warmup_steps": rank - 1}),
    "the ranks differ": lambda rank: (sharded_network(), {"codec": [Exact(), OneBit()][rank]}),
}


def refused(device, message):
    model, options = REFUSALS[message](dist.get_rank())
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        compress_fsdp(model, **options)


@pytest.mark.parametrize("message", REFUSALS)
def test_what_cannot_work_is_refused_on_every_rank(message):
    on_ranks(refused, 2, message)
