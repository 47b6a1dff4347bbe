import contextlib
import io

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from scrimp.codecs import Balanced, Exact, OneBit, Rotated
from scrimp.distributed import LowRank, compress
from tests.distributed.helpers import Net, weights_of
from tests.support import backends
from tests.support.own_codec import Halves
from tests.support.ranks import on_ranks
from tests.support.tensors import assert_equal

CODECS = [Exact(), OneBit(), Rotated(), Balanced(), Halves(), LowRank(2)]
WRAPPERS = [
    {},
    {"static_graph": True},
    {"find_unused_parameters": True},
    {"gradient_as_bucket_view": True},
]


def wrap(device="cpu", **options):
    # Tiny buckets, which DDP regroups after the first step.
    return DistributedDataParallel(Net(device), bucket_cap_mb=0.002, **options)


def trained(model):
    return [param for param in model.parameters() if param.requires_grad]


def summed_gradients(model, options, scales=(1,) * 5, before_step=lambda step: None):
    totals = [torch.zeros_like(param) for param in trained(model)]
    for step, scale in enumerate(scales):
        before_step(step)
        uses_optional = "find_unused_parameters" not in options or step % 3 > dist.get_rank() % 2
        model.zero_grad()
        # DDP itself cannot begin a static graph under no_sync.
        with model.no_sync() if step else contextlib.nullcontext():
            (scale * model(step + 50, uses_optional)).backward()
        (scale * model(step, uses_optional)).backward()
        for total, param in zip(totals, trained(model), strict=True):
            total += 0 if param.grad is None else param.grad / scale
    return totals


def with_pending(totals, exchange):
    pending = exchange.full_state_dict()["pending"]["params"]
    return [
        t.cpu() + pending[i].get("residual", 0) + pending[i].get("owner_residual", 0)
        for i, t in enumerate(totals)
    ]


def conserving_runs(device, options):
    expected, results = summed_gradients(wrap(device, **options), options), []
    ratios = []
    for codec in CODECS:
        model = wrap(device, **options)
        exchange = compress(model, codec, bucket_size=700)
        results.append(summed_gradients(model, options))
        assert_close(
            with_pending(results[-1], exchange),
            expected,
            check_device=False,
        )
        ratios.append(exchange.stats()["compression_ratio"])
    assert min(ratios[1:]) > 1.5 * ratios[0]
    return results


@pytest.mark.parametrize("backend", backends.parameters(backends.KINDS))
@pytest.mark.parametrize("options", WRAPPERS, ids=str)
def test_the_gradients_and_what_is_pending_add_up_to_ddps(backend, options):
    results = on_ranks(conserving_runs, 3, options, backend=backend)
    assert_equal(results, [results[0]] * 3)


def in_subgroups(device):
    groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    return conserving_runs(device, {"process_group": groups[dist.get_rank() % 2]})


def test_subgroups():
    first, second, *rest = on_ranks(in_subgroups, 4)
    assert_equal(rest, [first, second])
    assert not torch.equal(first[0][0], second[0][0])


def joined_run(device, codec, options):
    model = wrap(**options)
    if codec is not None:
        compress(model, codec)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    with model.join():
        for step in range(1 + 2 * dist.get_rank()):
            optimizer.zero_grad()
            model(step).backward()
            optimizer.step()
    return weights_of(model)


@pytest.mark.parametrize("options", WRAPPERS[::2], ids=str)
def test_ranks_that_run_out_of_data(options):
    expected = on_ranks(joined_run, 3, None, options)
    assert_close(on_ranks(joined_run, 3, Exact(), options), expected)
    for codec in (Rotated(4), LowRank(2)):
        results = on_ranks(joined_run, 3, codec, options)
        assert_equal(results, [results[0]] * 3)
        assert_close(results, expected, rtol=0, atol=0.01)


def scaled_runs(device, codec):
    class Scaler:
        scale = 1

        def get_scale(self):
            return self.scale

    scales, scaler, results = (1024, 2048, 8, 8, 65536), Scaler(), []
    for used in (scales, (1,) * 5):
        model = wrap()
        compress(model, codec, grad_scaler=scaler)
        results.append(
            summed_gradients(
                model, {}, used, lambda step, s=used: setattr(scaler, "scale", s[step])
            )
        )
    assert_close(*results)

    model, scaler = wrap(), torch.amp.GradScaler("cpu")
    exchange, optimizer = compress(model, codec), torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(4):
        before = weights_of(model)
        optimizer.zero_grad()
        scaler.scale(model(step) * (torch.inf if step == 1 and dist.get_rank() else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        assert torch.equal(model.module.first.weight, before[2]) == (step == 1)
    assert scaler.get_scale() == 32768 and exchange.stats()["skipped_steps"] == 1
    return weights_of(model)


@pytest.mark.parametrize("codec", [Rotated(), LowRank(2)], ids=repr)
def test_a_changing_loss_scale_and_an_overflow_on_one_rank(codec):
    assert_equal(*on_ranks(scaled_runs, 2, codec))


def resumed_run(device, codec):
    first, second, third, file = wrap(), wrap(), wrap(), io.BytesIO()
    exchanges = [compress(model, codec, warmup_steps=1) for model in (first, second, third)]
    summed_gradients(first, {})
    torch.save([exchanges[0].state_dict(), exchanges[0].full_state_dict()], file)
    part, whole = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    exchanges[1].load_state_dict(part)
    exchanges[2].load_state_dict(whole)
    assert_close(exchanges[2].full_state_dict(), whole)
    assert_equal(summed_gradients(second, {}), summed_gradients(first, {}))

    parts = [None, None]
    dist.all_gather_object(parts, part)
    with pytest.raises(ValueError, match="is the part of rank"):
        exchanges[1].load_state_dict(parts[1 - dist.get_rank()])
    with pytest.raises(ValueError, match=r"rank 0 has codec Rotated\(bits=1\)"):
        compress(wrap(), Rotated(1 + dist.get_rank()))
    with pytest.raises(TypeError, match="pass the DistributedDataParallel wrapper"):
        compress(Net())


@pytest.mark.parametrize("codec", [Rotated(), LowRank(2)], ids=repr)
def test_a_resumed_run_continues_bit_for_bit(codec):
    on_ranks(resumed_run, 2, codec)


def low_rank_run(device):
    torch.manual_seed(0)
    model = DistributedDataParallel(torch.nn.Linear(40, 30, bias=False))
    compress(model, LowRank(2))
    inputs, outputs = torch.randn(2, 40), torch.randn(2, 30)
    (model(inputs[dist.get_rank()]) @ outputs[dist.get_rank()]).backward()
    assert_close(model.module.weight.grad, outputs.T @ inputs / 2)


def test_low_rank_is_exact_for_a_gradient_of_that_rank():
    on_ranks(low_rank_run, 2)


def static_run_in_two_dtypes(device):
    class Mixed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.wide, self.narrow = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4).bfloat16()

        def forward(self, x):
            return self.narrow(self.wide(x).bfloat16()).sum()

    model = DistributedDataParallel(Mixed(), static_graph=True)
    compress(model)
    for _ in range(3):
        model(torch.full((4,), 1.0 + dist.get_rank())).backward()
    return [param.grad for param in model.parameters()]


def test_a_static_graph_whose_first_step_has_several_buckets():
    assert_equal(*on_ranks(static_run_in_two_dtypes, 2))
