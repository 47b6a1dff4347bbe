"""The modes and hooks through which a step sees the program."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from scrimp.memory._fit import _private
from scrimp.memory._fit._handles import Kept, unpack
from scrimp.memory._fit._step import Step
from scrimp.memory._fit._traits import KNOWN, learn
from scrimp.memory._tolerance import CallWatch, Tolerance, tolerance

_BACKWARDS = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_DEEPEST_NESTING = 4


class _TapeMode(_private.LeanMode):
    step: Step | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        traits, step, kwargs = KNOWN.get(id(func)) or learn(func), self.step, kwargs or {}
        if step is None:
            return traits.call(*args, **kwargs)
        # In inference mode, ops such as reshape arrive whole, and may copy.
        if traits.is_view and not torch.is_inference_mode_enabled():
            if torch.is_grad_enabled() and isinstance(args[0].grad_fn, _private.CustomNode):
                step.see_view(args[0])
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
        self._mode, self._is_listening = _TapeMode(), False
        self._calls = CallWatch() if is_lossy else None
        self._tolerance = self._judge if is_lossy else None
        self._expected: Iterator[int] | None = None
        self._on_surprise: Callable[[int], None] | None = None
        self._compared = 0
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
        return self._mode.step is not None or self._expected is not None

    def record(self, step: Step) -> None:
        self._mode.step, self._expected = step, None
        if not self._is_listening:
            self._mode.__enter__()
            self._is_listening = True

    def compare(self, counts: list[int], on_surprise: Callable[[int], None]) -> None:
        """Keeps no tape for as long as the saved tensors have these element counts."""
        self._expected, self._on_surprise, self._compared = iter(counts), on_surprise, 0

    def stop(self) -> Step | None:
        """A mode that stayed on would change the bits of some backward formulas."""
        step, self._mode.step = self._mode.step, None
        self._expected = self._on_surprise = None
        if self._is_listening:
            self._is_listening = False
            _private.leave_mode(self._mode)
        return step

    def close(self) -> Step | None:
        step = self.stop()
        self._entered.close()
        return step

    def _pack(self, tensor: Tensor) -> Kept:
        if self._expected is not None:
            if next(self._expected, None) == tensor.numel():
                self._compared += 1
                return Kept(tensor)
            assert self._on_surprise is not None
            self._on_surprise(self._compared)
        step = self._mode.step
        return Kept(tensor) if step is None else step.pack(tensor, self._tolerance)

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
