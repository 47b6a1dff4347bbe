"""`fit` under `torch.compile`.

Most of these have inductor call ATen's kernels, which takes every step of a compilation but that of
the C++ compiler. They then have the eager model's bits, which makes that the judge.
"""

import copy
import itertools
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch._functorch import config as autograd_config
from torch._inductor import config as inductor_config
from torch.utils.checkpoint import checkpoint

from scrimp import memory
from scrimp._torch_private import compiling, recording
from scrimp.memory._compiled.backend import Compilation
from scrimp.memory._compiled.cuts import cut, name_of
from scrimp.memory._compiled.layout import use_channels_last
from scrimp.memory._saved.undo import Undo
from tests.memory.fit.helpers import TOLERANCE, Case, assert_identical, profiled_peak, totals

NO_KERNELS = {"fallback_by_default": True, "fallback_random": True, "pattern_matcher": False}
quickly = partial(torch.compile, options=NO_KERNELS)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    counters.clear()
    # Probing the CPU and precompiling headers would take longer than all these tests.
    with inductor_config.patch({"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}):
        yield
    torch.compiler.reset()


class Block(nn.Module):
    def __init__(self, has_break=False):
        super().__init__()
        self.up, self.down, self.has_break = nn.Linear(16, 64), nn.Linear(64, 16), has_break

    def forward(self, x):
        hidden = self.up(x).tanh()
        if self.has_break:
            hidden = torch.compiler.disable(torch.sin)(hidden)
        return x + F.dropout(self.down(hidden), 0.25)


class Net(nn.Module):
    def __init__(self, depth=6, block=Block):
        super().__init__()
        self.blocks = nn.ModuleList(block() for _ in range(depth))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def case_of(model, rows=lambda number: 2048):
    torch.manual_seed(0)
    x = torch.randn(4096, 16, dtype=next(model.parameters()).dtype)
    return Case(model, lambda model, number: model(x[: rows(number)].detach()).sum())


def outcome(case, model, number=0):
    model.zero_grad(set_to_none=False)
    torch.manual_seed(number)
    loss = case.step(model, number)
    gradients = [param.grad.clone() for param in model.parameters()]
    return [loss, *gradients, *(b.clone() for b in model.buffers()), torch.get_rng_state()]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-2)


def check(case, prepare, share=0.5, steps=3, **options):
    """Steps have the bits that they have with no limit, and about the eager model's values."""
    eager, unlimited = copy.deepcopy(case.model), prepare(copy.deepcopy(case.model))
    memory.fit(unlimited, "100%")
    case.step(eager), case.step(unlimited)
    budget = int(share * profiled_peak(partial(case.step, unlimited)))
    model = prepare(case.model)
    for each in (eager, unlimited):
        compiling.original(each).load_state_dict(compiling.original(model).state_dict())
    for param in model.parameters():
        param.grad = torch.zeros_like(param)
    plan = memory.fit(model, budget, **options)
    for number in range(steps):
        actual = outcome(case, model, number)
        assert_identical(actual, outcome(case, unlimited, number))
        assert_close(actual, outcome(case, eager, number))
    for number in (0, steps):
        assert profiled_peak(partial(case.step, model, number)) <= TOLERANCE * budget
    return plan


def in_place(model):
    model.compile(options=NO_KERNELS)
    return model


def each_block(model):
    for block in model.blocks:
        in_place(block)
    return model


def forward_alone(model):
    model.forward = quickly(model.forward)
    return model


@pytest.mark.parametrize("prepare", [quickly, in_place, each_block, forward_alone])
def test_each_way_to_compile(prepare):
    plan = check(case_of(Net()), prepare)
    assert totals(plan)["recomputed"] != "-"
    assert ("down  " if prepare is each_block else "blocks.*.down  ") in plan.report()
    # Neither another budget nor a step that measures itself has compiled anything again. The first
    # block has a graph of its own, since its input needs no gradient.
    assert counters["stats"]["unique_graphs"] == 1 + (prepare is each_block)


def test_nothing_older_is_freed_while_a_backward_is_measured(monkeypatch):
    # torch's allocator warns of that, but only the first time in a process.
    lowest, stop = [], recording.stop_counting_allocations

    def stop_and_look():
        changes = stop()
        lowest.append(min(itertools.accumulate(changes, initial=0)))
        return changes

    monkeypatch.setattr(recording, "stop_counting_allocations", stop_and_look)
    torch.manual_seed(0)
    case = case_of(quickly(Net()))
    memory.fit(case.model, "50%")
    case.step()
    assert set(lowest) == {0}


def test_generated_kernels_give_the_bits_of_any_budget():
    class Layer(nn.Linear):
        def forward(self, x):
            return F.linear(F.dropout(x.tanh(), 0.25), self.weight)

    case = case_of(Net(12, partial(Layer, 16, 16, bias=False)))
    model = torch.compile(case.model, dynamic=True)
    memory.fit(model, "100%")
    expected, peak = outcome(case, model), profiled_peak(partial(case.step, model))
    plan = memory.fit(model, budget := int(0.6 * peak))
    for _ in range(3):
        assert_identical(outcome(case, model), expected)
    assert profiled_peak(partial(case.step, model)) <= TOLERANCE * budget
    assert totals(plan)["recomputed"] != "-"


def test_graph_breaks():
    check(case_of(Net(block=partial(Block, has_break=True))), quickly)


def test_batches_of_varying_length():
    case = case_of(Net(), lambda number: [2048, 1100, 1500, 700, 1900, 1300, 2000][number])
    check(case, quickly, steps=6)
    assert counters["stats"]["unique_graphs"] == 2


def test_statistics_are_updated_once_and_changes_in_place_are_kept():
    def block():
        return nn.Sequential(nn.Linear(16, 16), nn.ReLU(inplace=True), nn.BatchNorm1d(16))

    model = Net(12, block)
    model.blocks.append(nn.Tanh())
    case = case_of(model.double())  # Otherwise rounding would grow from layer to layer.
    check(case, quickly, share=0.7)


def test_autocast_inside_the_graph():
    class Mixed(Net):
        def forward(self, x):
            with torch.autocast("cpu", torch.bfloat16):
                x = super().forward(x)
            assert not torch.is_autocast_enabled("cpu")
            return x

    case = case_of(Mixed(2))
    eager, model = copy.deepcopy(case.model), quickly(case.model)
    memory.fit(model, "1GiB")
    assert_identical(outcome(case, model)[0], outcome(case, eager)[0])


def test_a_graph_can_be_retained():
    case = case_of(Net())
    eager, model = copy.deepcopy(case.model), quickly(case.model)
    memory.fit(model, "60%")
    for each in (model, eager) * 2:
        torch.manual_seed(0)
        loss = case.loss(each, 0)
        loss.backward(retain_graph=True)
        loss.backward()
    assert_close(*([p.grad for p in each.parameters()] for each in (model, eager)))


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_around_compiled_code_is_refused(is_reentrant):
    model = each_block(Net(1))
    model.forward = partial(checkpoint, model.blocks[0], use_reentrant=is_reentrant)
    memory.fit(model, "1GiB")
    with pytest.raises(RuntimeError, match="a checkpoint around compiled code"):
        model(torch.randn(8, 16, requires_grad=True))


def test_offloading(tmp_path):
    case = case_of(Net())
    check(case, quickly, offload=tmp_path)


def test_a_compiled_function_around_the_model():
    case = case_of(Net())
    eager, x = copy.deepcopy(case.model), torch.randn(2048, 16)

    def loss_of(model):
        return model(x).tanh().sum()

    expected = outcome(Case(eager, lambda model, _: loss_of(model)), eager)
    budget = profiled_peak(lambda: loss_of(eager).backward()) // 2
    plan, compiled = memory.fit(case.model, budget), quickly(loss_of)

    def loss(model, _):
        with plan.step():
            return compiled(model)

    stepped = Case(case.model, loss)
    for _ in range(3):
        assert_close(outcome(stepped, case.model), expected)
    assert profiled_peak(stepped.step) <= TOLERANCE * budget
    with pytest.raises(RuntimeError, match=r"inside `with plan\.step\(\):`"):
        compiled(case.model)


def test_earlier_graphs_and_other_budgets_do_not_interfere():
    def settings():
        config = torch._dynamo.config
        return compiling.stance(), config.get_config_copy(), autograd_config.get_config_copy()

    cases = [case_of(quickly(Net())) for _ in range(3)]
    for case in cases:
        case.step()
    plain, before = profiled_peak(cases[2].step), settings()
    budgets = [int(0.45 * plain), int(0.7 * plain)]
    plans = [memory.fit(case.model, budget) for case, budget in zip(cases, budgets, strict=False)]
    for case in 2 * cases:
        case.step()
    low, high, untouched = (profiled_peak(case.step) for case in cases)
    assert low <= TOLERANCE * budgets[0] < high <= TOLERANCE * budgets[1] < untouched == plain
    plans[0].remove()
    assert profiled_peak(cases[0].step) == plain
    assert settings() == before


def test_the_lowest_peak_is_reachable():
    case = case_of(quickly(Net()))
    memory.fit(case.model, "64KiB")
    with pytest.raises(memory.BudgetError, match=r"in blocks\.\*\.") as caught:
        case.step()
    assert compiling.stance() == ("default", None)
    memory.fit(case.model, caught.value.lowest)
    for _ in range(3):
        case.step()
    assert profiled_peak(case.step) <= TOLERANCE * caught.value.lowest


@pytest.mark.parametrize("prepare", [quickly, in_place])
def test_compiling_second_says_to_compile_first(prepare):
    case = case_of(Net(2))
    memory.fit(case.model, "auto")
    model = prepare(case.model)
    with pytest.raises(RuntimeError, match=r"Compile first, as in memory\.fit\(torch\.compile"):
        case.step(model)
    plan = memory.fit(model, "auto")
    case.step(model)
    assert "blocks.*.down" in plan.report()


def test_blocks_may_be_compiled_second():
    case = case_of(Net())
    plan = memory.fit(case.model, "50%")
    each_block(case.model)
    for _ in range(2):
        case.step()
    assert totals(plan)["recomputed"] != "-"


def test_a_model_that_is_compiled_in_place_can_be_copied_and_restored():
    model = in_place(Net(1))
    call, names = compiling.compiled_call(model), list(model.state_dict())
    plan = memory.fit(model, "50%")
    assert list(pickle.loads(pickle.dumps(model)).state_dict()) == names
    assert compiling.compiled_call(copy.deepcopy(model)) is None
    plan.remove()
    assert compiling.compiled_call(model) is call


def test_backends_that_generate_no_code_are_followed_op_by_op():
    check(case_of(Net()), partial(torch.compile, backend="aot_eager"))


def test_a_step_that_outgrows_its_plan_inside_compiled_code():
    class Growing(Net):
        copies = 1

        def forward(self, x):
            return self.blocks[-1](self.blocks[:-1](x.repeat(self.copies, 1)).relu_())

    model = Growing(4)
    model.blocks = nn.Sequential(*model.blocks)
    plain, x = copy.deepcopy(model), torch.randn(2048, 16)
    for block in model.blocks[:-1]:
        block.compile(backend="eager", dynamic=False)
    memory.fit(model, "20MiB")
    for number, copies in enumerate([1, 1, 4, 4]):
        model.copies = plain.copies = copies
        case = Case(model, lambda model, _: model(x).square().mean())
        assert_identical(outcome(case, model, number), outcome(case, plain, number))


def test_a_weight_that_is_written_between_two_products():
    first, second, x = nn.Linear(4, 4), nn.Linear(4, 4), torch.randn(3, 4)

    def function(x):
        early = first(x)
        second.weight.data.mul_(0.5)
        return early * second(x)

    def backend(graph, _):
        names = [name_of(node) for piece in cut(graph) for node in piece.graph.graph.nodes]
        assert [name for name in names if name in ("linear", "mul_")] == [
            "linear",
            "mul_",
            "linear",
        ]
        return graph.forward

    assert_close(torch.compile(function, backend=backend)(x), first(x) * second(x))


def test_a_backward_inside_compiled_code_is_refused():
    model = Net(1)
    plan = memory.fit(model, "100%")
    step = torch.compile(lambda x: model(x).sum().backward(), backend="eager")
    with pytest.raises(RuntimeError, match=r"call backward\(\) outside"), plan.step():
        step(torch.randn(8, 16))
    assert compiling.stance() == ("default", None)


def test_steps_on_two_threads_may_end_in_any_order():
    undos = [Undo(), Undo()]
    for undo in undos:
        Compilation(False, ()).start(undo)
    undos[0].run()
    assert compiling.stance()[1] is not None
    undos[1].run()
    assert compiling.stance() == ("default", None)


def test_refusals():
    def own(graph, inputs):
        return graph.forward

    with pytest.raises(RuntimeError, match="the backend 'own'"):
        memory.fit(torch.compile(Net(1), backend=own), "50%")
    with pytest.raises(RuntimeError, match="CUDA graphs"):
        memory.fit(torch.compile(Net(1), options={"triton.cudagraphs": True}), "50%")
    with pytest.raises(RuntimeError, match="cannot use compress= with"):
        memory.fit(quickly(Net(1)), "50%", compress=8)
    case = case_of(Net(1))
    with (
        pytest.raises(RuntimeError, match="cannot use compress= with"),
        memory.fit(case.model, "1GiB", compress=8).step(),
    ):
        quickly(lambda x: x.sin())(case.loss(case.model, 0))
    case = case_of(quickly(Net(1)))
    memory.fit(case.model, "1GiB")
    with (
        pytest.raises(RuntimeError, match="set_stance"),
        torch.compiler.set_stance("eager_on_recompile"),
    ):
        case.step()


@pytest.mark.parametrize("writes_to_a_view", [False, True])
def test_images_are_channels_last_only_where_the_program_cannot_tell(writes_to_a_view):
    first, second = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 1)
    x, strides = torch.randn(2, 3, 6, 6), []

    def function(x):
        image = first(x).relu_()
        if writes_to_a_view:
            image.view(2, -1)[:, :5] = 7
        image = second(image) + image
        return image, image.view(2, -1).cumsum(1)

    def backend(graph, _):
        use_channels_last(graph.graph)
        graph.recompile()
        interpreter = torch.fx.Interpreter(graph, garbage_collect_values=False)

        def run(*inputs):
            results = interpreter.run(*inputs)
            strides.extend(v.stride(1) for n, v in interpreter.env.items() if n.target is F.conv2d)
            return results

        return run

    actual = torch.compile(function, backend=backend)(x)
    torch.testing.assert_close(actual, function(x), check_stride=True)
    assert strides == ([16, 16] if writes_to_a_view else [1, 1])


def pieces_of(function, *inputs):
    """The names of each piece's calls. The pieces must give what the function does."""
    found = []

    def backend(graph, _):
        pieces = cut(graph)
        found.extend(
            " ".join(getattr(n.target, "__name__", n.target) for n in nodes if "call" in n.op)
            for nodes in (piece.graph.graph.nodes for piece in pieces)
        )

        def run(*given):
            values = dict(zip(graph.graph.find_nodes(op="placeholder"), given, strict=True))
            for piece in pieces:
                results = piece.graph(*(values[node] for node in piece.inputs))
                values |= zip(piece.outputs, results, strict=True)
            return [values[node] for node in graph.graph.output_node().args[0]]

        return run

    assert_identical(torch.compile(function, backend=backend)(*inputs), function(*inputs))
    return found


def test_where_a_graph_is_cut():
    x, (a, b, c) = torch.randn(4, 8), (nn.Linear(8, 8) for _ in range(3))

    def gated(x):
        return (x + c(a(x).sigmoid() * b(x))).tanh()

    def changed(x):
        return b(a(x).relu_().sin())

    def transformed(x):
        return c(torch.vmap(lambda row: b(a(row).sin()))(x))

    assert pieces_of(gated, x) == ["linear linear", "sigmoid mul linear add", "tanh"]
    assert pieces_of(changed, x) == ["linear relu_", "sin linear"]
    assert [piece.count("linear") for piece in pieces_of(transformed, x)] == [2, 1]
