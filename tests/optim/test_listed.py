"""Whatever a user does between steps, the listed step gives what the general one gives."""

import copy
import pickle
import weakref
from collections import OrderedDict, defaultdict
from unittest import mock

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from scrimp import _ops, _torch_private
from scrimp.optim import _batch
from tests.optim.helpers import BITS, FULL, give_gradients, new_params, ours, params_of, train

SHAPES = ((), (0,), (7,), (33, 17), (300,), (7,))


def without_lister():
    return mock.patch.object(_batch, "lister_for", lambda _: None)


def counting(name):
    return mock.patch.object(_ops, name, wraps=getattr(_ops, name))


def two_groups(device="cpu", name="AdamW", dtype=torch.float32, **options):
    params = [nn.Parameter(p) for p in new_params(device, dtype, SHAPES)]
    return ours(name, [{"params": params[:2]}, {"params": params[2:], "lr": 0.03}], **options)


def bits_of(value):
    if not isinstance(value, torch.Tensor):
        return value
    if value.is_sparse or value.untyped_storage().nbytes() == 0:
        return value.shape
    flat = torch.empty(value.shape, dtype=value.dtype).copy_(value.detach()).view(-1)
    return value.dtype, value.shape, flat.view(torch.uint8).tolist()


def snapshot(optimizer):
    return bits_of(optimizer.grad_norm), [
        (
            bits_of(param),
            _torch_private.version(param),
            {key: bits_of(value) for key, value in optimizer.state.get(param, {}).items()},
        )
        for param in params_of(optimizer)
    ]


def history(optimizer, change=None):
    """What each step leaves, or raises. `change` comes between the third's gradients and it."""
    record = []
    for step in range(5):
        give_gradients(params_of(optimizer), step)
        if step == 2 and change:
            changed = change(optimizer, params_of(optimizer)[3])
            optimizer = changed if isinstance(changed, torch.optim.Optimizer) else optimizer
        try:
            optimizer.step()
        except (RuntimeError, TypeError, ValueError) as error:
            return [*record, snapshot(optimizer), (type(error), str(error))]
        record.append(snapshot(optimizer))
    return record


@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize("name", FULL)
def test_ordinary_groups_are_listed_and_get_the_same_bits(device, name, bits):
    dtype = {32: torch.float32, 16: torch.float16}.get(bits, torch.bfloat16)
    options = {"state_bits": bits, "max_grad_norm": 0.5 if bits in (32, 8) else None}
    with counting("step_listed") as listed, counting("step") as general:
        got = history(two_groups(device, name, dtype, **options))
    # Only the step that creates the state is a general one.
    assert general.call_count == (0 if name == "Adagrad" else 2)
    assert general.call_count + listed.call_count == 10
    with without_lister():
        assert got == history(two_groups(device, name, dtype, **options))


def on_param(name, make):
    return lambda _, p: setattr(p, name, make(p))


def on_state(key, make):
    return lambda o, p: o.state[p].update({key: make(o.state[p].get(key))})


def on_group(**options):
    return lambda o, _: o.param_groups[1].update(options)


def on_list(edit):
    return lambda o, _: edit(o.param_groups[1]["params"])


def on_states(make):
    return lambda o, _: setattr(o, "state", make(o.state))


def transposed(tensor):
    return tensor.detach().t().contiguous().t()


def gradient_of_another_dtype(_, param):
    param.grad.data = param.grad.bfloat16()


def move_storage(optimizer, param):
    for tensor in (param, *optimizer.state[param].values()):
        values, storage = tensor.detach().clone(), tensor.untyped_storage()
        size = storage.nbytes()
        storage.resize_(0)
        storage.resize_(4 * size)
        tensor.data.copy_(values)


def cast(optimizer, dtype):
    nn.ParameterList(params_of(optimizer)).to(dtype)


def swap(optimizer, param):
    new = nn.Parameter(param.detach() * 2)
    new.grad = param.grad
    torch.utils.swap_tensors(param, new)
    torch.utils.swap_tensors(optimizer.state[param]["exp_avg"], torch.ones_like(param))


def load_other_state(optimizer, param):
    other = two_groups(param.device)
    train(other, range(7, 10))
    optimizer.load_state_dict(other.state_dict())


def add_group(optimizer, param):
    optimizer.add_param_group({"params": [nn.Parameter(param.detach().clone())]})


def in_two_groups_at_two_widths(optimizer, param):
    optimizer.param_groups[0]["params"].append(param)
    optimizer.param_groups[1]["state_bits"] = 8


def scaled(found_inf):
    def change(optimizer, param):
        optimizer.grad_scale = param.new_full((), 8.0)
        optimizer.found_inf = param.new_full((), found_inf)

    return change


def negate_lazily(optimizer, _):
    scalar = params_of(optimizer)[0]
    scalar.data = torch.complex(scalar.data, scalar.data).conj().imag


ACCEPTED = {
    "no gradient": on_param("grad", lambda p: None),
    "no gradients": lambda o, _: o.zero_grad(),
    "strided gradient": on_param("grad", lambda p: transposed(p.grad)),
    "gradient of another dtype": gradient_of_another_dtype,
    "new data": on_param("data", lambda p: p.data * 2),
    "strided data": on_param("data", transposed),
    "moved storage": move_storage,
    "half": lambda o, _: cast(o, torch.float16),
    "swap_tensors": swap,
    "new array": on_state("exp_avg", torch.ones_like),
    "double": lambda o, _: cast(o, torch.float64),
    "strided array": on_state("exp_avg", transposed),
    "array of another dtype": on_state("exp_avg", torch.Tensor.bfloat16),
    "sparse array": on_state("exp_avg", torch.Tensor.to_sparse),
    "new counter": on_state("step", lambda step: step + 5),
    "counter as a number": on_state("step", lambda _: 7),
    "counter in float64": on_state("step", torch.Tensor.double),
    "deleted array": lambda o, p: o.state[p].pop("exp_avg"),
    "deleted state": lambda o, p: o.state.pop(p),
    "new state": lambda o, p: o.state.update({p: {k: v + 1 for k, v in o.state[p].items()}}),
    "ordered state": lambda o, p: o.state.update({p: OrderedDict(o.state[p])}),
    "cleared states": lambda o, _: o.state.clear(),
    "new states": on_states(lambda _: defaultdict(dict)),
    "reversed states": on_states(lambda states: dict(reversed(states.items()))),
    "another mapping": on_states(OrderedDict),
    "load_state_dict": load_other_state,
    "add_param_group": add_group,
    "options": on_group(lr=0.5, betas=(0.1, 0.2), maximize=True, stochastic_rounding=False),
    "tensor lr": lambda o, p: o.param_groups[1].update(lr=p.new_full((), 0.5)),
    "amsgrad": on_group(amsgrad=True),
    "state_bits": on_group(state_bits=4),
    "max_grad_norm": on_group(max_grad_norm=0.1),
    "reversed list": on_list(list.reverse),
    "shorter list": on_list(lambda params: params.pop(0)),
    "empty list": on_list(list.clear),
    "listed twice": on_list(lambda params: params.append(params[1])),
    "in two groups at two widths": in_two_groups_at_two_widths,
    "deepcopy": lambda o, _: copy.deepcopy(o),
    "pickle": lambda o, _: pickle.loads(pickle.dumps(o)),
    "loss scale": scaled(0.0),
    "overflow": scaled(1.0),
}
REFUSED = {
    "sparse gradient": on_param("grad", lambda p: p.grad.to_sparse()),
    "gradient is the weight": on_param("grad", lambda p: p.data),
    "short gradient": lambda _, p: setattr(p.grad, "data", p.grad[:5]),
    "freed gradient": lambda _, p: p.grad.untyped_storage().resize_(0),
    "freed weight": lambda _, p: p.untyped_storage().resize_(0),
    "freed array": lambda o, p: o.state[p]["exp_avg"].untyped_storage().resize_(0),
    "short array": on_state("exp_avg", lambda array: array[:5]),
    "array of another shape": on_state("exp_avg", lambda array: array.t().contiguous()),
    "shared array": lambda o, p: o.state[p].update(exp_avg=o.state[p]["exp_avg_sq"]),
    "two counts": on_state("step", lambda step: step.repeat(2)),
    "bad state_bits": on_group(state_bits=7),
    "negated view": negate_lazily,
}


@pytest.mark.parametrize("name", [*ACCEPTED, *REFUSED])
def test_a_change_between_steps(device, name):
    change = (ACCEPTED | REFUSED)[name]
    with counting("step_listed") as listed:
        got = history(two_groups(device), change)
    assert listed.call_count >= 2
    assert len(got) == (4 if name in REFUSED else 5)
    with without_lister():
        assert got == history(two_groups(device), change)


@pytest.mark.parametrize("name", ["gradient is the weight", "short gradient", "freed gradient"])
def test_a_refused_step_writes_nothing(device, name):
    optimizer = ours("AdamW", new_params(device, shapes=SHAPES))
    train(optimizer, range(2))
    REFUSED[name](optimizer, params_of(optimizer)[3])
    before = snapshot(optimizer)
    with counting("step_listed") as listed, pytest.raises(ValueError, match="gradient 3"):
        optimizer.step()
    assert listed.called
    assert snapshot(optimizer) == before


def test_a_rule_without_state_is_listed(device):
    def plain_sgd():
        return two_groups(device, "SGD", momentum=0)

    with counting("step_listed") as listed:
        got = history(plain_sgd(), on_group(momentum=0.5))
    assert listed.call_count == 7
    with without_lister():
        assert got == history(plain_sgd(), on_group(momentum=0.5))


def test_grad_scaler():
    def run():
        optimizer = two_groups(max_grad_norm=1.0)
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
        for factor in (1.0, 2.0, torch.inf, 3.0):
            optimizer.zero_grad()
            scaler.scale(sum(p.square().sum() for p in params_of(optimizer)) * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        return snapshot(optimizer), scaler.get_scale()

    with without_lister():
        expected = run()
    assert run() == expected
    assert expected[1] == 2.0


def test_copy_on_write_tensors(device):
    optimizer = two_groups(device)
    train(optimizer, range(2))
    param = params_of(optimizer)[3]
    written = [param, *optimizer.state[param].values()]
    before = list(map(bits_of, written))
    twins = [torch._lazy_clone(tensor.detach()) for tensor in (*written, param.grad)]
    with counting("step") as general:
        optimizer.step()
    assert not general.called
    assert torch._C._is_cow_tensor(param.grad)
    assert list(map(bits_of, twins[:-1])) == before
    assert all(bits_of(tensor) != old for tensor, old in zip(written, before, strict=True))


@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
def test_a_step_keeps_no_tensor_alive(max_grad_norm):
    optimizer = two_groups(max_grad_norm=max_grad_norm)
    train(optimizer, range(3))
    param = params_of(optimizer)[3]
    storages = [
        weakref.ref(tensor.untyped_storage())
        for tensor in (param, param.grad, *optimizer.state[param].values())
    ]
    assert all(storage() is not None for storage in storages)
    optimizer.zero_grad()
    optimizer.state.clear()
    param.data = torch.zeros(1)
    assert all(storage() is None for storage in storages)


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_a_tracer_never_records_addresses(pre_dispatch):
    optimizer = two_groups()
    train(optimizer, range(2))
    with counting("step_listed") as listed, counting("step") as general:
        make_fx(lambda: optimizer.step(), pre_dispatch=pre_dispatch)()
    assert (listed.call_count, general.call_count) == (0, 2)
    assert not _torch_private.has_dispatch_mode()


def test_the_default_device_does_not_matter():
    expected, optimizer = two_groups(), two_groups()
    train(expected, range(2))
    train(optimizer, range(1))
    give_gradients(params_of(optimizer), 1)
    with torch.device("meta"):
        optimizer.step()
    assert snapshot(optimizer) == snapshot(expected)


def test_a_table_of_another_length_is_refused():
    call = _ops.RuleCall("sgd", [0.0] * 8, weights=[torch.zeros(3)])
    with pytest.raises(ValueError, match="table 0 has 8 elements"):
        _ops.step_listed(call, bytearray(8), [torch.zeros(3)])


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no GPU")
def test_a_captured_step_replays():
    expected, optimizer = two_groups("cuda"), two_groups("cuda")
    train(expected, [0, 0, 0])
    train(optimizer, [0])
    graph = torch.cuda.CUDAGraph()
    with counting("step_listed") as listed, torch.cuda.graph(graph):
        optimizer.step()
    assert listed.call_count == 2
    graph.replay()
    graph.replay()
    assert list(map(bits_of, params_of(optimizer))) == list(map(bits_of, params_of(expected)))
