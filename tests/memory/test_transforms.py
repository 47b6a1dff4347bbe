"""`torch.func` and forward-mode AD inside a model."""

import sys

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.utils.weak import WeakIdKeyDictionary

from scrimp.memory._saved import transforms
from tests.memory.savers import SAVERS, WIDTH, assert_as_plain, blocks, caller


def _grad(block, x):
    y = block.linear(x)
    change = func.grad(lambda bias: (y + bias).tanh().mean())(block.bias)
    return y - change


def _vjp(block, x):
    y, pull_back = func.vjp(lambda x: block.linear(x).tanh(), x)
    return pull_back(y)[0]


def _hessian(block, x):
    return block.linear(x) + func.hessian(lambda bias: bias.sin().sum() ** 2)(block.bias)[0]


def _jvp(block, x):
    return sum(func.jvp(lambda x: block.linear(x).sin(), (x,), (torch.ones_like(x),)))


def _dual(block, x):
    with forward_ad.dual_level():
        y = block.linear(forward_ad.make_dual(x, torch.ones_like(x))).sin()
        return sum(forward_ad.unpack_dual(y))


def _vmap(block, x):
    return func.vmap(lambda rows: block.linear(rows).sin())(x.view(4, -1, WIDTH)).view_as(x)


def _per_sample(block, x):
    return func.vmap(func.grad(lambda row: block.linear(row).sin().sum()))(x)


@pytest.mark.parametrize("saver", SAVERS)
@pytest.mark.parametrize("act", [_grad, _vjp, _hessian, _jvp, _dual, _vmap, _per_sample])
def test_a_transform_inside_the_model(act, saver, tmp_path):
    assert_as_plain(saver, blocks(act, depth=4), tmp_path, budget="85%")
    assert sys.getprofile() is None


@pytest.mark.parametrize("saver", SAVERS)
def test_a_first_use_in_a_later_step_says_what_to_do(saver, tmp_path, monkeypatch):
    monkeypatch.setattr(transforms, "_uses_transforms", WeakIdKeyDictionary())
    profiles, x = [], torch.randn(256, WIDTH)
    model = blocks(
        lambda block, x: (profiles.append(sys.getprofile()), block.linear(x))[1], depth=1
    )
    call = caller(saver, model, tmp_path, "1GiB" if saver != "fit" else "2MiB")
    for _ in range(2):
        call(x).sum().backward()
    assert profiles[0] is not None and profiles[-1] is None
    model[0].act = _grad
    with pytest.raises(RuntimeError, match="Run the step again"):
        call(x)
    call(x).sum().backward()
