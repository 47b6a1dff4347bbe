"""Muon under ShardedOptimizer: whole matrices for their owners, and stripes for AdamW."""

import io
from collections import Counter

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.testing import assert_close

from bench.models import Transformer
from scrimp.codecs import Exact, OneBit
from scrimp.distributed import LinkSpeed, ShardedOptimizer, merge_state_dicts, will_it_pay
from scrimp.optim import AdamW, Muon, _orthogonalize, muon_groups
from tests.distributed.divided import mesh_of
from tests.distributed.helpers import Net, weights_of
from tests.support.ranks import on_ranks
from tests.support.tensors import assert_equal, assert_same_tree
from tests.support.threads import on_threads

MATRICES = ((37, 45), (24, 20), (24, 20), (24, 20), (0, 3), (8, 4, 3, 3), (3, 10, 6), (140, 130))
OTHERS = ((50, 30), (700,), ())
OPTIONS = {"lr": 0.02, "ns_dtype": torch.float32, "adjust_lr_fn": "match_rms_adamw"}


def new_groups():
    generator = torch.Generator().manual_seed(0)
    matrices, others = (
        [torch.randn(s, generator=generator) for s in each] for each in (MATRICES, OTHERS)
    )
    matrices[5] = matrices[5].contiguous(memory_format=torch.channels_last)
    matrices[2] = matrices[2].t().contiguous().t()
    return [
        {"params": [p.requires_grad_() for p in matrices]},
        {"params": [p.requires_grad_() for p in others], "use_muon": False},
    ]


def sharded(comm=None, groups=None, **options):
    options = OPTIONS | {"bucket_size": 1024, "process_group": comm} | options
    return ShardedOptimizer(groups or new_groups(), Muon, **options)


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def train(optimizer, steps, ranks):
    """On the mean of these ranks' gradients. The second matrix has none in the second step."""
    for step in steps:
        generators = [torch.Generator().manual_seed(100 * step + rank) for rank in ranks]
        for number, param in enumerate(params_of(optimizer)):
            total = sum(torch.randn(param.shape, generator=g) for g in generators)
            param.grad = None if (step, number) == (1, 1) else total / len(generators)
        optimizer.step()
    return [param.detach().clone() for param in params_of(optimizer)]


def through_a_file(saved):
    torch.save(saved, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def loaded(optimizer, weights, saved):
    for param, values in zip(params_of(optimizer), weights, strict=True):
        param.data.copy_(values)
    optimizer.load_state_dict(through_a_file(saved))
    return optimizer


def exact_run(_, options):
    return train(sharded(codec=Exact(), **options), range(4), [dist.get_rank()])


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (1, {}),
        (2, {"max_grad_norm": 0.5, "nesterov": False, "adjust_lr_fn": None}),
        (3, {"maximize": True, "transposed": True, "adjust_lr_fn": None}),
        (4, {"max_grad_norm": 0.5}),
    ],
)
def test_with_exact_packets_it_is_muon_on_the_mean(ranks, options):
    expected = train(Muon(new_groups(), **OPTIONS | options), range(4), range(ranks))
    results = on_ranks(exact_run, ranks, options)
    assert_close(results[0], expected)
    assert_equal(results, results[:1] * ranks)


def test_each_matrix_has_one_owner_who_orthogonalises_it_once(monkeypatch):
    shapes, iterate = [], _orthogonalize._iterate

    def counted(stack, group):
        shapes.extend([tuple(stack.shape[1:])] * len(stack))
        iterate(stack, group)

    def run(comm):
        optimizer = sharded(comm)
        train(optimizer, [0], [comm.rank])
        names = ["momentum_buffer"] * len(MATRICES) + ["exp_avg"]
        return [
            len(optimizer.state[p][n]) for p, n in zip(params_of(optimizer), names, strict=False)
        ]

    monkeypatch.setattr(_orthogonalize, "_iterate", counted)
    *matrices, striped = map(sorted, zip(*on_threads(run, 3), strict=True))
    assert matrices == [[0, 0, torch.Size(shape).numel()] for shape in MATRICES]
    assert sum(striped) == 1500 > max(striped)
    assert Counter(shapes) == {(37, 45): 1, (24, 20): 3, (8, 36): 1, (10, 6): 3, (140, 130): 1}


@pytest.mark.parametrize("ranks", [3, 4, 8])
@pytest.mark.parametrize("build", [Transformer, lambda: nn.GRU(300, 200, bias=False)])
def test_it_sends_no_more_than_stripes_do(ranks, build):
    def sent(comm, kind):
        model = build()
        groups = muon_groups(model) if kind is Muon else model.parameters()
        optimizer = ShardedOptimizer(groups, kind, process_group=comm)
        for param in model.parameters():
            param.grad = torch.ones_like(param)
        optimizer.step()
        return optimizer.stats()["bytes_sent"]

    whole, striped = (on_threads(sent, ranks, kind) for kind in (Muon, AdamW))
    assert sum(whole) < 1.02 * sum(striped)
    assert build is not Transformer or max(whole) < 1.1 * max(striped)


@pytest.mark.parametrize("bits", [32, 16, 8, 4])
def test_the_full_state_has_a_plain_muons_bits(bits):
    def run(comm):
        optimizer = sharded(comm, codec=Exact(), state_bits=bits)
        train(optimizer, range(3), [0])
        return optimizer.state_dict(), optimizer.full_state_dict()

    parts, (full, *_) = zip(*on_threads(run, 2), strict=True)
    assert_same_tree(merge_state_dicts(parts), full)
    plain = Muon(new_groups(), **OPTIONS, state_bits=bits)
    train(plain, range(3), [0])
    assert_equal(full["state"], plain.export_state_dict()["state"])


def resumed_from_a_part(_, options):
    def built(bucket_size):
        groups = new_groups()
        later = {"params": groups[0]["params"][5:]}
        del groups[0]["params"][5:]
        optimizer = sharded(None, groups, bucket_size=bucket_size, **options)
        optimizer.add_param_group(later)
        return optimizer

    first, rank = built(1024), [dist.get_rank()]
    second = loaded(built(4096), train(first, range(2), rank), first.state_dict())
    assert_same_tree(second.full_state_dict(), first.full_state_dict())
    assert_equal(*(train(optimizer, [2, 3], rank) for optimizer in (second, first)))
    first.flush(), second.flush()


@pytest.mark.parametrize("options", [{}, {"state_bits": 8}, {"double_buffer": True}], ids=str)
def test_a_ranks_part_resumes_bit_for_bit(options):
    on_ranks(resumed_from_a_part, 3, options)


def test_checkpoints_move_between_a_plain_muon_and_any_world_size():
    def run(comm, weights, saved, step):
        optimizer = loaded(sharded(comm, codec=Exact(), momentum=0.1), weights, saved)
        return train(optimizer, [step], [0]), optimizer.full_state_dict()

    plain = Muon(new_groups(), **OPTIONS)
    checkpoint = train(plain, [0], [0]), plain.state_dict()
    for step, ranks in enumerate((3, 2, 5), 1):
        checkpoint = on_threads(run, ranks, *checkpoint, step)[0]
    back = loaded(Muon(new_groups(), **OPTIONS), *checkpoint)
    assert_close(train(back, [4], [0]), train(plain, range(1, 5), [0]))


def test_residuals_survive_another_world_size_and_torchs_muon_loads_the_rest():
    def run(comm, saved=None):
        optimizer = sharded(comm, [{"params": new_groups()[0]["params"][:4]}], codec=OneBit())
        optimizer.load_state_dict(saved) if saved else train(optimizer, range(3), [comm.rank])
        return optimizer.full_state_dict()

    before = on_threads(run, 3)[0]
    after = on_threads(run, 2, before)[0]
    assert all(owed["owner_residual"].any() for owed in before["pending"]["params"].values())
    assert_close(*([s["state"], s["pending"]["params"]] for s in (after, before)))
    theirs = torch.optim.Muon(new_groups()[0]["params"][:4])
    theirs.load_state_dict(after)
    assert_equal(theirs.state_dict()["state"], before["state"])
    assert on_threads(run, 2, torch.optim.Muon(params_of(theirs)).state_dict())[0]["state"]


def through_distributed_checkpoint(_, folder):
    first, second, rank = sharded(), sharded(), [dist.get_rank()]
    weights = train(first, range(2), rank)
    dcp.save({"optimizer": first.state_dict()}, checkpoint_id=folder)
    dcp.load(saved := {"optimizer": second.state_dict()}, checkpoint_id=folder)
    loaded(second, weights, saved["optimizer"])
    assert_equal(train(second, [2], rank), train(first, [2], rank))


def test_distributed_checkpoint(tmp_path):
    on_ranks(through_distributed_checkpoint, 2, tmp_path)


def trained_net(_, options):
    model, losses = Net(), []
    optimizer = sharded(None, muon_groups(model), **{"lr": 0.01, "max_grad_norm": 1.0} | options)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, 121)
    for step in range(120):
        optimizer.zero_grad()
        loss = model(step, uses_optional=step % 2 == dist.get_rank() % 2)
        loss.backward()
        optimizer.step(), schedule.step(), losses.append(loss.item())
    optimizer.flush()
    assert sum(losses[-16:]) < 0.5 * sum(losses[:16])
    return weights_of(model)


@pytest.mark.parametrize(
    "options", [{}, {"double_buffer": True, "state_bits": 8, "warmup_steps": 2}]
)
def test_one_bit_trains_and_the_replicas_keep_the_same_bits(options):
    first, *others = on_ranks(trained_net, 3, options)
    assert_equal(others, [first] * 2)


def test_overlap_changes_no_bit():
    early = {"overlap": True, "free_gradients": True}
    assert_equal(on_ranks(trained_net, 2, early), on_ranks(trained_net, 2, {}))


@pytest.mark.parametrize("bits", [32, 8])
def test_offloading_changes_no_bit(bits, tmp_path):
    def run(comm, place):
        optimizer = sharded(comm, state_bits=bits, offload=place)
        weights = train(optimizer, range(3), [comm.rank])
        return weights, {type(s.get("momentum_buffer")).__name__ for s in optimizer.state.values()}

    (weights, kinds), (expected, _) = (
        zip(*on_threads(run, 2, p), strict=True) for p in (tmp_path, None)
    )
    assert_equal(weights, expected)
    assert "OffloadedTensor" in set().union(*kinds)


def test_edited_state():
    def edited(optimizer, ranks):
        train(optimizer, range(2), ranks)
        first, second, *_ = params_of(optimizer)
        optimizer.state[first]["momentum_buffer"] = torch.ones_like(first)
        del optimizer.state[second]
        return train(optimizer, [2], ranks)

    [weights, _] = on_threads(lambda comm: edited(sharded(comm, codec=Exact()), [comm.rank]), 2)
    assert_close(weights, edited(Muon(new_groups(), **OPTIONS), range(2)))


def on_a_mesh(_):
    mesh, wholes = mesh_of("tensor"), params_of(Muon(new_groups()))
    wholes, layouts = [wholes[6], wholes[0], wholes[8]], [Shard(0), Replicate(), Shard(1)]

    def spread(tensors):
        pairs = zip(tensors, layouts, strict=True)
        return [distribute_tensor(t.detach().clone(), mesh["tensor"], [at]) for t, at in pairs]

    def groups(params):
        return [{"params": params[:2]}, {"params": params[2:], "use_muon": False}]

    params, options = list(map(nn.Parameter, spread(wholes))), {"mesh": mesh, "data_dim": "data"}
    with pytest.raises(ValueError, match=r"parameter 2 is a DTensor that is cut.*adamw="):
        sharded(None, [{"params": params}], **options)
    optimizer = sharded(None, groups(params), codec=Exact(), max_grad_norm=1.0, **options)
    plain = Muon(groups(wholes), **OPTIONS, max_grad_norm=1.0)
    for step in (2, 3, 4):
        train(plain, [step], [0])
        for param, gradient in zip(params, spread([w.grad for w in wholes]), strict=True):
            param.grad = gradient
        optimizer.step()
    assert_close([param.full_tensor() for param in params], wholes)
    buffer = optimizer.full_state_dict()["state"][0]["momentum_buffer"]
    assert_close(buffer, plain.state[wholes[0]]["momentum_buffer"])


def test_on_a_mesh_it_needs_whole_matrices():
    on_ranks(on_a_mesh, 4)


def test_refusals():
    def run(comm):
        with pytest.raises(ValueError, match="muon_groups"):
            sharded(comm, [{"params": [torch.ones(3)]}])
        with pytest.raises(RuntimeError, match="complex"):
            sharded(comm, [{"params": [torch.ones(3, 3) * 1j]}])
        with pytest.raises(TypeError, match=r"pass scrimp\.optim\.Muon"):
            ShardedOptimizer([torch.ones(3, 3)], torch.optim.Muon, process_group=comm)
        optimizer = sharded(comm)
        before = train(optimizer, [0], [comm.rank])
        optimizer.param_groups[0].update(use_muon=False, betas=(0.9, 0.9), amsgrad=False)
        with pytest.raises(ValueError, match="chosen for the other rule"):
            train(optimizer, [1], [comm.rank])
        assert_equal(params_of(optimizer), before)

    on_threads(run, 2)
    with pytest.raises(ValueError, match="Muon's does not"):
        will_it_pay(nn.Linear(2, 2), print, torch.ones(4, 2), Muon, link=LinkSpeed(1e8))
