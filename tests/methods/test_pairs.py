"""The layers, the solvers, K-FAC and the methods, each beside the others.

Every part of a model has a twin of plain torch, with the same parameters, that must do the same.
"""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import Schedule1F1B
from torch.nn.functional import cross_entropy, linear, pad
from torch.testing import assert_close

import scrimp
from scrimp import reference
from scrimp.autograd import ConvergenceError, fixed_point, odeint
from scrimp.codecs import Exact
from scrimp.methods import LiftedBregman
from scrimp.nn import Linear4bit, SparseLinear
from tests.methods.helpers import WIDTH, batch, gradients_of, layer
from tests.methods.test_combined import ALL, WITH_BACKWARD, interlocked, lifted, multilevel, trained
from tests.nn.helpers import results
from tests.pipeline.helpers import backward_in_one_process, own_stage, step
from tests.support.ranks import on_ranks
from tests.support.tensors import assert_equal


def densely(layer, x):
    places = torch.repeat_interleave(layer.row_starts.diff()), layer.columns
    return linear(x, x.new_zeros(WIDTH, WIDTH).index_put(places, layer.weight), layer.bias)


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.rounded = reference.round_int4(x), reference.round_int4(weight)
        return linear(*ctx.rounded)

    @staticmethod
    def backward(ctx, gradient):
        (x, weight), (upper, lower) = ctx.rounded, reference.round_fp4(gradient)
        return upper @ weight, lower.T @ x


def ode(f, x, method="euler"):
    return odeint(lambda _, y: f(y), x, [0, 1], method=method, step_size=0.5, checkpoints=1)[-1]


def euler_steps(f, x):
    for _ in range(2):
        x = x + f(x) / 2
    return x


def settled(f, x, grad="unroll", tolerance=1e-6):
    return fixed_point(lambda z: x + f(z), x, grad=grad, tolerance=tolerance)


def iterations(f, x):
    z = x
    for _ in range(20):
        z = x + f(z)
    return z


def phantom(f, x, tolerance=1e-6):
    with torch.no_grad():
        z = x
        while torch.dist(z, z := x + f(z)) > tolerance * z.norm():
            pass
    for _ in range(5):
        z = z / 2 + (x + f(z)) / 2
    return z


# Each has how to build it, and how its twin calls it.
LAYERS = {
    "dense": (partial(nn.Linear, WIDTH, WIDTH), nn.Linear.__call__),
    "sparse": (partial(SparseLinear, WIDTH, WIDTH, 0.5), densely),
    "4-bit": (partial(Linear4bit, WIDTH, WIDTH), lambda m, x: Rounded.apply(x, m.weight) + m.bias),
}
# Each has the solver, and its twin.
SOLVERS = {
    "none": (lambda f, x: f(x),) * 2,
    "odeint": (ode, euler_steps),
    "unroll": (settled, phantom),
    "neumann": (partial(settled, grad="neumann"), phantom),
    "exact": (partial(settled, grad="exact"), iterations),
    "loose": (partial(settled, tolerance=0.05), partial(phantom, tolerance=0.05)),
    "odeint of fixed_point": (
        lambda f, x: ode(partial(settled, f), x),
        lambda f, x: euler_steps(partial(phantom, f), x),
    ),
    "fixed_point of odeint": (
        lambda f, x: settled(lambda z: ode(f, z) / 4, x, "exact"),
        lambda f, x: iterations(lambda z: euler_steps(f, z) / 4, x),
    ),
}


class Part(nn.Module):
    def __init__(self, kind, solver, is_twin=False):
        super().__init__()
        build, plain = LAYERS[kind]
        self.layer, self.solve = build(), SOLVERS[solver][is_twin]
        self.call = plain if is_twin else nn.Module.__call__

    def forward(self, x):
        return self.solve(lambda z: self.call(self.layer, z).tanh() / 4, x)


def with_twin(kind, solver, build=lambda part: part()):
    for is_twin in (False, True):
        torch.manual_seed(0)
        yield build(partial(Part, kind, solver, is_twin))


@pytest.mark.parametrize(
    ("kind", "solver"),
    [*(("sparse", solver) for solver in SOLVERS), ("4-bit", "odeint"), ("4-bit", "loose")],
)
def test_a_layer_in_a_solver(kind, solver):
    x, gradient = torch.randn(2, 16, WIDTH)
    assert_close(*(results(m, x, m.parameters(), gradient) for m in with_twin(kind, solver)))


@pytest.mark.parametrize("kind", ["sparse", "4-bit"])
def test_odeint_runs_the_hooks_of_a_layers_weights_once(kind):
    (x, gradient), models = torch.randn(2, 16, WIDTH), list(with_twin(kind, "odeint"))
    for param in nn.ModuleList(models).parameters():
        param.register_hook(lambda gradient: 2 * gradient)
    assert_close(*(results(m, x, m.parameters(), gradient) for m in models))


@pytest.mark.parametrize("kind", ["sparse", "4-bit"])
@pytest.mark.parametrize("method", ["backward_euler", "crank_nicolson"])
def test_an_implicit_step_refuses_a_layer_with_no_second_derivative(kind, method):
    part = Part(kind, "none")
    with pytest.raises(RuntimeError, match=r"second derivatives.*explicit method"):
        ode(lambda y: part(y) - y, batch()[0], method)


def test_4_bits_do_not_settle_within_the_default_tolerance():
    with pytest.raises(ConvergenceError, match="tolerance"):
        settled(Part("4-bit", "none"), batch(rows=256)[0], tolerance=None)


@pytest.mark.parametrize("build", [*WITH_BACKWARD, multilevel])
@pytest.mark.parametrize(
    ("kind", "solver"),
    [
        *(("sparse", "none"), ("4-bit", "none"), ("sparse", "odeint")),
        *(("dense", "odeint"), ("dense", "unroll"), ("dense", "exact")),
    ],
)
def test_a_layer_or_a_solver_in_a_method(kind, solver, build):
    model, twin = with_twin(kind, solver, build)
    first = copy.deepcopy(list(model.parameters()))
    assert_close(trained(model), trained(twin))
    assert not any(map(torch.equal, model.parameters(), first))


@pytest.mark.parametrize("name", ["sparse", "4-bit", "odeint", "unroll"])
def test_lifted_training_takes_only_plain_layers(name):
    part = LAYERS[name][0]() if name in LAYERS else Part("dense", name)
    with pytest.raises(TypeError, match=r"layer 0 is (?s:.*) use nn.Linear layers"):
        LiftedBregman(nn.Sequential(part, nn.Linear(WIDTH, 3)))


def preconditioned(model, backward):
    """The gradients, beside K-FAC's written out from the rows that each weight learns from."""
    twin, rows = copy.deepcopy(model), {}

    def note(module, inputs, output):
        def keep(gradient):
            rows.setdefault(module, []).append((inputs[0].detach(), gradient))

        # Only a backward that wants the bias's gradient runs this hook.
        if output.requires_grad:
            (probe := 0 * module.bias.expand_as(output)).register_hook(keep)
            return output + probe
        return None

    for module in twin.modules():
        if isinstance(module, nn.Linear):
            module.register_forward_hook(note)
        elif isinstance(module, Part):
            module.solve = dict(SOLVERS.values())[module.solve]
    kfac = scrimp.optim.KFAC(model, torch.optim.SGD(model.parameters()), kl_clip=None)
    backward(model)
    backward(twin)
    kfac.step()
    assert len(rows) == len(kfac.layers)
    for module, calls in rows.items():
        a, g = map(torch.cat, zip(*calls, strict=True))
        a, gradient = pad(a, (0, 1), value=1), torch.column_stack(gradients_of(module))
        curvature = torch.kron(len(calls[0][0]) * g.T @ g, a.T @ a / len(a))
        damped = curvature + kfac.damping * torch.eye(len(curvature))
        solution = torch.linalg.solve(damped, gradient.flatten()).view_as(gradient)
        module.weight.grad, module.bias.grad = solution[:, :-1], solution[:, -1]
    return gradients_of(model), gradients_of(twin)


@pytest.mark.parametrize(("kind", "solver"), [("dense", "unroll"), ("4-bit", "odeint")])
def test_kfac_counts_every_recorded_call_in_a_solver(kind, solver):
    x, target = batch()
    assert_close(
        *preconditioned(Part(kind, solver), lambda m: cross_entropy(m(x), target).backward())
    )


@pytest.mark.parametrize("grad", ["neumann", "exact"])
def test_kfac_counts_only_the_last_call_of_an_implicit_gradient(grad):
    (x, target), model = batch(), Part("dense", grad)
    kfac = scrimp.optim.KFAC(model, torch.optim.SGD(model.parameters()))
    cross_entropy(z := model(x), target).backward()
    kfac.step()
    a = pad(z.detach(), (0, 1), value=1)
    assert_close(kfac.state_dict()["scrimp_kfac"]["layers"]["layer"]["A"][0], a.T @ a / len(a))


@pytest.mark.parametrize("build", WITH_BACKWARD)
def test_kfac_leaves_out_the_gradients_that_a_module_only_relays(build):
    assert_close(*preconditioned(build(), lambda model: model.backward(*batch())))


@pytest.mark.parametrize("build", [lifted, multilevel])
def test_methods_that_step_by_themselves_leave_kfac_nothing_to_do(build):
    model = build()
    expected = trained(copy.deepcopy(model))
    kfac = scrimp.optim.KFAC(model, torch.optim.SGD(model.parameters(), 0.1))
    trained(model)
    kfac.step()
    assert_equal(list(model.parameters()), expected)
    assert kfac.stats()["state_bytes"] == 0


def local_rounds(_, build):
    torch.manual_seed(0)
    model = build()
    twins = [copy.deepcopy(model) for _ in range(2)]
    optimizer = scrimp.distributed.LocalSteps(
        torch.optim.SGD(model.parameters()), 2, codec=Exact(), outer_lr=1.0, outer_momentum=0.0
    )
    for number in range(2):
        optimizer.step(partial(model.step, *batch(2 * number + dist.get_rank())))
        for rank, twin in enumerate(twins):
            twin.step(*batch(2 * number + rank))
    means = [(a + b) / 2 for a, b in zip(*(twin.parameters() for twin in twins), strict=True)]
    assert_close(list(model.parameters()), means)


@pytest.mark.parametrize("build", [lifted, multilevel])
def test_local_steps_average_the_methods_that_step_by_themselves(build):
    on_ranks(local_rounds, 2, build)


def as_a_stage(_, build):
    torch.manual_seed(0)
    model = nn.Sequential(layer(), build())
    expected = backward_in_one_process(copy.deepcopy(model), *batch(), 2, cross_entropy)
    stage = own_stage(model)
    step(Schedule1F1B(stage, 2, cross_entropy), stage, *batch())
    assert_close(gradients_of(stage.submod), gradients_of(expected[dist.get_rank()]))


@pytest.mark.parametrize("build", ALL)
def test_a_pipeline_trains_a_methods_plain_chain(build):
    on_ranks(as_a_stage, 2, build)


@pytest.mark.parametrize("build", ALL)
def test_a_method_inside_another_is_its_plain_chain(build):
    inner, (x, target) = build(), batch()
    model = interlocked()
    model.stages[-1], model.depth = inner, 3
    twin = copy.deepcopy(model)
    model.backward(x, target)
    cross_entropy(twin(x), target).backward()
    assert_close(gradients_of(model.stages), gradients_of(twin.stages))
