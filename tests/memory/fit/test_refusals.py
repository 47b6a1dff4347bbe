"""Budgets as people write them, and what `fit` says when it cannot help."""

import math

import pytest
import torch
from torch import nn

from scrimp import memory
from scrimp.memory._planning import budget as budgets
from tests.memory.fit import zoo
from tests.memory.fit.helpers import TOLERANCE, plain_peak, profiled_peak


@pytest.mark.parametrize(
    ("budget", "nbytes"),
    [
        (12345, 12345),
        (2e9, 2_000_000_000),
        ("2GiB", 2 << 30),
        (" 1.5 gb ", 1_500_000_000),
        ("512M", 512_000_000),
        (".5 KiB", 512),
        ("1,024 MiB", 1 << 30),
        ("1e6", 1_000_000),
        ("4_000 bytes", 4000),
    ],
)
def test_sizes_are_read_as_people_type_them(budget, nbytes):
    assert budgets.parse_budget(budget).nbytes == nbytes


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"budget": "lots"}, ValueError, "cannot read the budget 'lots'"),
        ({"budget": "GiB"}, ValueError, "cannot read"),
        ({"budget": "1,5 GB"}, ValueError, "cannot read"),
        ({"budget": "-2GiB"}, ValueError, "cannot read"),
        ({"budget": "0%"}, ValueError, "must be positive"),
        ({"budget": math.nan}, ValueError, "must be positive"),
        ({"budget": 0.4}, ValueError, 'pass "40%"'),
        ({"budget": True}, TypeError, "budget is True"),
        ({"budget": None}, TypeError, "budget is None"),
        ({"budget": 1, "compress": 3}, ValueError, "must be 2, 4 or 8"),
        ({"budget": 1, "compress": True}, TypeError, "compress is True"),
        ({"budget": 1, "compress": {"level": 1}}, TypeError, "error_bound"),
        ({"budget": 1, "offload": True}, TypeError, "offload is True"),
        ({"budget": 1, "offload": "/no/such/folder"}, OSError, "/no/such/folder"),
    ],
)
def test_bad_options_are_refused_at_once(options, kind, message):
    model = nn.Linear(2, 2)
    with pytest.raises(kind, match=message):
        memory.fit(model, **options)
    assert not model._forward_pre_hooks


def test_a_share_is_of_the_plain_peak():
    case = zoo.encoder()
    plain = plain_peak(case)
    memory.fit(case.model, "40 %")
    case.step()
    assert 0.36 * plain <= profiled_peak(case.step) <= TOLERANCE * 0.4 * plain


def test_auto_sees_the_limit_of_a_container(tmp_path):
    (tmp_path / "membership").write_text("1:cpu:/elsewhere\n0::/job/task\n")
    for group, limit in (("job", "1000\n"), ("job/task", "max\n")):
        (folder := tmp_path / group).mkdir()
        (folder / "memory.max").write_text(limit)
        (folder / "memory.current").write_text("400\n")
        (folder / "memory.stat").write_text("anon 300\ninactive_file 50\n")
    assert min(budgets._free_in_cgroups(tmp_path / "membership", tmp_path)) == 650


@pytest.mark.parametrize("name", ["chain", "u_net", "gpt2", "complex_numbers"])
def test_the_lowest_peak_that_an_error_names_is_reachable_and_nearly_the_lowest(name):
    def step():
        """It holds the model's outputs through the backward, as the error assumes."""
        outputs = []
        with case.model.register_forward_hook(lambda _, __, output: outputs.append(output)):
            case.step()

    case = zoo.CASES[name]()
    case.step()
    memory.fit(case.model, "1KiB")
    with pytest.raises(
        memory.BudgetError, match=r"1.00 KiB cannot be met.*set by .* in "
    ) as raised:
        case.loss(case.model, 0)
    lowest = raised.value.lowest
    memory.fit(case.model, lowest)
    step()
    peak = profiled_peak(step)
    assert peak <= TOLERANCE * lowest
    memory.fit(case.model, int(0.85 * peak))
    with pytest.raises(memory.BudgetError):
        step()


@pytest.mark.parametrize("budget", ["60%", "8MiB"])
@pytest.mark.parametrize("what", ["activation", "weight"])
def test_a_saved_tensor_that_is_changed_still_raises(budget, what):
    model, x = zoo.Repeated(lambda x, layer: layer(x).tanh(), 16), torch.randn(1024, 64)
    memory.fit(model, budget)
    for _ in range(2):
        y = model(x)
        (y if what == "activation" else model.layers[3].weight).detach().mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()
        model(x).sum().backward()


def test_a_replay_refuses_a_bias_that_has_changed():
    case = zoo.chain()
    memory.fit(case.model, "40%")
    loss = case.loss(case.model, 0)
    for layer in case.model[0].layers:
        layer.bias.detach().add_(1)
    with pytest.raises(RuntimeError, match=r"shape \(64,\).*to run addmm again"):
        loss.backward()


def test_other_hooks_may_not_hide_a_steps_tensors(tmp_path):
    case = zoo.chain(2)
    plan = memory.fit(case.model, "1GiB")
    for other in (memory.compress_activations(bits=8), memory.offload_activations(tmp_path)):
        with pytest.raises(RuntimeError, match=r"inside memory\.fit"), plan.step(), other:
            pass
        with pytest.raises(RuntimeError, match=r"memory\.fit cannot work inside"), other:
            case.step()
        case.step()


def test_an_interrupted_step_leaves_the_way_free_for_other_hooks():
    def interrupt(x, layer):
        raise KeyboardInterrupt

    case = zoo.on_rows(zoo.Repeated(interrupt))
    memory.fit(case.model, "1GiB")
    with pytest.raises(KeyboardInterrupt):
        case.step()
    with memory.compress_activations(bits=8):
        assert torch.utils._python_dispatch._get_current_dispatch_mode() is None


def test_budgets_do_not_nest():
    case = zoo.chain(2)
    plan = memory.fit(case.model, "1GiB")
    with pytest.raises(RuntimeError, match="inside another step"), plan.step(), plan.step():
        pass
    memory.fit(case.model[0], "1GiB")
    with pytest.raises(RuntimeError, match="inside the step of another"):
        case.step()


@pytest.mark.parametrize("budget", [1, "1KiB", "1%"])
@pytest.mark.parametrize("option", ["offload", "compress"])
def test_a_budget_under_what_offloaded_weights_take_is_refused_too(budget, option, tmp_path):
    case = zoo.chain(4)
    memory.offload_weights(case.model, tmp_path)
    memory.fit(case.model, budget, **{option: tmp_path if option == "offload" else 4})
    with pytest.raises(memory.BudgetError, match="lowest reachable peak"):
        case.step()
