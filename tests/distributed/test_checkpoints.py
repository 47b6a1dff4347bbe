import copy
import io
import json

import pytest
import torch
import torch.distributed as dist

import scrimp
from scrimp.codecs import Exact, OneBit
from tests.distributed.helpers import new_params, sharded, train
from tests.fixtures import make_v1
from tests.support.ranks import on_ranks
from tests.support.tensors import assert_equal, assert_same_tree


def resumed_run(device, dtype, options):
    params, file = new_params(dtype=dtype), io.BytesIO()
    # A parameter that joins late gets buckets of its own, which the checkpoint has to describe.
    params[3].requires_grad_(False)
    first = sharded(params, **options)
    params[3].requires_grad_()
    twins = [p.requires_grad_() for p in train(first, params, range(3))]
    second = sharded(twins, **options | {"lr": 5.0, "bucket_size": 99_999})
    sent = first.stats()["bytes_sent"], second.stats()["bytes_sent"]
    torch.save(first.state_dict(), file)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert sent == (first.stats()["bytes_sent"], second.stats()["bytes_sent"])
    return train(first, params, range(3, 6)), train(second, twins, range(3, 6))


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {}),
        (torch.bfloat16, {"name": "AdamW", "state_bits": 4}),
        (torch.float32, {"name": "SGD", "codec": Exact()}),
        (torch.float32, {"name": torch.optim.NAdam, "residual_dtype": torch.bfloat16}),
        (torch.float32, {"warmup_steps": 4, "max_grad_norm": 1.0, "overlap": True}),
    ],
)
def test_a_resumed_run_continues_bit_for_bit(dtype, options):
    for straight, resumed in on_ranks(resumed_run, 3, dtype, options):
        assert_equal(resumed, straight)


def saved(params=None, **options):
    optimizer = sharded(params or new_params(), **{"codec": OneBit()} | options)
    for param in optimizer.param_groups[0]["params"]:
        param.grad = torch.ones_like(param)
    optimizer.step()
    return optimizer.state_dict()


def of_the_other_rank():
    parts = [None, None]
    dist.all_gather_object(parts, saved())
    return parts[1 - dist.get_rank()]


def of_a_newer_format():
    part = saved()
    record = json.loads(part["param_groups"][0]["exchange"]) | {"format_version": 2}
    part["param_groups"][0]["exchange"] = json.dumps(record)
    return part


def with_a_cut_residual():
    part = saved()
    part["state"][3][f"rank {dist.get_rank()} of 2"]["residual"] = torch.zeros(9)
    return part


WRONG_CHECKPOINTS = {
    "part of rank [01] of 2, but this is rank [01] of 2": of_the_other_rank,
    "format version 2.*upgrade": of_a_newer_format,
    r"has codecs Exact\(\)": lambda: saved(codec=Exact()),
    r"shape \[45, 37\], but ours has \[37, 45\]": lambda: saved(
        [torch.ones(45, 37, requires_grad=True), *new_params()[1:]]
    ),
    "another rule": lambda: saved(name="SGD"),
    r"parameter 3 does not fit.*\(9,\)": with_a_cut_residual,
    "small state.*export_state_dict": lambda: scrimp.optim.Adagrad(
        new_params(), state_bits=8
    ).state_dict(),
}


def after_two_steps():
    optimizer = sharded(params := new_params(), codec=OneBit())
    train(optimizer, params, range(2))
    return optimizer


def with_a_wrong_checkpoint(device, message):
    wrong, optimizer = WRONG_CHECKPOINTS[message](), after_two_steps()
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(wrong)
    assert_same_tree(optimizer.state_dict(), before)


@pytest.mark.parametrize("message", WRONG_CHECKPOINTS)
def test_a_wrong_checkpoint_is_named_and_changes_nothing(message):
    on_ranks(with_a_wrong_checkpoint, 2, message)


def with_a_misplaced_part(device):
    own, optimizer = saved(), after_two_steps()
    with pytest.raises(ValueError, match="one rank's part"):
        scrimp.optim.Adagrad(new_params()).load_state_dict(own)
    if dist.get_rank() == 0:
        optimizer.load_state_dict(own)
    with pytest.raises(ValueError, match="rank 0 has taken 1 steps, and rank 1 has taken 2"):
        optimizer.step()


def test_a_part_is_refused_by_a_plain_optimizer_and_when_one_rank_alone_loads():
    on_ranks(with_a_misplaced_part, 2)


def from_version_1(device):
    case = torch.load(make_v1.SHARDED, weights_only=True)[dist.get_rank()]
    optimizer = sharded([w.requires_grad_() for w in case["weights"]], codec=OneBit(), state_bits=8)
    optimizer.load_state_dict(case["state_dict"])
    return make_v1.continued(optimizer, dist.get_rank()), case["continued"]


def test_format_version_1_still_loads():
    for actual, expected in on_ranks(from_version_1, 2):
        assert_equal(actual, expected)
