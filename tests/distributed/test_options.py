"""ShardedOptimizer's codecs, clipping, overlap, torch optimizers and DDP wrappers."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from scrimp.codecs import QSGD, Balanced, Exact, OneBit, Rotated, TopK
from scrimp.distributed import Recipe
from tests.distributed.helpers import Net, gradients, new_params, sharded, train, weights_of
from tests.support import backends
from tests.support.own_codec import Halves
from tests.support.ranks import on_ranks
from tests.support.tensors import assert_equal


def conserving_run(device, codec):
    params = new_params(device)
    optimizer = sharded(params, "SGD", **({} if codec is None else {"codec": codec}))
    return train(optimizer, params, range(5)), optimizer.full_state_dict()["pending"]["params"]


@pytest.mark.parametrize("backend", backends.parameters(backends.KINDS))
@pytest.mark.parametrize(
    "codec",
    [
        None,
        OneBit(),
        QSGD(3),
        TopK(0.1),
        Recipe(Halves(), Rotated(2)),
        Recipe(OneBit(), Halves()),
        Recipe(Halves(), Balanced(2)),
        Recipe(Balanced(), Halves()),
    ],
    ids=repr,
)
def test_what_was_applied_and_what_is_pending_add_up_to_exact_sgd(backend, codec):
    results = on_ranks(conserving_run, 3, codec, backend=backend)
    assert_equal(results, [results[0]] * 3)
    weights, pending = results[0]
    for i, start in enumerate(new_params()):
        total = sum(gradients(step, rank)[i] for step in range(5) for rank in range(3)) / 3
        owed = pending[i]["owner_residual"] - 0.1 * pending[i]["residual"]
        assert_close(weights[i] + owed, start - 0.1 * total)


def grouped_run(device):
    params, plain = new_params(), new_params()
    groups = [{"params": params[:3], "codec": Exact()}, {"params": params[3:]}]
    optimizer = sharded(groups, codec=OneBit(), warmup_steps=2, residual_dtype=torch.bfloat16)
    exact = sharded(plain, codec=Exact())
    assert_equal(train(optimizer, params, range(2)), train(exact, plain, range(2)))
    assert optimizer.stats()["relative_error"] == 0
    ours, theirs = train(optimizer, params, [2]), train(exact, plain, [2])
    assert_equal(ours[:3], theirs[:3])
    assert not torch.allclose(ours[3], theirs[3])
    assert "residual" not in optimizer.state[params[0]]
    assert optimizer.state[params[3]]["residual"].dtype == torch.bfloat16
    # One bit loses 60% of a Gaussian block, and 1,060 of the 2,726 elements are compressed.
    assert optimizer.stats()["relative_error"] == pytest.approx(0.6 * (1060 / 2726) ** 0.5, rel=0.1)


def test_a_warm_up_a_codec_for_each_group_and_bf16_residuals():
    on_ranks(grouped_run, 2)


TORCH_CLASSES = [
    torch.optim.Adagrad,
    torch.optim.AdamW,
    torch.optim.NAdam,
    torch.optim.Adadelta,
    torch.optim.Rprop,
]


def against_ddp(device, kind):
    ours, theirs = Net(device), DistributedDataParallel(Net(device))
    optimizer = sharded(ours.parameters(), kind, codec=Exact(), lr=1e-3, max_grad_norm=0.3)
    oracle = (torch.optim.AdamW if kind == "AdamW" else kind)(theirs.parameters(), lr=1e-3)
    for step in range(4):
        for model in (ours, theirs):
            model.zero_grad()
            model(step).backward()
        norm = nn.utils.clip_grad_norm_(theirs.parameters(), 0.3)
        optimizer.step()
        oracle.step()
        assert_close(optimizer.grad_norm, norm.cpu())
    assert norm > 0.3
    assert_close(weights_of(ours), weights_of(theirs))


@pytest.mark.parametrize("backend", backends.parameters(backends.KINDS))
@pytest.mark.parametrize("kind", ["AdamW", *TORCH_CLASSES], ids=str)
def test_exact_traffic_is_ddp_for_any_elementwise_optimizer(backend, kind):
    on_ranks(against_ddp, 2, kind, backend=backend)


def with_whole_tensor_optimizers(device):
    for kind in (torch.optim.Adafactor, torch.optim.LBFGS):
        with pytest.raises(TypeError, match="cannot be cut into stripes"):
            sharded(Net(device).parameters(), kind)


@pytest.mark.parametrize("backend", backends.parameters(backends.KINDS))
def test_other_optimizers_are_refused(backend):
    on_ranks(with_whole_tensor_optimizers, 2, backend=backend)


def clipped_norms(device, common):
    param, norms = torch.zeros(200, 256, requires_grad=True), []
    for options in ({"codec": Exact()}, {}, {"codec": QSGD(2)}):
        optimizer = sharded([param], "SGD", max_grad_norm=1.0, bucket_size=1 << 14, **options)
        norms.append([])
        for step in range(6):
            torch.manual_seed(step)
            param.grad = common * torch.randn(200, 256) + torch.randn(4, 200, 256)[dist.get_rank()]
            optimizer.step()
            norms[-1].append(optimizer.grad_norm)
    return torch.tensor(norms)


@pytest.mark.parametrize("common", [0.0, 3.0])
def test_the_clipping_norm_is_exacts_in_spite_of_the_codecs_noise(common):
    results = on_ranks(clipped_norms, 4, common)
    assert_equal(results, [results[0]] * 4)
    exact, *noisy = results[0]
    assert_close(noisy, [exact] * 2, rtol=0.03, atol=0)


def after_a_spike(device):
    param = torch.zeros(100, 256, requires_grad=True)
    optimizer = sharded([param], "SGD", lr=1.0, max_grad_norm=1.0)
    for size in [1e-4, 1e3, *[1e-4] * 10]:
        param.grad = size * torch.randn(100, 256)
        optimizer.step()
    return param.norm()


def test_a_clipped_spike_does_not_come_back_through_the_residual():
    assert on_ranks(after_a_spike, 2)[0] < 1.5


def uneven_run(device, options):
    model, sent_early = Net(device), []
    scaler = torch.amp.GradScaler(
        device.type, 256.0, growth_interval=2, enabled="grad_scaler" in options
    )
    options = options | ({"grad_scaler": scaler} if scaler.is_enabled() else {})
    optimizer = sharded(
        model.parameters(), "AdamW", lr=0.01, max_grad_norm=0.5, bucket_size=512, **options
    )
    for step in range(5):
        # Unused on every rank at first, and then on one at a time.
        uses_optional = step > 0 and step % 3 != dist.get_rank()
        before = optimizer.stats()["bytes_sent"]
        optimizer.zero_grad()
        with optimizer.no_sync():
            scaler.scale(model(step + 50, uses_optional)).backward()
        assert optimizer.stats()["bytes_sent"] == before
        scaler.scale(model(step, uses_optional)).backward()
        sent_early.append(optimizer.stats()["bytes_sent"] > before)
        assert (model.first.weight.grad is None) == options.get("free_gradients", False)
        scaler.step(optimizer)
        scaler.update()
        model.last.bias.requires_grad_(step >= 2)
    return weights_of(model), any(sent_early)


@pytest.mark.parametrize("backend", backends.parameters(backends.KINDS))
@pytest.mark.parametrize("options", [{}, {"free_gradients": True}, {"grad_scaler": True}], ids=str)
def test_overlap_changes_only_when_the_bytes_leave(backend, options):
    [(expected, is_early), *_] = on_ranks(uneven_run, 3, {}, backend=backend)
    results = on_ranks(uneven_run, 3, options | {"overlap": True}, backend=backend)
    assert not is_early and all(is_early for _, is_early in results)
    assert_equal([weights for weights, _ in results], [results[0][0]] * 3)
    assert_close(results[0][0], expected)


def overlap_faults(device):
    model = Net()
    optimizer = sharded(model.parameters(), overlap=True)
    before = weights_of(model)
    (model(0) * (torch.nan if dist.get_rank() else 1)).backward()
    with pytest.warns(RuntimeWarning, match="skipped a step"):
        optimizer.step()
    assert not any(state["residual"].any() for state in optimizer.state.values())

    optimizer.zero_grad()
    model(0).backward()
    with pytest.raises(RuntimeError, match=r"call step\(\) before saving"):
        optimizer.state_dict()
    with pytest.raises(RuntimeError, match=r"second gradient before step\(\)"):
        model(0).backward()
    if dist.get_rank() == 1:
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    with pytest.raises(RuntimeError, match="changed after overlap=True had sent it"):
        optimizer.step()

    optimizer.zero_grad()
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(model(0)).backward()
    with pytest.raises(RuntimeError, match="pass the GradScaler as grad_scaler="):
        scaler.step(optimizer)
    assert_equal(weights_of(model), before)


def test_overlap_refuses_what_it_cannot_honour():
    on_ranks(overlap_faults, 2)


def calls_before_the_step(device, overlap):
    params = new_params(seed=dist.get_rank())
    optimizer = sharded(params[:4], "SGD", codec=Exact(), overlap=overlap)
    for step in range(3):
        optimizer.zero_grad()
        # Rank 1 lacks a gradient of the first bucket, so it sends nothing in the backward.
        used = params[:3] + params[4:] if dist.get_rank() else params
        sum(param.square().sum() for param in used).backward()
        if step == 1:
            if overlap:
                assert bool(optimizer._exchange._sent) == (dist.get_rank() == 0)
                with pytest.raises(RuntimeError, match=r"call step\(\) before saving"):
                    optimizer.full_state_dict()
            optimizer.add_param_group({"params": params[4:], "lr": 0.3})
        optimizer.step()
    return [param.detach() for param in params]


def test_no_call_between_the_backward_and_the_step_crosses_overlaps_buckets():
    expected = on_ranks(calls_before_the_step, 2, False)[0]
    assert_close(on_ranks(calls_before_the_step, 2, True), [expected] * 2)


def wrapped_run(device, is_wrapped, overlap):
    model = net = Net()
    optimizer = sharded(net.parameters(), overlap=overlap)
    if is_wrapped:
        model = DistributedDataParallel(net)
        optimizer.attach(model)
    for step in range(3):
        model.zero_grad()
        net.mark.fill_(dist.get_rank() + 1)
        with (model if is_wrapped else optimizer).no_sync():
            model(step + 50).backward()
        assert net.mark == (1 if is_wrapped else dist.get_rank() + 1)
        model(step).backward()
        optimizer.step()
    return weights_of(net), net.first.weight.grad


@pytest.mark.parametrize("overlap", [False, True])
def test_an_attached_wrapper_changes_nothing_but_the_buffers(overlap):
    assert_equal(on_ranks(wrapped_run, 2, True, overlap), on_ranks(wrapped_run, 2, False, False))


def with_a_reducing_wrapper(device):
    net = Net()
    optimizer = sharded(net.parameters())
    model = DistributedDataParallel(net)
    model(0).backward()
    with pytest.raises(RuntimeError, match=r"travel twice.*attach"):
        optimizer.step()
    with pytest.raises(ValueError, match=r"conv\.weight is not this optimizer's"):
        optimizer.attach(DistributedDataParallel(Net()))
    optimizer.attach(model)
    optimizer.step()


def test_a_wrapper_that_still_reduces_is_noticed():
    on_ranks(with_a_reducing_wrapper, 2)


def spike_in_one_group(device):
    clipped, free = (torch.zeros(10, 256, requires_grad=True) for _ in range(2))
    optimizer = sharded([{"params": [clipped], "max_grad_norm": 1.0}, {"params": [free]}], "SGD")
    clipped.grad, free.grad = 1e3 * torch.randn(10, 256), torch.randn(10, 256)
    optimizer.step()
    assert optimizer.state[free]["residual"].norm() > 0.7 * free.grad.norm()


def test_a_spike_leaves_the_residuals_of_groups_that_are_not_clipped():
    on_ranks(spike_in_one_group, 2)


def switching_run(device):
    params = new_params()
    optimizer = sharded(params, "SGD")
    train(optimizer, params, range(2))
    optimizer.param_groups[0]["codec"] = Exact()
    weights = train(optimizer, params, [2])
    optimizer.load_state_dict(optimizer.state_dict())
    return weights


def test_switching_to_exact_pays_what_is_owed():
    for i, (start, end) in enumerate(zip(new_params(), on_ranks(switching_run, 2)[0], strict=True)):
        total = sum(gradients(step, rank)[i] for step in range(3) for rank in range(2)) / 2
        assert_close(end, start - 0.1 * total)


def overlap_after_loading(device):
    def run(model, optimizer):
        model(0).backward()
        optimizer.step()
        return optimizer.state_dict()

    model = Net()
    saved = run(model, sharded(model.parameters(), overlap=True, warmup_steps=1))
    model = Net().requires_grad_()
    optimizer = sharded(model.parameters(), overlap=True, warmup_steps=1)
    if dist.get_rank() == 0:
        optimizer.load_state_dict(saved)
    with pytest.raises(ValueError, match="rank 0 has taken 1 steps, and rank 1 has taken 0"):
        run(model, optimizer)
    optimizer.load_state_dict(saved)
    run(model, optimizer)
    assert optimizer.state[model.last.bias]["step"] == 1


def test_overlap_checks_checkpoints_before_it_sends_and_takes_in_the_unfrozen():
    on_ranks(overlap_after_loading, 2)


def never_stepped(device):
    params = new_params()
    optimizer = sharded(params, torch.optim.Rprop)
    params[0].grad = torch.ones_like(params[0])
    optimizer.step()
    assert list(optimizer.full_state_dict()["state"]) == [0]


def test_a_torch_optimizers_placeholders_are_not_exported():
    on_ranks(never_stepped, 2)
