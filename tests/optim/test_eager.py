"""float64, complex128 and differentiable=True. against_optim_db.py has torch's configurations."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import scrimp
from tests.optim.helpers import BITS, FULL, new_params, ours, params_of, torchs, train
from tests.support.ranks import on_ranks
from tests.support.tensors import assert_equal

names = pytest.mark.parametrize("name", FULL)
wide = pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])


@names
@wide
def test_checkpoints_go_both_ways_with_all_their_bits(name, dtype):
    expected = train(torchs(name, new_params(dtype=dtype)), range(4))
    params, saved = new_params(dtype=dtype), None
    for step, build in enumerate((ours, ours, torchs, ours)):
        optimizer = build(name, params)
        if saved:
            optimizer.load_state_dict(saved)
        train(optimizer, [step])
        saved = optimizer.export_state_dict() if step == 1 else optimizer.state_dict()
    assert_equal(params, expected)


@names
@pytest.mark.parametrize("scales", [False, True])
def test_one_group_of_two_precisions_is_clipped_and_unscaled_as_a_whole(name, scales):
    def run(build, **extras):
        params = [*new_params(dtype=torch.float64), *new_params()]
        optimizer, norms = build(name, params, **extras), []
        scaler = torch.amp.GradScaler("cpu", init_scale=64.0, enabled=scales)
        for factor in (1.0, torch.inf, 2.0) if scales else (1.0, 2.0):
            optimizer.zero_grad()
            scaler.scale(sum(param.sin().sum() for param in params) * factor).backward()
            if not extras:
                scaler.unscale_(optimizer)
                norm = nn.utils.clip_grad_norm_(params, 0.5).float()
            scaler.step(optimizer)
            scaler.update()
            norms.append(optimizer.grad_norm if extras else norm)
        return params, norms[::2]

    assert_close(run(ours, max_grad_norm=0.5), run(torchs), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_a_model_is_cast_to_double_and_back(bits, dtype):
    optimizer = ours("Adam", new_params(dtype=dtype), state_bits=bits)
    train(optimizer, range(2))
    for new_dtype in (torch.promote_types(dtype, torch.float64), dtype):
        saved = optimizer.export_state_dict()
        for param in params_of(optimizer):
            param.grad, param.data = None, param.data.to(new_dtype)
        optimizer.param_groups[0]["state_bits"] = bits if new_dtype == dtype else 32
        theirs = torchs("Adam", copy.deepcopy(params_of(optimizer)))
        for state in saved["state"].values():  # torch would not cast a complex one.
            state |= {key: value.to(new_dtype) for key, value in state.items() if key != "step"}
        theirs.load_state_dict(saved)
        tolerance = {"rtol": 0, "atol": 0.05} if new_dtype == dtype and bits < 32 else {}
        assert_close(train(optimizer, [2]), train(theirs, [2]), **tolerance)


@pytest.mark.parametrize(
    ("name", "options"), [("SGD", {"momentum": 0}), ("SGD", {}), ("Adagrad", {})]
)
def test_sparse_gradients(name, options):
    def run(build):
        torch.manual_seed(0)
        table = nn.Embedding(20, 4, sparse=True).double()
        optimizer = build(name, table.parameters(), **options)
        for _ in range(3):
            optimizer.zero_grad()
            table(torch.randint(20, (9,))).sin().sum().backward()
            optimizer.step()
        return table.weight

    assert_close(run(ours), run(torchs), rtol=1e-13, atol=1e-13)


@wide
def test_adagrad_with_momentum(dtype):
    [param] = new_params(dtype=dtype, shapes=[(50,)])
    options = {"lr_decay": 0.5, "weight_decay": 0.2, "momentum": 0.9, "maximize": True}
    optimizer = scrimp.optim.Adagrad([param], lr=0.1, eps=1e-3, **options)
    expected, total, buffer = param.detach().view(torch.float64).clone(), 0, 0
    for step in range(4):
        train(optimizer, [step])
        gradient = 0.2 * expected - param.grad.view(torch.float64)
        total = total + gradient**2
        buffer = 0.9 * buffer + gradient / (total.sqrt() + 1e-3)
        expected = expected - 0.1 / (1 + 0.5 * step) * buffer
    assert_close(param.detach().view(torch.float64), expected, rtol=1e-13, atol=1e-13)


def test_stepping_in_the_backward():
    def run(build, **extras):
        params = new_params(dtype=torch.float64)
        optimizer = build("AdamW", params, **extras)
        for _ in range(3):
            optimizer.zero_grad()
            sum(param.sin().sum() for param in params).backward()
            assert (params[2].grad is None) == bool(extras)
            optimizer.step()
        return params

    assert_equal(run(ours, step_in_backward=True), run(torchs))


def sharded_and_whole(_):
    def run(is_sharded):
        torch.manual_seed(0)
        model = nn.Linear(5, 3).double()
        if is_sharded:
            fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        optimizer = ours("AdamW", model.parameters(), max_grad_norm=0.1)
        for _ in range(2):
            model(torch.randn(4, 5).double()).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            optimizer.load_state_dict(optimizer.state_dict())
        return [p.full_tensor() if is_sharded else p for p in model.parameters()]

    assert_close(run(True), run(False), rtol=1e-13, atol=1e-13)


def test_fsdp():
    on_ranks(sharded_and_whole, 2)


def unrolled(build, name, start, gradient, rate, given, **options):
    """The weights and the state after a step, as a function of all that went into it."""
    param = start.clone()
    param.grad = gradient
    optimizer = build(name, [param], differentiable=True, lr=rate, **options)
    state = optimizer.state[param]
    state.update({key: value.clone() for key, value in given.items()}, step=torch.tensor(9.0))
    optimizer.step()
    return param, *(state[key] for key in given)


def inputs_for(name, dtype, **options):
    [start, gradient] = new_params(dtype=dtype, shapes=[(6,), (6,)])
    primed = ours(name, copy.deepcopy([start]), **options)
    train(primed, range(3))
    [state] = primed.state.values()
    given = {key: value.requires_grad_() for key, value in state.items() if key != "step"}
    # torch's Adagrad and RMSprop cannot take a rate that needs a gradient.
    rate = torch.tensor(0.1, dtype=dtype, requires_grad=True) if "Ada" in name else 0.1
    return start, gradient, 0.1 if name == "Adagrad" else rate, given


@names
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_differentiable_step_has_torchs_values_and_derivatives(name, dtype):
    def run(build):
        start, gradient, rate, given = inputs_for(name, dtype)
        outputs = unrolled(build, name, start, gradient, rate, given)
        leaves = [x for x in (start, gradient, rate, *given.values()) if torch.is_tensor(x)]
        return outputs, torch.autograd.grad(sum(x.sin().sum() for x in outputs), leaves)

    assert_equal(run(ours), run(torchs))


def test_adagrad_with_momentum_passes_gradcheck():
    options = {"momentum": 0.9, "weight_decay": 0.1}
    start, gradient, rate, given = inputs_for("Adagrad", torch.float64, **options)

    def step(start, gradient, *state):
        return unrolled(
            ours, "Adagrad", start, gradient, rate, dict(zip(given, state, strict=True)), **options
        )

    assert torch.autograd.gradcheck(step, (start, gradient, *given.values()))


@names
def test_a_loss_is_differentiated_through_several_steps_and_a_checkpoint(name):
    def run(build):
        [start] = new_params(dtype=torch.float64, shapes=[(6,)])
        param = start.clone()
        optimizer = build(name, [param], differentiable=True)
        for _ in range(2):
            [param.grad] = torch.autograd.grad((param * 3).sin().sum(), param, create_graph=True)
            optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())
            # A step in place would spoil what the last one saved for its backward.
            old, param = param, param.clone()
            optimizer.param_groups[0]["params"] = [param]
            optimizer.state[param] = {k: v.clone() for k, v in optimizer.state.pop(old).items()}
        return param, torch.autograd.grad(param.square().sum(), start)

    assert_equal(run(ours), run(torchs))


def test_options_that_need_the_kernel_are_refused_before_anything_moves(tmp_path):
    for option, value in {"state_bits": 8, "offload": str(tmp_path)}.items():
        params = [*new_params(), *new_params(dtype=torch.float64)]
        before = copy.deepcopy(params)
        with pytest.raises(ValueError, match=rf"parameter 5 is torch.float64.* has {option}="):
            train(ours("Adam", params, **{option: value}), [0])
        assert_equal(params, before)
    extras = {"state_bits": 16, "offload": tmp_path, "max_grad_norm": 1, "step_in_backward": True}
    for option, value in extras.items():
        with pytest.raises(ValueError, match=f"autograd can follow, which rules out {option}="):
            ours("Adam", new_params(), differentiable=True, **{option: value})
