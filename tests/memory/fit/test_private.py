"""Each private name of torch's that `fit` reads has to go on meaning the same."""

import sys

import pytest
import torch
from torch import nn
from torch.overrides import BaseTorchFunctionMode

from scrimp._torch_private import compiling
from scrimp._torch_private import recording as _private


class Counting(_private.LeanMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += 1
        return _private.kernel(func)(*args, **kwargs)


def test_modes():
    x, outer = torch.ones(2), Counting()
    _private.enter_mode(outer)
    with Counting() as inner:
        x.neg()
        with _private.without_dispatch_modes():
            x.neg()
        _private.leave_mode(outer)
        x.neg()
    assert (outer.count, inner.count) == (1, 2)
    assert not hasattr(Counting.__torch_dispatch__, "__wrapped__")
    assert _private.innermost_function_mode() is None
    with BaseTorchFunctionMode() as mode:
        assert _private.innermost_function_mode() is mode
    with torch.autocast("cpu"), _private.without_autocast():
        assert (x[None] @ x[:, None]).dtype == torch.float32


def test_what_a_custom_node_has_packed():
    class Saving(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x, None)
            return x.neg()

    x, handle = torch.ones(2, requires_grad=True), object()
    with torch.autograd.graph.saved_tensors_hooks(lambda _: handle, lambda _: x):
        custom, builtin = Saving.apply(x), x.sin()
    assert handle in _private.packed_by(custom.grad_fn)
    assert _private.packed_by(builtin.grad_fn) == []


def test_the_grad_mode_is_set_without_a_context():
    with torch.enable_grad():
        _private.set_grad_enabled(False)
        assert not torch.is_grad_enabled()


def test_hooks_and_schemas():
    assert not _private.innermost_pack_hook()
    with torch.autograd.graph.saved_tensors_hooks(id, print):
        assert _private.innermost_pack_hook() is id
    assert _private.schema(torch.ops.aten.relu_.default).arguments[0].alias_info.is_write


def test_storages():
    x = torch.zeros(4)
    assert _private.storage_identity(x) == _private.storage_identity(x[1:])
    assert _private.storage_identity(x) != _private.storage_identity(x.clone())
    storage, address = x.untyped_storage(), x.data_ptr()
    _private.mark_untouched(x)
    assert _private.storage_address(x[1:]) == address and _private.is_untouched(x[1:])
    assert _private.base_or_none(x[1:]) is x and _private.base_or_none(x) is None
    assert x.data_ptr() == address and not _private.is_untouched(x)
    assert not _private.is_only_holder(storage)
    del x
    assert _private.is_only_holder(storage)
    assert _private.sparse_bytes(torch.eye(3).to_sparse()) == 3 * (2 * 8 + 4)
    assert _private.has_python_dispatch(
        torch.nested.nested_tensor([torch.ones(1)], layout=torch.jagged)
    )
    assert not _private.has_python_dispatch(torch.ones(1))


def test_hooks_on_a_finished_gradient():
    leaf = torch.ones(1, requires_grad=True)
    assert not _private.has_accumulate_hooks(leaf)
    with leaf.register_post_accumulate_grad_hook(lambda _: None):
        assert _private.has_accumulate_hooks(leaf)
    assert not _private.has_accumulate_hooks(leaf)


def test_nodes():
    seen = {}

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen["forward AD"] = _private.is_forward_ad_enabled()
            return x.double()

        @staticmethod
        def backward(ctx, gradient):
            seen.update(node=_private.running_node(), keeps=_private.backward_keeps_graph())
            return gradient

    number = _private.next_sequence_number()
    y = Probe.apply(torch.ones(3, requires_grad=True))
    assert isinstance(y.grad_fn, _private.CustomNode) and _private.is_forward_ad_enabled()
    assert _private.sequence_number(y.grad_fn) == number == _private.next_sequence_number() - 1
    [metadata] = _private.gradient_metadata(y.grad_fn)
    assert (list(metadata.shape), metadata.dtype, metadata.device) == ([3], y.dtype, y.device)
    assert not metadata.is_nested_tensor
    for keeps in (True, False):
        y.sum().backward(retain_graph=keeps)
        assert seen == {"forward AD": False, "node": y.grad_fn, "keeps": keeps}


def test_modules():
    module, frames = nn.Identity(), []
    module.register_forward_hook(lambda *_: frames.extend(map(sys._getframe, range(4))))
    module(1)
    assert sum(map(_private.is_module_call, frames)) == 1
    assert compiling.request_of(module) is None
    wrapper = torch.compile(module, options={"max_autotune": True})
    assert compiling.request_of(wrapper) == ("inductor", {"max_autotune": True})
    assert compiling.original(wrapper) is module
    assert compiling.request_of(torch.compiler.disable(module)) is None
    module.compile(backend="eager")
    assert compiling.request_of(module) == ("eager", {})


def test_counting_allocations():
    assert not _private.is_profiling()
    _private.start_counting_allocations()
    assert _private.is_profiling()
    torch.empty(1000, dtype=torch.uint8)
    assert _private.stop_counting_allocations() == [1000, -1000]
    with torch.profiler.profile():
        assert _private.is_profiling()


def test_hooks_and_modes_come_off_from_under_others():
    _private.push_saved_hooks([(id, print), (repr, print)])
    for _ in range(2):
        _private.remove_saved_hooks(id)
    assert _private.lift_saved_hooks() == [(repr, print)] and not _private.innermost_pack_hook()
    outer = BaseTorchFunctionMode().__enter__()
    with BaseTorchFunctionMode() as inner:
        for _ in range(2):
            _private.leave_function_mode(outer)
        assert _private.innermost_function_mode() is inner
    assert _private.innermost_function_mode() is None
    with Counting() as mode:
        assert _private.dispatch_modes() == [mode]


def test_global_module_hooks_and_buffers():
    def hook(*_):
        calls.append(1)

    calls, module = [], nn.BatchNorm1d(1).eval()
    nn.modules.module.register_module_forward_pre_hook(hook)
    nn.modules.module.register_module_forward_hook(hook, always_call=True)
    for _ in range(2):
        module(torch.ones(1, 1))
        _private.remove_global_module_hook(hook)
    assert calls == [1, 1]
    assert _private.buffers_of(module)["running_var"] is module.running_var


def test_transforms():
    def look(x):
        codes = [sys._getframe(depth).f_code for depth in range(4)]
        seen.extend([_private.is_transform_wrapper(x), _private.TRANSFORM_CODE in codes])
        return x

    seen, x = [], torch.ones(())
    torch.func.grad(look)(x)
    assert seen == [True, True] and not _private.is_transform_wrapper(x)
    with pytest.raises(RuntimeError) as raised, torch.autograd.graph.saved_tensors_hooks(id, id):
        torch.func.grad(look)(x)
    assert _private.is_refusal_of_hooks(raised.value)
    assert _private.is_efficient_zero(torch._efficientzerotensor(2))
    assert not _private.is_efficient_zero(torch.zeros(2))


def test_a_callback_runs_as_the_backward_ends():
    x, seen = torch.ones((), requires_grad=True), []
    x.register_hook(lambda _: _private.after_this_backward(lambda: seen.append(x.grad)))
    x.backward()
    assert seen == [1]
