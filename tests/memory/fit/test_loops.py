"""What training loops do around a model."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode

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


def _twice_forward(case, model, number):
    loss = case.loss(model, number) + 2 * case.loss(model, number)
    loss.backward()
    return loss


def _retained(case, model, number):
    loss = case.loss(model, number)
    loss.backward(retain_graph=True)
    loss.backward()
    return loss


def _penalty(case, model, number):
    gradients = torch.autograd.grad(
        case.loss(model, number), [*model.parameters()], create_graph=True
    )
    sum(gradient.square().sum() for gradient in gradients).backward()
    return gradients


def _late_layers_only(case, model, number):
    return torch.autograd.grad(case.loss(model, number), [*model.parameters()][-4:])


def _forward_without_backward(case, model, number):
    case.loss(model, number)
    return case.step(model, number)


def _backward_under_autocast(case, model, number):
    loss = case.loss(model, number)
    with torch.autocast("cpu"):
        loss.backward()
    return loss


@pytest.mark.parametrize(
    ("name", "run"),
    [
        ("spectral_norm", _twice_forward),
        ("u_net", _twice_forward),
        ("dropout", _retained),
        ("hidden_kernels", _retained),
        ("chain", _penalty),
        ("chain", _backward_under_autocast),
        ("chain", _late_layers_only),
        ("dropout", _forward_without_backward),
    ],
)
def test_unusual_backwards_give_the_same_bits(name, run):
    case = zoo.CASES[name]()
    assert_exact(case, int(case.share * plain_peak(case)), run=run, steps=2)


def test_a_kept_graph_stays_within_the_budget_both_times():
    case = zoo.chain()
    budget = plain_peak(case) // 2
    memory.fit(case.model, budget)
    case.step()
    assert profiled_peak(lambda: _retained(case, case.model, 0)) <= TOLERANCE * budget


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList([zoo.hidden_kernels().model, zoo.chain(8).model])

    def forward(self, x):
        return [head(x) for head in self.heads]


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_each_head_may_have_a_backward_of_its_own(order):
    x = torch.randn(1024, 64)

    def run(case, model, _):
        losses = model(x)
        for head in order:
            losses[head].backward()
        return losses

    assert_exact(Case(TwoHeads(), None), "50%", run=run, steps=2)


class Forces(nn.Module):
    def __init__(self):
        super().__init__()
        self.energy = zoo.Repeated(lambda x, layer: layer(x).tanh(), 6)

    def forward(self, x):
        x = x.detach().requires_grad_()
        [force] = torch.autograd.grad(self.energy(x).sum(), x, create_graph=True)
        return force


def test_a_backward_inside_the_forward():
    case = zoo.on_rows(Forces())
    budget = int(0.7 * plain_peak(case))
    assert_exact(case, budget, steps=2)
    assert profiled_peak(case.step) <= TOLERANCE * budget


class Branching(nn.Module):
    """How deep it goes, and on how many rows, depends on the values that it is given."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(24))

    def forward(self, x):
        depth, threshold = int(x[0, 0]), float(x[0, 1])
        x = x[x[:, 2] > threshold]
        for layer in self.layers[:depth]:
            x = F.dropout(layer(x).tanh(), 0.1)
        return x.square().mean()


@pytest.mark.filterwarnings("error:this step could not be foreseen")
@pytest.mark.parametrize(
    "paths",
    [
        [(16, -9), (16, -9), (24, -9), (24, -9), (8, -9), (24, -9)],
        [(24, 0), (24, 0), (24, -9), (24, 1), (24, 1)],
        [(1, -9), (1, -9), (24, -9), (1, -9), (24, -9)],
    ],
    ids=["depths", "sizes", "from one that fits"],
)
def test_a_step_that_leaves_its_course_keeps_the_budget_and_the_bits(paths):
    x, peaks = torch.randn(1024, 64), []

    def loss(model, number):
        x[0, :2] = torch.tensor(paths[number])
        return model(x)

    def run(case, model, number):
        peaks.append(profiled_peak(lambda: case.step(model, number)))

    # The profiler keeps `fit` from measuring, so the same steps are also run without it.
    case, budget = Case(Branching(), loss), 14 * x.nbytes
    assert_exact(case, budget, steps=len(paths)).remove()
    assert_exact(case, budget, steps=len(paths), run=run)
    assert max(peaks[::2]) <= TOLERANCE * budget < max(peaks[1::2]) / 3


def test_shapes_may_change_between_steps():
    batches = [torch.randn(rows, 64) for rows in (512, 1024, 512, 100, 1024, 100)]
    case = Case(zoo.dropout().model, lambda model, number: model(batches[number]))
    assert_exact(case, budget := 3 << 20, steps=len(batches))
    for number in (0, 1, 3):
        assert profiled_peak(lambda n=number: case.step(number=n)) <= TOLERANCE * budget


def test_new_gradients_count():
    case = zoo.on_rows(
        zoo.Repeated(lambda x, layer: layer(x).tanh().sin(), 16, 256), shape=(128, 256)
    )
    gradients = sum(param.nbytes for param in case.model.parameters())
    memory.fit(case.model, budget := gradients + (600 << 10))
    for _ in range(2):
        case.model.zero_grad()
        assert gradients < profiled_peak(case.step) <= TOLERANCE * budget
    case.model.zero_grad()
    memory.fit(case.model, gradients)
    with pytest.raises(memory.BudgetError, match="for gradients"):
        case.step()


class Exposed(zoo.Repeated):
    def forward(self, x):
        states = [x]
        for layer in self.layers:
            states.append(states[-1] + layer(states[-1].sin().cos()).tanh().sin())
        return states


def test_outputs_that_the_program_starts_to_hold_count():
    model, x, held = Exposed(None), torch.randn(1024, 64), []

    def loss(model, is_holding):
        states = model(x)
        held[:] = states if is_holding else ()
        return states[-1].sum()

    case = Case(model, loss)
    memory.fit(model, budget := 26 * x.nbytes)
    for is_holding in (False, False, True, True):
        held.clear()
        assert profiled_peak(lambda h=is_holding: case.step(number=h)) <= TOLERANCE * budget


def test_an_output_may_be_changed_before_the_backward():
    x = torch.randn(1024, 64)

    def loss(model, number):
        model.states = model(x)
        for state in model.states[1:-1] if number else ():
            state.detach().zero_()
        return model.states[-1].sum()

    class Unsaved(zoo.Repeated):
        def forward(self, x):
            states = [x]
            for layer in self.layers:
                states.append(states[-1] + layer((2 * states[-1]).sin().cos()).tanh().sin())
            return states

    assert_exact(Case(Unsaved(None), loss), 28 * x.nbytes)


@pytest.mark.parametrize("is_backward_inside", [True, False])
def test_step_brings_an_outer_loss_into_the_budget(is_backward_inside):
    model, x = zoo.Repeated(lambda x, layer: layer(x).tanh(), 8), torch.randn(1024, 64)
    twin, budget = copy.deepcopy(model), 10 * x.nbytes

    def loss_of(model):
        y = model(x)
        for _ in range(12):
            y = y.sin() + y
        # This backward takes another path, with other bits, if it finds a dispatch mode on.
        return (1 + y / 1e4).prod(1).sum()

    def step():
        with plan.step():
            loss = loss_of(model)
            if is_backward_inside:
                loss.backward()
        if not is_backward_inside:
            loss.backward()

    plan = memory.fit(model, budget)
    for _ in range(2):
        step()
        loss_of(twin).backward()
    assert_identical([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])
    assert profiled_peak(step) <= TOLERANCE * budget
    assert profiled_peak(lambda: loss_of(model).backward()) > 1.5 * budget


def test_one_block_may_hold_several_steps_and_calls_that_bypass_the_hooks():
    case = zoo.chain()
    budget = plain_peak(case) // 2
    plan, x = memory.fit(case.model, budget), torch.randn(1024, 64)

    def block():
        with plan.step():
            case.model.forward(x).backward()
            case.step()
            (case.loss(case.model, 0) + case.loss(case.model, 0)).backward()

    block()
    assert profiled_peak(block) <= TOLERANCE * budget


def _with_mode_probe():
    modes = []

    def between(x, layer):
        modes.append(_get_current_dispatch_mode())
        return layer(x).tanh()

    return zoo.on_rows(zoo.Repeated(between)), modes


@pytest.mark.parametrize("budget", ["6MiB", "100%", "auto"])
def test_a_budget_that_is_already_met_keeps_no_tape(budget):
    case, modes = _with_mode_probe()
    plan = assert_exact(case, budget, steps=2)
    modes.clear()
    case.step()
    assert set(modes) == {None} and totals(plan)["recomputed"] == "-"


def test_a_budget_that_is_only_just_met_keeps_no_tape():
    case, modes = _with_mode_probe()
    assert_exact(case, plain_peak(case), steps=2)
    modes.clear()
    case.step()
    assert set(modes) == {None}


def test_smaller_inputs_than_some_that_fitted_keep_no_tape():
    case, modes = _with_mode_probe()
    memory.fit(case.model, budget := 5 * plain_peak(case) // 4)
    case.step()
    for rows, is_taped in ((1000, False), (37, False), (2000, True), (1500, True), (512, False)):
        modes.clear()
        x = torch.randn(rows, 64)
        assert profiled_peak(lambda x=x: case.model(x).backward()) <= TOLERANCE * budget
        assert (set(modes) != {None}) == is_taped


@pytest.mark.filterwarnings("error:this step could not be foreseen")
def test_smaller_inputs_that_take_a_longer_path_keep_the_budget():
    batches = [torch.randn(rows, 64) for rows in (1024, 1000, 1000)]
    for x, depth in zip(batches, (1, 24, 24), strict=True):
        x[0, :2] = torch.tensor([depth, -9])
    case = Case(Branching(), lambda model, number: model(batches[number]))
    assert_exact(case, budget := 14 * batches[0].nbytes).remove()
    memory.fit(case.model, budget)
    case.step()
    assert profiled_peak(lambda: case.step(number=1)) <= TOLERANCE * budget


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_evaluation_is_left_alone(context):
    case, modes = _with_mode_probe()
    memory.fit(case.model, 1)
    with context():
        case.loss(case.model, 0)
    assert set(modes) == {None}


def test_remove_and_copies_leave_no_budget_behind():
    case = zoo.u_net()
    names = list(case.model.state_dict())
    plan = memory.fit(case.model, 1)
    assert list(case.model.state_dict()) == names
    case.step(copy.deepcopy(case.model))
    case.step(pickle.loads(pickle.dumps(case.model)))
    plan.remove()
    case.step()
    assert not case.model._forward_hooks and not case.model._forward_pre_hooks
    with pytest.raises(RuntimeError, match="has been removed"), plan.step():
        pass


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("has_backward", [False, True])
def test_a_step_is_freed_without_the_cycle_collector(steps, has_backward):
    made = []

    def between(x, layer):
        made.append(weakref.ref((y := layer(x).tanh()).untyped_storage()))
        return y

    case = zoo.on_rows(zoo.Repeated(between, 16))
    memory.fit(case.model, "60%")
    for _ in range(steps):
        case.step()
    gc.disable()
    try:
        x = torch.randn(1024, 64)
        made.append(weakref.ref(x.untyped_storage()))
        loss = case.model(x)
        if has_backward:
            loss.backward()
        else:
            del loss
        del x
        assert not any(storage() for storage in made)
    finally:
        gc.enable()


@pytest.mark.parametrize("fault", [ValueError, KeyboardInterrupt])
def test_a_forward_that_raises_leaves_nothing_on(fault):
    faults = [fault]

    def between(x, layer):
        if faults:
            raise faults.pop()
        return layer(x).tanh()

    case = zoo.on_rows(zoo.Repeated(between, 16))
    plan = memory.fit(case.model, "60%")
    with pytest.raises(fault):
        case.step()
    assert fault is KeyboardInterrupt or _get_current_dispatch_mode() is None
    case.step()
    assert _get_current_dispatch_mode() is None and totals(plan)["recomputed"] != "-"
    assert not torch.nn.modules.module._global_forward_hooks
