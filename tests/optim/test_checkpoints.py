import copy
import io

import pytest
import torch
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.testing import assert_close

import scrimp
from tests.fixtures import make_v1
from tests.optim.helpers import BITS, FULL, new_params, ours, torchs, train
from tests.support.tensors import assert_equal, assert_same_tree

names, widths = pytest.mark.parametrize("name", FULL), pytest.mark.parametrize("bits", BITS)


def through_a_file(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    return torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=True)


def trainable(weights):
    return [w.clone().requires_grad_() for w in weights]


@names
@widths
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_a_resumed_run_continues_bit_for_bit(device, name, bits, dtype):
    params = new_params(device, dtype)
    params[-1].data = params[-1].data.to(memory_format=torch.channels_last)
    first = ours(name, params, state_bits=bits)
    second = ours(name, trainable(train(first, range(2))), state_bits=bits, lr=5.0)
    second.load_state_dict(through_a_file(first.state_dict()))
    assert_equal(train(second, range(2, 4)), train(first, range(2, 4)))


@names
@pytest.mark.parametrize(("bits", "error"), [(32, 1e-5), (16, 0.01), (8, 0.05), (4, 0.4)])
def test_torchs_checkpoint_loads_at_any_width(device, name, bits, error):
    theirs = torchs(name, new_params(device, shapes=[(5000,)]))
    [start] = train(theirs, range(10))
    optimizer = ours(name, trainable([start]), state_bits=bits, lr=5.0, max_grad_norm=1e6)
    optimizer.load_state_dict(through_a_file(theirs.state_dict()))
    [actual], [expected] = train(optimizer, [10]), train(theirs, [10])
    assert (actual - expected).norm() < error * (expected - start).norm()
    assert optimizer.param_groups[0]["state_bits"] == bits and optimizer.grad_norm > 0


@names
@widths
def test_our_checkpoint_loads_into_torch(device, name, bits):
    optimizer = ours(name, new_params(device), state_bits=bits)
    theirs = torchs(name, trainable(train(optimizer, range(10))), lr=5.0)
    theirs.load_state_dict(
        through_a_file(optimizer.state_dict() if bits == 32 else optimizer.export_state_dict())
    )
    # A step works from the unpacked state, so the next one agrees at any width.
    assert_close(train(optimizer, [10]), train(theirs, [10]))


def test_adagrad_exports_only_what_torch_can_continue():
    theirs = torchs("Adagrad", new_params())
    theirs.load_state_dict(ours("Adagrad", new_params()).state_dict())
    assert_close(train(theirs, [0]), train(torchs("Adagrad", new_params()), [0]))
    with pytest.raises(ValueError, match=r"would ignore momentum=0\.9"):
        ours("Adagrad", new_params(), momentum=0.9).export_state_dict()


@widths
def test_a_checkpoint_loads_into_another_memory_format(bits):
    [param] = new_params(shapes=[(4, 8, 5, 5)])
    first = ours(
        "Adam", trainable([param.detach().to(memory_format=torch.channels_last)]), state_bits=bits
    )
    second = ours("Adam", trainable([train(first, range(3))[0].contiguous()]), state_bits=bits)
    second.load_state_dict(first.state_dict())
    assert_equal(train(second, [3]), train(first, [3]))


def test_loading_copies_the_state_and_runs_the_users_hooks():
    first, second, calls = ours("Adam", new_params()), ours("Adam", new_params()), []
    train(first, [0])
    before = copy.deepcopy(first.state_dict())
    second.register_load_state_dict_pre_hook(lambda _, saved: saved["wrapped"])
    second.register_load_state_dict_post_hook(lambda optimizer: calls.append(len(optimizer.state)))
    second.load_state_dict({"wrapped": first.state_dict()})
    train(second, [1])
    assert calls == [5]
    assert_same_tree(first.state_dict(), before)


def stepped(optimizer):
    train(optimizer, [0])
    return optimizer.state_dict()


def edited(edit, **options):
    saved = stepped(ours("Adam", new_params(), **options))
    edit(saved)
    return saved


TRANSPOSED = ((), (0,), (7,), (17, 33), (2, 3, 8, 9))
BAD = {
    r"shape \(17, 33\), but needs \(33, 17\)": lambda: stepped(
        ours("Adam", new_params(shapes=TRANSPOSED))
    ),
    r"shape \(17, 33\), but the parameter": lambda: stepped(
        ours("Adam", new_params(shapes=TRANSPOSED), state_bits=8)
    ),
    r"hold \[2\] parameters.*hold \[5\]": lambda: stepped(ours("Adam", new_params()[:2])),
    "another rule than adam.*betas": lambda: stepped(ours("SGD", new_params())),
    "another rule than adam.*amsgrad": lambda: stepped(torch.optim.Adamax(new_params())),
    "not an optimizer's state_dict": lambda: torch.nn.Linear(2, 2).state_dict(),
    "format version 2.*upgrade": lambda: edited(
        lambda s: s["param_groups"][0].update(format_version=2)
    ),
    "Invalid learning rate: -1": lambda: edited(lambda s: s["param_groups"][0].update(lr=-1)),
    r"parameter 4 lacks \['exp_avg_sq'\]": lambda: edited(
        lambda s: s["state"][4].pop("exp_avg_sq")
    ),
    "has step nan": lambda: edited(lambda s: s["state"][4].update(step=torch.tensor(torch.nan))),
    r"shape \(9,\), but needs \(288,\)": lambda: edited(
        lambda s: s["state"][4].update(exp_avg=s["state"][4]["exp_avg"][:9]), state_bits=4
    ),
    "torch.float32, which 8-bit state is not": lambda: edited(
        lambda s: s["state"][4].update(exp_avg=s["state"][4]["exp_avg"].float()), state_bits=8
    ),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_checkpoint_is_named_and_changes_nothing(message):
    optimizer = ours("Adam", new_params(), lr=0.5, state_bits=8)
    before = copy.deepcopy(stepped(optimizer))
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(BAD[message]())
    assert_same_tree(optimizer.state_dict(), before)


@names
@widths
def test_format_version_1_still_loads(device, name, bits):
    case = torch.load(make_v1.OPTIMIZERS, weights_only=True)[f"{name}-{bits}"]
    params = trainable([w.to(device) for w in case["weights"]])
    optimizer = getattr(scrimp.optim, name)(params, state_bits=bits)
    optimizer.load_state_dict(case["state_dict"])
    assert_equal(make_v1.continued(optimizer), case["continued"])


def test_clipping_added_on_resuming_stays_on():
    optimizer = ours("Adam", new_params(), max_grad_norm=1.0)
    optimizer.load_state_dict(stepped(ours("Adam", new_params())))
    assert optimizer.param_groups[0]["max_grad_norm"] == 1.0


@pytest.mark.parametrize("step", [2, torch.tensor(2.0, dtype=torch.float64)])
def test_a_step_count_that_other_code_has_set(device, step):
    first, second = ours("Adam", new_params(device)), ours("Adam", new_params(device))
    train(first, range(2))
    train(second, range(2))
    for state in second.state.values():
        state["step"] = step
    assert_equal(train(second, [2]), train(first, [2]))


@widths
def test_distributed_checkpoint_can_flatten_the_state(bits):
    model = torch.nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
    first, second = (ours("Adam", model.parameters(), state_bits=bits) for _ in range(2))
    train(first, [0])
    model.zero_grad()
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    set_optimizer_state_dict(
        model, second, get_optimizer_state_dict(model, first, options=options), options=options
    )
    assert_same_tree(second.state_dict()["state"], first.state_dict()["state"])
