"""The modes and hooks through which a step sees the program."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from scrimp._torch_private import recording as _private
from scrimp.memory._fit._step import Step
from scrimp.memory._fit._traits import KNOWN, learn
from scrimp.memory._saved import Kept, unpack
from scrimp.memory._tolerance import CallWatch, Tolerance, tolerance

_BACKWARDS = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
# Autograd makes such a view of an input that a custom function returns.
_VIEW = torch.ops.aten.view.default
_DEEPEST_NESTING = 4
_CALLED = "a function that the step calls"

LateStep = Callable[[int, int], Step]
"""Makes a step for the rest of a forward, given the saves that matched and the bytes of others."""


def refuse_compilation(where: str) -> NoReturn:
    raise RuntimeError(
        f"memory.fit cannot work under torch.compile, which hides the ops of {where}. Call it "
        "uncompiled, or remove() the plan and set torch.compile's activation_memory_budget"
    )


def refuse_tracing(where: str) -> None:
    """The compiler would swallow an error in what it traces, so this steps out of that."""
    torch.compiler.disable(refuse_compilation)(where)


class _TapeMode(_private.LeanMode):
    step: Step | None = None
    wake: Callable[[], None] | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            refuse_tracing(_CALLED)
        if self.wake is not None:
            self.wake()
        traits, step, kwargs = KNOWN.get(id(func)) or learn(func), self.step, kwargs or {}
        if step is None:
            return traits.call(*args, **kwargs)
        # In inference mode, ops such as reshape arrive whole, and may copy.
        if traits.is_view and not torch.is_inference_mode_enabled():
            if not _private.is_forward_ad_enabled():
                if func is _VIEW and args[0].shape == tuple(args[1]):
                    step.see_view(args[0], is_returned=True)
            elif torch.is_grad_enabled() and isinstance(args[0].grad_fn, _private.CustomNode):
                step.see_view(args[0], is_returned=False)
            return traits.call(*args, **kwargs)
        try:
            return step.run(traits, args, kwargs)
        except KeyboardInterrupt:
            # torch calls no forward hook after one, so this mode stays on until the next step.
            step.abandon()
            self.step = None
            raise


class BackwardCatcher(TorchFunctionMode):
    """Tells when a backward is about to start, which no hook does."""

    def __init__(self, on_backward: Callable[[list[Tensor]], None]) -> None:
        self._on_backward = on_backward

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(func is backward for backward in _BACKWARDS):
            self._on_backward(list(tensors_in(args[0])))
        return func(*args, **(kwargs or {}))


class Recorder:
    """Routes ops and saved tensors to a step, or only compares the saves with an earlier step's."""

    def __init__(self, is_lossy: bool) -> None:
        self._mode, self._is_listening = _TapeMode(), False  # type: ignore[no-untyped-call]
        self._calls = CallWatch() if is_lossy else None
        self._expected: list[int] = []
        self._late_step: LateStep | None = None
        self._matched = self._unexpected_bytes = self._surprised_at = 0
        self.hook = self._pack
        self._entered = ExitStack()
        self._entered.enter_context(torch.autograd.graph.saved_tensors_hooks(self.hook, unpack))
        if self._calls is not None:
            self._entered.enter_context(self._calls)

    @property
    def step(self) -> Step | None:
        return self._mode.step

    @property
    def is_busy(self) -> bool:
        return self._mode.step is not None or self._late_step is not None

    def record(self, step: Step | None) -> None:
        self._mode.step = step
        if not self._is_listening:
            self._mode.__enter__()  # type: ignore[no-untyped-call]
            self._is_listening = True

    def compare(self, counts: list[int], late_step: LateStep) -> None:
        """Keeps no tape for as long as the saved tensors have at most these element counts."""
        self._expected, self._late_step = counts, late_step
        self._matched = self._unexpected_bytes = 0

    def stop(self) -> Step | None:
        """A mode that stayed on would change the bits of some backward formulas."""
        step, self._mode.step = self._mode.step, None
        self._late_step = self._mode.wake = None
        if self._is_listening:
            self._is_listening = False
            _private.leave_mode(self._mode)
        return step

    def close(self) -> Step | None:
        step = self.stop()
        self._entered.close()
        return step

    def _pack(self, tensor: Tensor) -> Kept:
        if torch.compiler.is_compiling():
            refuse_tracing(_CALLED)
        if self._late_step is not None:
            if self._is_listening:
                self._wake()
            elif (
                self._matched < len(self._expected)
                and tensor.numel() <= self._expected[self._matched]
            ):
                self._matched += 1
                return Kept(tensor)
            else:
                self._surprised_at, self._mode.wake = _private.next_sequence_number(), self._wake
                self.record(None)
        step = self._mode.step
        if step is None:
            self._unexpected_bytes += 0 if tensor.is_leaf else tensor.numel() * tensor.itemsize
            return Kept(tensor)
        return step.pack(tensor, self._judge if self._calls else None)

    def _wake(self) -> None:
        """Starts a tape at the node after a surprise. Any sooner, it would see inside a kernel."""
        if self._late_step is not None and _private.next_sequence_number() > self._surprised_at:
            self._mode.step = self._late_step(self._matched, self._unexpected_bytes)
            self._late_step = self._mode.wake = None

    def _judge(self, tensor: Tensor) -> Tolerance:
        assert self._calls is not None
        return tolerance(tensor, self._calls.call)


def leaves_of(value: object, depth: int = _DEEPEST_NESTING) -> Iterator[object]:
    if isinstance(value, Tensor) or not depth:
        yield value
        return
    if isinstance(value, Mapping):
        items: Any = value.values()
    elif isinstance(value, list | tuple):
        items = value
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        items = (getattr(value, field.name, None) for field in dataclasses.fields(value))
    else:
        yield value
        return
    for item in items:
        yield from leaves_of(item, depth - 1)


def tensors_in(value: object) -> Iterator[Tensor]:
    return (leaf for leaf in leaves_of(value) if isinstance(leaf, Tensor))
