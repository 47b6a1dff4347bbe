"""What people do to `optimizer.state` and to the parameters between steps, against torch."""

import copy
import gc
import os
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import scrimp
from scrimp._torch_private.hooks import forget_accumulate_hooks, reconnect_accumulate_hooks
from tests.optim.helpers import BITS, FULL, give_gradients, new_params, ours, params_of, torchs
from tests.optim.helpers import train as train_on_given_gradients
from tests.support.tensors import assert_equal, assert_same_tree

SHAPE = (120, 250)  # Large enough to be offloaded at 4 bits.
MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


def new_weights(dtype=torch.float32):
    return [nn.Parameter(p) for p in new_params(dtype=dtype, shapes=(SHAPE, (7,)))]


def train(optimizer, steps):
    """Through a backward, so that it serves step_in_backward too."""
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        params = params_of(optimizer)
        sum((p * torch.randn(p.shape, generator=generator).to(p)).sum() for p in params).backward()
        optimizer.step()
        optimizer.zero_grad()
    return [param.detach().clone() for param in params_of(optimizer)]


def each_moment(make):
    return lambda o, p: o.state[p].update({key: make(o.state[p][key], p) for key in MOMENTS})


def tensors_of(state):
    return {key: value for key, value in state.items() if torch.is_tensor(value)}


def zero_moments(optimizer, param):
    for key in MOMENTS:
        optimizer.state[param][key].zero_()


def zero_and_set_step(step):
    def edit(optimizer, param):
        zero_moments(optimizer, param)
        optimizer.state[param]["step"] = step.clone()

    return edit


def new_entry(optimizer, param):
    optimizer.state[param] = {"step": torch.tensor(3.0)}
    optimizer.state[param] |= {key: torch.zeros_like(param) for key in MOMENTS}


def only_zeroed_tensors(optimizer, param):
    tensors = tensors_of(optimizer.state[param])
    optimizer.state[param] = {key: torch.zeros_like(value) for key, value in tensors.items()}


# After each of these the moments are zero, so the next step is the same at every width.
RESETS = {
    "clear": lambda o, _: o.state.clear(),
    "delete": lambda o, p: o.state.pop(p),
    "empty": lambda o, p: o.state[p].clear(),
    "zero": zero_moments,
    "zero all tensors": lambda o, p: [t.zero_() for t in tensors_of(o.state[p]).values()],
    "zeros like the moment": each_moment(lambda moment, _: torch.zeros_like(moment)),
    "zeros like the parameter": each_moment(lambda _, p: torch.zeros_like(p)),
    "transposed zeros": each_moment(lambda _, p: torch.zeros(SHAPE[::-1]).t()),
    "new entry": new_entry,
    "only tensors": only_zeroed_tensors,
    "new step": zero_and_set_step(torch.tensor(40)),
    "step in a row": zero_and_set_step(torch.tensor([40.0])),
}


@pytest.fixture(params=["listed", "offload", "step_in_backward"])
def mode(request, tmp_path):
    extras = {"offload": {"offload": tmp_path}, "step_in_backward": {"step_in_backward": True}}
    return extras.get(request.param, {})


def movement_after(optimizer, edit):
    [start, _] = train(optimizer, range(2))
    edit(optimizer, params_of(optimizer)[0])
    return train(optimizer, [2])[0] - start


@pytest.mark.parametrize("bits", BITS)
def test_a_reset_gives_torchs_next_step(bits, mode):
    for name, reset in RESETS.items():
        got = movement_after(ours("Adam", new_weights(), state_bits=bits, **mode), reset)
        expected = movement_after(torchs("Adam", new_weights()), reset)
        assert_close(got, expected, rtol=1e-4, atol=1e-6, msg=lambda text, n=name: f"{n}: {text}")


def reset_rows(optimizer, param):
    state = getattr(optimizer, "unpack_state", optimizer.state.get)(param)
    for key in MOMENTS:
        state[key][3:5] = 0


@pytest.mark.parametrize("edit", [zero_moments, RESETS["zeros like the parameter"], reset_rows])
def test_edits_on_each_route_of_offloading(route, edit):
    def run(offload):
        params = [nn.Parameter(param.detach().to(route.device)) for param in new_weights()]
        return movement_after(ours("Adam", params, state_bits=8, offload=offload), edit)

    assert_equal(run(route.to), run(None))


@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize("name", RESETS)
def test_a_checkpoint_taken_right_after_a_reset_resumes(name, bits):
    def reset_and_reload(optimizer, param):
        RESETS[name](optimizer, param)
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))

    edits = reset_and_reload, RESETS[name]
    assert_equal(*(movement_after(ours("Adam", new_weights(), state_bits=bits), e) for e in edits))


@pytest.mark.parametrize("bits", BITS)
def test_one_moment_is_replaced_and_the_others_stay(bits, mode):
    optimizer, theirs = ours("Adam", new_weights(), state_bits=bits, **mode), None

    def edit(optimizer, param):
        nonlocal theirs
        theirs = torchs("Adam", copy.deepcopy(params_of(optimizer)))
        theirs.load_state_dict(optimizer.export_state_dict())
        for each in (optimizer, theirs):
            each.state[params_of(each)[0]]["exp_avg"] = torch.full(SHAPE, 0.5)

    movement_after(optimizer, edit)
    assert_close(params_of(optimizer), train(theirs, [2]))


def test_moments_in_the_dtype_of_half_precision_weights():
    optimizer = ours("Adam", new_weights(torch.bfloat16))
    got = movement_after(optimizer, RESETS["zeros like the parameter"])
    assert_equal(got, movement_after(ours("Adam", new_weights(torch.bfloat16)), zero_moments))
    assert optimizer.state[params_of(optimizer)[0]]["exp_avg"].dtype == torch.float32


@pytest.mark.parametrize("bits", BITS)
def test_sgd_starts_undamped_after_its_buffer_is_set_to_none(bits, mode):
    def edit(optimizer, param):
        optimizer.state[param]["momentum_buffer"] = None

    got = movement_after(ours("SGD", new_weights(), state_bits=bits, **mode), edit)
    assert_close(got, movement_after(torchs("SGD", new_weights()), edit))


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("saves", [False, True])
def test_an_edit_of_packed_bytes_is_refused(bits, mode, saves):
    optimizer = ours("Adam", new_weights(), state_bits=bits, **mode)
    [before, _], param = train(optimizer, range(2)), params_of(optimizer)[0]
    optimizer.state[param]["exp_avg"][3:5] = 0
    with pytest.raises(ValueError, match=rf"parameter 0 has {bits}-bit codes in exp_avg.*unpack_"):
        optimizer.state_dict() if saves else train(optimizer, [2])
    assert_equal(param, before)


@pytest.mark.parametrize("bits", BITS)
def test_rows_are_reset_through_unpack_state(bits, mode):
    optimizer = ours("Adam", new_weights(), state_bits=bits, **mode)
    got = movement_after(optimizer, reset_rows)
    expected = movement_after(torchs("Adam", new_weights()), reset_rows)
    assert_close(got[3:5], expected[3:5], rtol=1e-4, atol=1e-6)
    untouched = movement_after(ours("Adam", new_weights(), state_bits=bits), lambda *_: None)
    assert_close(got[5:], untouched[5:])
    assert optimizer.state[params_of(optimizer)[0]].get("bits", 32) == bits
    with pytest.raises(ValueError, match="none of the optimizer's groups"):
        optimizer.unpack_state(torch.ones(1))


@pytest.mark.parametrize("bits", BITS)
def test_a_whole_entry_is_rolled_back_in_place(bits, mode):
    def roll_back(optimizer, param):
        weights = param.detach().clone()
        saved = {key: value.clone() for key, value in tensors_of(optimizer.state[param]).items()}
        train(optimizer, [9])
        param.data.copy_(weights)
        for key, value in saved.items():
            optimizer.state[param][key].copy_(value)

    edits = roll_back, lambda *_: None
    assert_equal(
        *(movement_after(ours("Adam", new_weights(), state_bits=bits, **mode), e) for e in edits)
    )


def test_packed_state_made_in_inference_mode_steps_on():
    optimizer = ours("Adam", new_weights(), state_bits=8)
    with torch.inference_mode():
        got = train_on_given_gradients(optimizer, range(3))
    assert_equal(got, train_on_given_gradients(ours("Adam", new_weights(), state_bits=8), range(3)))


def set_data(make):
    return lambda _, p: setattr(p, "data", make(p.data))


NONSENSE = {
    'has moments but no "step"': lambda o, p: o.state[p].pop("step"),
    "has step -1": lambda o, p: o.state[p].update(step=-1),
    "has exp_avg=0; set it to a tensor": lambda o, p: o.state[p].update(exp_avg=0),
    r"has exp_avg of shape \(3,\)": lambda o, p: o.state[p].update(exp_avg=torch.zeros(3)),
    r"(has .* the parameter has|is packed .* parameter's) \(20, 250\)": set_data(lambda x: x[:20]),
}


@pytest.mark.parametrize("bits", [32, 8])
@pytest.mark.parametrize("message", NONSENSE)
def test_state_without_a_meaning_is_named_and_nothing_moves(message, bits):
    optimizer = ours("Adam", new_weights(), state_bits=bits)
    train(optimizer, range(2))
    NONSENSE[message](optimizer, params_of(optimizer)[0])
    before = copy.deepcopy(params_of(optimizer))
    with pytest.raises(ValueError, match=f"the state of parameter 0 {message}"):
        train(optimizer, [2])
    assert_equal(params_of(optimizer), before)


def test_keys_of_the_users_own_survive_a_checkpoint():
    first, second = (ours("Adam", new_weights(), state_bits=8) for _ in range(2))
    train(first, [0])
    first.state[params_of(first)[0]].update(slow=torch.ones(3), tag="kept")
    second.load_state_dict(first.state_dict())
    assert_same_tree(second.state_dict(), first.state_dict())


def test_offloading_is_switched_off_midway(tmp_path):
    optimizer = ours("Adam", new_weights(), offload=tmp_path)
    got = movement_after(optimizer, lambda o, _: o.param_groups[0].update(offload=None))
    assert_equal(got, movement_after(ours("Adam", new_weights()), lambda *_: None))
    assert type(optimizer.state[params_of(optimizer)[0]]["exp_avg"]) is torch.Tensor


def replace_in_list(optimizer, model):
    model[0] = optimizer.param_groups[0]["params"][0] = nn.Parameter(model[0].detach() * 2)


def move_with_its_state(optimizer, model):
    state = optimizer.state.pop(model[0])
    replace_in_list(optimizer, model)
    optimizer.state[model[0]] = state


def swap_groups(optimizer, _):
    optimizer.param_groups.reverse()


def convert_by_swapping(_, model):
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.float()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


SWAPS = {
    "new parameter": replace_in_list,
    "new parameter with the old state": move_with_its_state,
    "new data": lambda _, m: setattr(m[0], "data", m[0].data * 2),
    "swap_tensors": lambda _, m: torch.utils.swap_tensors(m[0], nn.Parameter(m[0].detach() * 2)),
    "conversion by swapping": convert_by_swapping,
    "parameter taken out": lambda o, _: o.param_groups[0]["params"].clear(),
    "group taken out": lambda o, _: o.param_groups.pop(0),
    "groups swapped": swap_groups,
    "listed twice": lambda o, m: o.param_groups[0]["params"].append(m[0]),
}


@pytest.mark.parametrize("name", SWAPS)
def test_parameters_are_swapped_after_the_optimizer_is_built(name, mode):
    def run(build, **extras):
        model = nn.ParameterList(new_weights())
        optimizer = build(
            "AdamW", [{"params": model[0]}, {"params": model[1], "lr": 0.3}], **extras
        )
        for step in range(5):
            if step == 2:
                SWAPS[name](optimizer, model)
            model.zero_grad()
            sum(param.sin().sum() for param in model).backward()
            left = [param for param in params_of(optimizer) if param.grad is not None]
            optimizer.step()
        return list(model), left, optimizer

    if name == "listed twice" and "offload" in mode:
        with pytest.raises(ValueError, match="lists a parameter twice"):
            run(ours, **mode)
        return
    got, left, optimizer = run(ours, **mode)
    assert_close(got, run(torchs)[0], rtol=1e-5, atol=1e-5)
    if "step_in_backward" in mode and name != "listed twice":
        assert not left, "a hook has stopped running"
    optimizer.load_state_dict(optimizer.state_dict())


def test_swap_tensors_silences_hooks_until_they_are_reconnected():
    param, calls = nn.Parameter(torch.ones(1)), []
    param.register_post_accumulate_grad_hook(calls.append)
    torch.utils.swap_tensors(param, nn.Parameter(torch.ones(1)))
    reconnect_accumulate_hooks(param)
    param.sum().backward()
    assert len(calls) == 1


def test_once_silenced_hooks_are_forgotten_only_new_ones_run():
    param, old, new = nn.Parameter(torch.ones(1)), [], []
    param.register_post_accumulate_grad_hook(old.append)
    torch.utils.swap_tensors(param, nn.Parameter(torch.ones(1)))
    forget_accumulate_hooks(param)
    param.register_post_accumulate_grad_hook(new.append)
    param.sum().backward()
    assert (len(old), len(new)) == (0, 1)


def test_a_rate_set_after_a_backward_that_has_stepped_is_refused():
    optimizer = ours("SGD", new_weights(), step_in_backward=True)
    sum(param.sum() for param in params_of(optimizer)).backward()
    optimizer.param_groups[0]["lr"] = 0.5
    with pytest.raises(RuntimeError, match="Set the rate before the backward"):
        optimizer.step()


DAMAGES = {
    "has step '1'": lambda saved: saved["state"][1].update(step="1"),
    "has step inf": lambda saved: saved["state"][1].update(step=torch.tensor(torch.inf)),
    "is a list, but must be a dict": lambda saved: saved["state"].update({1: [0]}),
    "option of the wrong type": lambda saved: saved["param_groups"][0].update(lr="0.1"),
    "damaged": lambda saved: saved["param_groups"][0].pop("params"),
}


@pytest.mark.parametrize("message", DAMAGES)
def test_a_refused_checkpoint_changes_no_later_step(message, mode):
    def load_damaged(optimizer, _):
        other = ours("Adam", new_weights(), lr=0.7)
        train(other, [5])
        saved = other.state_dict()
        DAMAGES[message](saved)
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(saved)

    edits = load_damaged, lambda *_: None
    assert_equal(*(movement_after(ours("Adam", new_weights(), **mode), edit) for edit in edits))


def test_a_dropped_optimizer_leaves_nothing(mode):
    def held():
        gc.collect()
        return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))

    def use_and_drop():
        optimizer = ours("Adam", params, **mode)
        train(optimizer, range(2))
        optimizer.load_state_dict(optimizer.state_dict())
        return weakref.ref(optimizer)

    params = new_weights()
    use_and_drop()
    before, dropped = held(), [use_and_drop() for _ in range(3)]
    assert held() == before
    assert not any(reference() for reference in dropped)
    assert not any(p._post_accumulate_grad_hooks or id(p) in scrimp._hooks._handles for p in params)


@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize("name", FULL)
@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
def test_half_precision_gradients_at_the_limit(name, bits, max_grad_norm):
    half, single = (new_params(dtype=torch.float16, shapes=[(3000,)])[0] for _ in range(2))
    single = single.detach().float().requires_grad_()
    options = {"lr": 1e-4, "stochastic_rounding": False, "max_grad_norm": max_grad_norm}
    optimizers = [ours(name, [param], state_bits=bits, **options) for param in (half, single)]
    for step in range(3):
        give_gradients([half], step)
        half.grad = half.grad.sign() * torch.finfo(torch.float16).max
        single.grad, single.data = half.grad.float(), half.data.float()
        for optimizer in optimizers:
            optimizer.step()
        assert half.isfinite().all()
        assert_equal(half, single.half())


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_repeated_rows_of_a_sparse_half_precision_gradient_do_not_overflow(momentum):
    table = nn.Embedding.from_pretrained(torch.zeros(4, 3).half(), freeze=False, sparse=True)
    table(torch.tensor([1, 1])).backward(torch.full((2, 3), 60_000.0).half())
    scrimp.optim.SGD(table.parameters(), lr=2**-10, momentum=momentum).step()
    assert_equal(table.weight[1], torch.full((3,), -120_000 * 2**-10).half())
