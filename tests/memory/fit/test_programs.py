"""Random programs of views, writes and random ops, near the lowest peak that each can reach."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from scrimp import memory
from tests.memory.fit import zoo
from tests.memory.fit.helpers import TOLERANCE, Case, assert_exact, plain_peak, profiled_peak

_SIDE = 96


def _patched(a, b):
    result = a.clone()
    result[::2, 8:40] = b[1::2, :32].cos()
    return result


def _read_then_written(a, b):
    opaque = zoo.HalvedSine.apply(a + b)
    read = (opaque + 1).sin()
    return opaque.add_(read)


def _with_out(a, b):
    with torch.no_grad():
        gate = torch.maximum(a, b, out=torch.empty_like(a))
    return a * gate.tanh()


_OPS = [
    lambda a, b: a + b.t(),
    lambda a, b: a * b.sigmoid(),
    lambda a, b: (a @ b).div_(_SIDE).tanh_(),
    lambda a, b: F.dropout(a, 0.3) - b,
    lambda a, b: torch.cat([a, b])[_SIDE // 2 : -_SIDE // 2].softmax(1),
    lambda a, b: torch.where(a > b, a, torch.zeros_like(b)),
    lambda a, b: F.layer_norm(a, (_SIDE,)) * b[:1].expand_as(a).sin(),
    lambda a, b: a.sort(1).values + b.detach(),
    lambda a, b: a.double().cumsum(0).sin().float(),
    lambda a, b: a[torch.randperm(_SIDE)] * torch.tensor(0.5),
    lambda a, b: zoo.HalveInPlace.apply(a + b),
    _patched,
    _read_then_written,
    _with_out,
]


class Program(nn.Module):
    def __init__(self, seed, length=36):
        super().__init__()
        chance = random.Random(seed)
        self.weights = nn.ParameterList(torch.randn(_SIDE, _SIDE) for _ in range(3))
        self.code = [(chance.choice(_OPS), chance.randrange(6)) for _ in range(length)]

    def forward(self):
        recent = [*self.weights]
        for op, source in self.code:
            recent = [op(recent[0], [*recent, *self.weights][source]), *recent[:2]]
        return sum(tensor.square().mean() for tensor in recent)


@pytest.mark.filterwarnings("error:this step could not be foreseen")
@pytest.mark.parametrize("swaps", [False, True])
@pytest.mark.parametrize("seed", range(7))
def test_a_random_program(seed, swaps, tmp_path):
    case = Case(Program(seed), lambda model, _: model())
    plain, options = plain_peak(case), {"offload": tmp_path} if swaps else {}
    memory.fit(case.model, 1, **options)
    with pytest.raises(memory.BudgetError) as raised:
        case.step()
    budget = raised.value.lowest + (plain - raised.value.lowest) * (seed % 2) // 3
    assert budget < 0.8 * plain
    assert_exact(case, budget, steps=2, **options)
    assert profiled_peak(case.step) <= TOLERANCE * budget
