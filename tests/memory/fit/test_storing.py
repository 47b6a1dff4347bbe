"""Packing, swapping and compressing, and the report that tells of them."""

import copy

import pytest
import torch
from torch import nn

from scrimp import memory
from tests.memory.fit import zoo
from tests.memory.fit.helpers import (
    TOLERANCE,
    Case,
    assert_exact,
    assert_identical,
    plain_peak,
    profiled_peak,
    totals,
)


def test_masks_are_packed_rather_than_drawn_again():
    case = zoo.dropout()
    assert totals(assert_exact(case, "50%", steps=2))["packed"] != "-"


def _never_replayed():
    return zoo.on_rows(zoo.Repeated(lambda x, layer: zoo.HalvedSine.apply(layer(x)), 40))


def test_what_cannot_be_replayed_is_swapped(tmp_path):
    case = _never_replayed()
    budget = plain_peak(case) // 8
    memory.fit(case.model, budget)
    with pytest.raises(memory.BudgetError):
        case.step()
    plan = assert_exact(case, budget, offload=tmp_path)
    assert totals(plan)["swapped"] != "-" and profiled_peak(case.step) <= TOLERANCE * budget


def test_a_kept_graph_keeps_what_it_has_swapped(tmp_path):
    def twice(case, model, number):
        (loss := case.loss(model, number)).backward(retain_graph=True)
        loss.backward()

    assert_exact(_never_replayed(), "20%", run=twice, steps=2, offload=tmp_path)


def test_swapping_from_the_cpu_to_the_cpu_says_that_it_saves_nothing():
    with pytest.warns(UserWarning, match="saves nothing"):
        plan = assert_exact(zoo.chain(), "50%", steps=1, offload="cpu")
    assert totals(plan)["swapped"] == "-"


class _Spy(torch.autograd.Function):
    """Notes how far what it gets back is from what it saved."""

    @staticmethod
    def forward(ctx, x, errors):
        ctx.save_for_backward(x)
        ctx.truth, ctx.errors = x.detach().numpy().copy(), errors
        return x / 2

    @staticmethod
    def backward(ctx, gradient):
        ctx.errors.append(abs(ctx.saved_tensors[0].detach().numpy() - ctx.truth).max())
        return gradient / 2, None


@pytest.mark.parametrize(("compress", "bound"), [({"error_bound": 0.02}, 0.02), (8, 0.04)])
def test_loss_is_bounded_and_never_compounded_by_a_replay(compress, bound):
    errors = []
    model = zoo.Repeated(
        lambda x, layer: _Spy.apply(layer(_Spy.apply(x, errors)).sin() * 4, errors)
    )
    case = zoo.on_rows(model)
    budget = int(0.5 * plain_peak(case))
    assert max(errors) == 0
    plan = memory.fit(case.model, budget, compress=compress)
    case.step()
    assert profiled_peak(case.step) <= TOLERANCE * budget and totals(plan)["compressed"] != "-"
    assert 0 < max(errors) <= bound


def test_nothing_is_compressed_while_the_budget_is_met():
    assert totals(assert_exact(zoo.chain(), "1GiB", steps=2, compress=2))["compressed"] == "-"


class LowRank(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.frozen = nn.Linear(width, width).requires_grad_(False)
        self.down, self.up = nn.Linear(width, 4), nn.Linear(4, width)

    def forward(self, x):
        return (x + self.frozen(x) + self.up(self.down(x))).sin().tanh()


@pytest.mark.parametrize("is_autocast", [False, True])
def test_lora_on_offloaded_weights(tmp_path, is_autocast):
    x = torch.randn(512, 128)

    def loss(model, _):
        with torch.autocast("cpu", enabled=is_autocast):
            return model(x)

    case = Case(nn.Sequential(*(LowRank(128) for _ in range(12)), zoo.MeanSquare()), loss)
    budget, twin = plain_peak(case) // 2, copy.deepcopy(case.model)
    plan = memory.fit(memory.offload_weights(case.model, tmp_path), budget)
    for model in (case.model, twin) * 2:
        model.zero_grad(set_to_none=False)
        case.step(model)
    assert_identical(*([p.grad for p in m.parameters()] for m in (case.model, twin)))
    assert totals(plan)["recomputed"] != "-" and profiled_peak(case.step) <= TOLERANCE * budget


def test_the_report_predicts_the_peak_and_groups_repeated_modules(tmp_path):
    case = zoo.encoder()
    plain = plain_peak(case)
    plan = memory.fit(case.model, plain // 2)
    assert "No step has run" in plan.report()
    case.step()
    report = plan.report()
    assert "*.layers.*.self_attn" in report and len(report.splitlines()) <= 18
    words = report.splitlines()[-2].split()
    assert float(words[2]) * 2**20 == pytest.approx(profiled_peak(case.step), rel=0.03)
    assert float(words[-5]) * 2**20 == pytest.approx(plain, rel=0.03)
    plan.plot(tmp_path / "memory.png")
    assert (tmp_path / "memory.png").read_bytes().startswith(b"\x89PNG")
