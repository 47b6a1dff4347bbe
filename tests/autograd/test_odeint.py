import copy
import math
import pickle

import pytest
import torch
import torchdiffeq
from torch import nn
from torch.testing import assert_close

import scrimp
from scrimp.autograd import ConvergenceError, odeint
from tests.autograd.helpers import Census, Field, assert_to_rounding, gradients, leaf
from tests.support.tensors import assert_equal

TIMES = torch.tensor([0, 0.25, 1], dtype=torch.float64)
ORDERS = {"euler": 1, "midpoint": 2, "heun": 2, "rk4": 4, "dopri5": 5}
ORDERS |= {"backward_euler": 1, "crank_nicolson": 2}


def rk4(f, t, h, y):
    a = f(t, y)
    b = f(t + h / 2, y + h / 2 * a)
    c = f(t + h / 2, y + h / 2 * b)
    return y + h / 6 * (a + 2 * b + 2 * c + f(t + h, y + h * c))


def theta_method(theta):
    """Where f contracts, plain iteration solves the step, and autograd goes through all of it."""

    def step(f, t, h, y):
        z = known = y + h * (1 - theta) * f(t, y) if theta < 1 else y
        state = torch.get_rng_state()
        for _ in range(20):
            torch.set_rng_state(state)
            z = known + h * theta * f(t + h, z)
        return z

    return step


STEPS = {
    "euler": lambda f, t, h, y: y + h * f(t, y),
    "midpoint": lambda f, t, h, y: y + h * f(t + h / 2, y + h / 2 * f(t, y)),
    "heun": lambda f, t, h, y: y + h / 2 * ((a := f(t, y)) + f(t + h, y + h * a)),
    "rk4": rk4,
    "backward_euler": theta_method(1),
    "crank_nicolson": theta_method(0.5),
    "theta": theta_method(0.7),
}


def unrolled(f, y0, method="rk4"):
    states = [y0]
    for number in range(8):
        states.append(STEPS[method](f, TIMES.new_tensor(number / 8), 1 / 8, states[-1]))
    return torch.stack([states[0], states[2], states[8]])


def solve(f, y0, method="rk4", checkpoints=2):
    theta = 0.7 if method == "theta" else None
    return odeint(
        f, y0, TIMES, method=method, step_size=1 / 8, checkpoints=checkpoints, theta=theta
    )


def assert_as_unrolled(build, inputs, method="rk4"):
    """`build()` makes f and y0, so that each side has a graph of its own."""
    sides = []
    for solver in (solve, unrolled):
        torch.manual_seed(1)
        result = solver(*build(), method)
        sides.append([result, *gradients(result, inputs), torch.rand(1)])
    assert_to_rounding(*sides)


@pytest.mark.parametrize("method", STEPS)
def test_values_gradients_and_dropout_masks_are_the_unrolled_solvers(method):
    f, y0 = Field(nn.Dropout(0.3)), leaf(4, 3)
    assert_as_unrolled(lambda: (f, y0), [y0, *f.parameters()], method)


def test_it_agrees_with_torchdiffeq():
    f, y0 = Field(), leaf(4, 3)
    theirs = torchdiffeq.odeint(f, y0, TIMES, method="midpoint", options={"step_size": 1 / 8})
    ours, inputs = solve(f, y0, "midpoint"), [y0, *f.parameters()]
    assert_to_rounding([ours, *gradients(ours, inputs)], [theirs, *gradients(theirs, inputs)])


@pytest.mark.parametrize("method", ORDERS)
def test_each_method_has_its_order(method):
    def error(h):
        one = torch.ones((), dtype=torch.float64)
        y = odeint(lambda t, y: y * t.cos(), one, [0, 1], method=method, step_size=h)
        return abs(y[-1].item() - math.exp(math.sin(1)))

    assert math.log2(error(1 / 16) / error(1 / 32)) == pytest.approx(ORDERS[method], abs=0.2)


def test_times_may_fall_and_rounding_adds_no_step():
    seen = []

    def f(t, y):
        seen.append(round(t.item(), 4))
        return y

    odeint(f, torch.ones(1), torch.tensor([0.4, 0.3, 0.15]), method="euler", step_size=0.1)
    assert seen == [0.4, 0.3, 0.225]
    y0 = leaf(2)
    assert_equal(
        gradients(odeint(f, y0, [3], method="euler", step_size=1), [y0]), gradients(y0, [y0])
    )


@pytest.mark.parametrize(("checkpoints", "advances"), [(6, 156), (64, 63), (None, 110)])
def test_the_steps_repeated_are_the_binomial_count(checkpoints, advances):
    f = Field()
    y = odeint(f, leaf(3), [0, 1], method="euler", step_size=1 / 64, checkpoints=checkpoints)
    y.sum().backward()
    # The plan has no use for the last step's result, and each step is recorded once.
    assert f.calls == advances + 1 + 64


@pytest.mark.parametrize("method", ["euler", "backward_euler"])
def test_memory_does_not_grow_with_the_steps(method):
    def most_alive(steps):
        census, rate = Census(), leaf()
        f = lambda t, y: census.add(rate * census.add(y).sin())  # noqa: E731
        y = odeint(f, leaf(3), [0, 1], method=method, step_size=1 / steps, checkpoints=3)
        y.sum().backward()
        assert census.alive <= 1  # That is y0. The result is still held, and holds no checkpoint.
        return census.most

    assert most_alive(32) == most_alive(16) < 12


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_stiff_problem_matches_dense_solves(dtype):
    """Heat flow along a rod, with steps 600 times as long as Euler's method could take."""
    size, h = 40, 0.2
    shift = torch.ones(size - 1, dtype=torch.float64).diag(1)
    matrix = (shift + shift.T - 2 * torch.eye(size)) * size**2
    y0, rate = leaf(size), torch.ones((), dtype=torch.float64, requires_grad=True)
    step = torch.linalg.inv(torch.eye(size) - h * rate * matrix)
    expected = step @ step @ y0

    def f(t, y):
        return (rate * matrix).to(dtype) @ y

    actual = odeint(f, y0.to(dtype), [0, 2 * h], method="backward_euler", step_size=h)[-1].double()
    sides = [[y, *torch.autograd.grad(y.sum(), [y0, rate])] for y in (actual, expected)]
    assert_close(*sides, rtol=0, atol=1000 * torch.finfo(dtype).eps)


def robertson(factors, y):
    a, b, c = factors * torch.stack([0.04 * y[0], 3e7 * y[1] ** 2, 1e4 * y[1] * y[2]])
    return torch.stack([c - a, a - b - c, b])


def test_robertsons_reactions_have_the_gradient_of_finite_differences():
    def states(factors):
        y0, options = factors.new_tensor([1, 0, 0]), {"method": "backward_euler", "step_size": 1}
        return odeint(lambda t, y: robertson(factors, y), y0, range(4), **options)

    factors = torch.ones(3, dtype=torch.float64, requires_grad=True)
    y = states(factors)
    assert (y >= 0).all()
    assert_to_rounding(y.diff(dim=0), torch.stack([robertson(factors, each) for each in y[1:]]))
    assert torch.autograd.gradcheck(states, factors, atol=1e-9, rtol=1e-5, fast_mode=True)


@pytest.mark.parametrize("h", [1e-3, 1, 10])
def test_robertsons_reactions_are_solved_to_rounding_in_float32(h):
    def states(dtype):
        y0, options = torch.tensor([1, 0, 0], dtype=dtype), {"method": "backward_euler"}
        return odeint(lambda t, y: robertson(1, y), y0, [0, 3 * h], step_size=h, **options)

    assert_close(states(torch.float32), states(torch.float64).float(), rtol=0, atol=1e-6)


def test_a_step_is_found_where_plain_newton_would_cycle():
    y = odeint(
        lambda t, y: -10 * y.tanh(), 3 * leaf(4), [0, 1], method="backward_euler", step_size=1
    )
    assert_to_rounding(y[1] - y[0], -10 * y[1].tanh())


@pytest.mark.parametrize("method", ["rk4", "crank_nicolson"])
def test_a_closure_gets_every_gradient_once(method):
    net, weight, late, x = Field(), leaf(3, 3), leaf(3), leaf(4, 3)

    def build():
        context = (x @ weight).tanh()
        controls = (context * late).unbind()

        def f(t, y):
            slope = net(t, y) + 0.1 * y @ weight + context
            return slope + torch.stack([late, controls[2]]).sum(0) if t > 0.5 else slope

        return f, context

    assert_as_unrolled(build, [weight, late, x, *net.parameters()], method)


def test_a_slope_may_be_a_captured_tensor_itself():
    x, y0 = leaf(3), leaf(3)
    for slope in (x, x.exp()):
        [gradient] = torch.autograd.grad(solve(lambda t, y, s=slope: s, y0)[-1].sum(), slope)
        assert_to_rounding(gradient, torch.ones_like(x))


def test_hooks_on_captured_tensors_run_once():
    def run(solver):
        torch.manual_seed(0)
        weight, x, y0, seen = leaf(3), leaf(3), leaf(3), []
        context = x.sin()
        context.retain_grad()
        weight.register_hook(lambda gradient: seen.append(gradient) or 2 * gradient)
        solver(lambda t, y: (y * weight + context).sin(), y0).sum().backward()
        return weight.grad, context.grad, x.grad, seen

    assert_to_rounding(run(solve), run(unrolled))


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a * b

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[1], gradient * ctx.saved_tensors[0]


def test_a_custom_function_gets_its_gradients_or_a_refusal():
    x, y0 = leaf(3), leaf(3)

    def build(passed):
        context = x.sin()
        return lambda t, y: Product.apply(Product.apply(y.cos(), passed(context)), x), y0

    assert_as_unrolled(lambda: build(lambda context: context.view_as(context)), [x, y0])
    with pytest.raises(RuntimeError, match="could count twice"):
        solve(*build(lambda context: context)).sum().backward()


def test_f_may_take_derivatives_of_its_own():
    net, y0 = Field(), leaf(4, 3)

    def f(t, y):
        probe = torch.ones_like(y, requires_grad=True)
        return torch.autograd.grad(net(t, y * probe).square().sum(), probe, create_graph=True)[0]

    assert_as_unrolled(lambda: (f, y0), [y0, *net.parameters()])


@pytest.mark.parametrize("method", ["rk4", "crank_nicolson"])
def test_f_may_keep_its_last_result(method):
    net, y0 = Field(), leaf(4, 3)

    def f(t, y):
        net.last = net(t, y)
        return net.last

    assert_as_unrolled(lambda: (f, y0), [y0, *net.parameters()], method)


def test_the_backward_replays_buffers_and_leaves_them_alone():
    f, y0 = (
        Field(nn.BatchNorm1d(5), nn.utils.parametrizations.spectral_norm(nn.Linear(5, 5))),
        leaf(4, 3),
    )
    nn.init.normal_(f.layers[2].parametrizations.weight.original)  # The power iteration now moves.
    sides = []
    for net, solver in ((copy.deepcopy(f), solve), (f, unrolled)):
        buffers = list(net.buffers())
        result = solver(lambda t, y, net=net: net(t, y), y0)
        sides.append([result, *gradients(result, [y0, *net.parameters()]), *buffers])
        assert all(a is b for a, b in zip(buffers, net.buffers(), strict=True))
    assert_to_rounding(*sides)


def test_a_retained_graph_goes_back_again():
    f = Field(nn.Dropout(0.3))
    y = solve(f, leaf(4, 3))
    assert_equal(gradients(y, f.parameters(), retain_graph=True), gradients(y, f.parameters()))
    with pytest.raises(RuntimeError, match="a second time"):
        gradients(y, f.parameters())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("method", ["rk4", "crank_nicolson"])
def test_it_runs_without_gradients(mode, method):
    f, y0 = Field(), leaf(4, 3)
    with mode():
        y = solve(f, y0 * 1, method)
    assert not y.requires_grad
    assert_to_rounding(y, solve(f, y0, method))


def test_the_backward_repeats_the_forwards_autocast():
    f, y0 = Field(dtype=torch.float32), torch.randn(4, 3, requires_grad=True)
    with torch.autocast("cpu", cache_enabled=False):
        expected = unrolled(lambda t, y: f(t.float(), y).float(), y0, "euler")
    with torch.autocast("cpu"):
        actual = solve(f, y0, "euler")
        with pytest.raises(TypeError, match="bfloat16 is too coarse"):
            solve(f, y0, "backward_euler")
    assert_close(*[[y, *gradients(y, [y0, *f.parameters()])] for y in (actual, expected)])


def test_it_runs_inside_checkpoint_and_offload_activations(tmp_path):
    f, y0 = Field(), leaf(4, 3)
    expected = gradients(solve(f, y0), f.parameters())
    checkpointed = torch.utils.checkpoint.checkpoint(solve, f, y0, use_reentrant=False)
    assert_equal(gradients(checkpointed, f.parameters()), expected)
    with scrimp.memory.offload_activations(tmp_path):
        offloaded = solve(f, y0)
    assert_equal(gradients(offloaded, f.parameters()), expected)


def test_what_changes_before_the_backward_is_refused():
    f, y0, shift = Field(), leaf(4, 3), torch.zeros(3)
    y = solve(lambda t, y: f(t, y) + shift, y0)
    shift = torch.ones(3)
    with pytest.raises(RuntimeError, match="gave other values"):
        y.sum().backward()
    y = solve(f, y0)
    f.layers[0].bias = nn.Parameter(f.layers[0].bias.detach().clone())
    with pytest.raises(RuntimeError, match="read other tensors"):
        y.sum().backward()
    y = solve(f, y0)
    nn.init.zeros_(f.layers[0].bias)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()
    with pytest.raises(RuntimeError, match="no second derivatives"):
        gradients(solve(f, y0), [y0], create_graph=True)


@pytest.mark.parametrize("f", [lambda t, y: 3 + y * y, lambda t, y: y, lambda t, y: y * torch.nan])
def test_a_step_with_no_solution_says_so(f):
    with pytest.raises(ConvergenceError, match=r"did not converge.*lower step_size"):
        odeint(f, torch.ones(1), [0, 1], method="backward_euler", step_size=1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"method": "rk5"}, "method is 'rk5'; choose one of"),
        ({"method": "theta"}, "go together"),
        ({"theta": 0.5}, "go together"),
        ({"method": "theta", "theta": 1.5}, "theta is 1.5"),
        ({"step_size": 0}, "step_size is 0"),
        ({"step_size": math.nan}, "step_size is nan"),
        ({"step_size": 1e-12}, "too many"),
        ({"checkpoints": 0}, "checkpoints is 0"),
        ({"checkpoints": True}, "checkpoints is True"),
        ({"t": [0, 1, 1]}, "only rise or fall"),
        ({"t": []}, "only rise or fall"),
        ({"t": 1.0}, "only rise or fall"),
        ({"t": [0, math.inf]}, "finite times"),
        ({"t": torch.arange(2.0, requires_grad=True)}, "t needs a gradient"),
        ({"y0": torch.ones(2, dtype=torch.int64)}, "real floating-point"),
        ({"y0": (torch.ones(1), torch.ones(1))}, "y0 is a tuple"),
        ({"f": lambda t, y: y.sum()}, r"returned a torch.Size\(\[\]\), but must return"),
    ],
)
def test_bad_arguments_are_refused(change, message):
    good = {
        "f": lambda t, y: y,
        "y0": torch.ones(2),
        "t": [0, 1],
        "method": "euler",
        "step_size": 1,
    }
    with pytest.raises((TypeError, ValueError), match=message):
        odeint(**good | change)


@pytest.mark.parametrize("name", ["relu", "dropout", "compress_grad"])
def test_functions_load_from_their_released_paths(name):
    assert pickle.loads(f"cscrimp.autograd\n{name}\n.".encode()) is getattr(scrimp.autograd, name)
