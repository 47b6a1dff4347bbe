"""Steps whose input sizes have never been seen, and which borrow a schedule."""

import random
import warnings

import pytest
import torch
from torch import nn

from scrimp import memory
from scrimp.memory._planning import lending
from scrimp.memory._planning.mixture import Mixture
from tests.memory.fit import zoo
from tests.memory.fit.helpers import TOLERANCE, Case, assert_exact, plain_peak, profiled_peak

pytestmark = pytest.mark.filterwarnings("error:this step could not be foreseen")


def _measured(plan):
    """The input sizes of the steps that have measured themselves."""
    return [sizes for sizes, _ in plan._cache._entries]


def _language(name, shapes):
    batches = [torch.randint(200, shape) for shape in shapes]

    def loss(model, number):
        return model(input_ids=batches[number], labels=batches[number]).loss

    return Case(zoo.CASES[name]().model, loss)


def _assert_borrows(case, budget, steps, measured, **options):
    plan = assert_exact(case, budget, steps=steps, **options)
    assert len(_measured(plan)) == measured
    peaks = [profiled_peak(lambda n=n: case.step(number=n)) for n in range(measured, steps)]
    assert len(_measured(plan)) == measured
    assert 0.8 * budget < max(peaks) <= TOLERANCE * budget


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert"])
def test_shorter_and_longer_batches_are_exact_and_within_the_budget(name):
    case = _language(name, [(4, length) for length in (64, 48, 61, 53, 37, 81)])
    _assert_borrows(case, plain_peak(case) // 2, steps=6, measured=2)


def test_the_batch_and_the_length_may_both_vary():
    case = _language("llama", [(6, 48), (4, 48), (4, 64), (5, 57), (3, 70), (6, 60)])
    _assert_borrows(case, plain_peak(case) // 2, steps=6, measured=3)


@pytest.mark.parametrize("swaps", [False, True])
def test_images_of_new_sizes(swaps, tmp_path):
    images = [torch.randn(4, 8, side, side) for side in (64, 48, 56, 72)]
    case = Case(zoo.UNet(), lambda model, n: model(image=images[n])["mask"].sum())
    options = {"offload": tmp_path} if swaps else {}
    _assert_borrows(case, int(0.8 * plain_peak(case)), steps=4, measured=2, **options)


def test_a_share_follows_the_real_length_and_not_the_rounded_one():
    case = _language("gpt2", [(4, 64), (4, 48), (4, 81)])
    case.step()
    plain = profiled_peak(lambda: case.step(number=2))
    plan = assert_exact(case, "50%", steps=3)
    assert len(_measured(plan)) == 2 and plan._limit.nbytes == pytest.approx(plain / 2, rel=0.03)
    assert profiled_peak(lambda: case.step(number=2)) <= TOLERANCE * plain / 2


def _rows(between, counts, depth=16):
    batches = [torch.randn(count, 64) for count in counts]
    model = nn.Sequential(zoo.Repeated(between, depth), zoo.MeanSquare())
    return Case(model, lambda model, number: model(batches[number]))


def _another_op(x, layer):
    return layer(x).tanh() if len(x) != 900 else layer(x).sin().cos().sin()


def _larger_tensors(x, layer):
    return layer(x).repeat(1, 3 if len(x) == 900 else 1).tanh()[:, :64] + x


@pytest.mark.parametrize("between", [_another_op, _larger_tensors])
def test_a_step_that_belies_its_prediction_keeps_the_budget_and_the_bits(between):
    case, budget = _rows(between, [1024, 800, 900]), 3 << 20
    assert_exact(case, budget, steps=3).remove()
    plan = memory.fit(case.model, budget)
    case.step(number=0), case.step(number=1)
    assert profiled_peak(lambda: case.step(number=2)) <= TOLERANCE * budget
    assert (900, 64) in _measured(plan) and not plan._lender._predicted


def test_a_model_whose_ops_depend_on_the_length_never_borrows():
    batches = [torch.randn(length, 128, 32) for length in (12, 10, 11, 9)]
    case = Case(zoo.recurrent().model, lambda model, number: model(batches[number]))
    plan = assert_exact(case, int(0.8 * plain_peak(case)), steps=4)
    assert len(_measured(plan)) == 4 and not plan._lender._next_pause


def test_a_new_length_is_refused_only_by_its_own_measurements():
    case = _rows(lambda x, layer: layer(x).tanh(), [900, 1000, 1025, 1300])
    case.step()
    memory.fit(case.model, 1)
    with pytest.raises(memory.BudgetError) as raised:
        case.step(number=2)
    memory.fit(case.model, raised.value.lowest)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # A step that measures itself may overshoot here.
        for number in (0, 1, 2):
            case.step(number=number)
    with pytest.raises(memory.BudgetError):
        case.step(number=3)


def test_thousands_of_shapes_leave_a_bounded_cache(monkeypatch):
    monkeypatch.setattr(lending, "_MOST_PREDICTED", 8)
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2), nn.Tanh())
    plan = memory.fit(model, 96 << 10)
    shapes = [(rows, length, 2) for rows in range(1, 41) for length in range(1, 51)]
    random.Random(0).shuffle(shapes)
    for shape in shapes:
        model(torch.randn(shape)).sum().backward()
    assert len(_measured(plan)) < 40 and len(plan._lender._predicted) == 8


@pytest.mark.parametrize("target", [(3, 100), (6, 150), (4, 77)])
def test_a_mixture_gives_products_of_powers_exactly(target):
    def nbytes(batch, length):
        return 48 * batch * length**2

    mixture = Mixture.find(target, [(4, 128), (4, 96), (5, 112), (40, 2000)])
    known = [nbytes(*sizes) for sizes in mixture.sources]
    assert mixture.estimate(known) == pytest.approx(nbytes(*target))
    assert mixture.size([7] * len(known)) == 7


@pytest.mark.parametrize("length", [40, 70, 110, 160, 180])
@pytest.mark.parametrize("constant", [1, 100, 10_000])
def test_a_temporary_with_a_constant_part_is_never_predicted_low(length, constant):
    mixture = Mixture.find((length,), [(32,), (96,), (128,)])
    predicted = mixture.temporary([1000 * (constant + size) for (size,) in mixture.sources])
    assert 1 <= predicted / (1000 * (constant + length)) < 1.15


@pytest.mark.parametrize("target", [(5, 110), (4, 1000), (4, 0)])
def test_sizes_beyond_what_has_varied_are_not_predicted(target):
    assert Mixture.find(target, [(4, 128), (4, 96)]) is None
