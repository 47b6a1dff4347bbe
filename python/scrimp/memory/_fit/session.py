"""The hooks and modes through which a step sees the program, and the time for which they are on."""

import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from scrimp import _torch_private
from scrimp._tape import Handle
from scrimp._torch_private import recording as _private
from scrimp._torch_private.compiling import compiled_frame
from scrimp.memory._fit.fsdp import UnitWatch
from scrimp.memory._fit.models import tensors_in
from scrimp.memory._profile.ops import KNOWN, Traits, traits_of
from scrimp.memory._saved.guards import Kept
from scrimp.memory._saved.hooks import SavedTensorHooks, exclusive_hooks
from scrimp.memory._saved.tolerance import CallWatch
from scrimp.memory._saved.transforms import TransformWatch
from scrimp.memory._saved.undo import Undo

_BACKWARDS = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
# Autograd makes such a view of an input that a custom function returns.
_VIEW = torch.ops.aten.view.default
# One of these two comes just before NumPy, or DLPack, gets a tensor's memory.
_DETACH, _IS_PINNED = torch.ops.aten.detach.default, torch.ops.aten.is_pinned.default
_RECORD_STREAM = torch.ops.aten.record_stream.default
_SYS = vars(sys)  # Quicker than `getattr` for a name that is mostly missing.


class Listener(Protocol):
    """What a recorder needs of a `Step`."""

    units: UnitWatch | None

    @property
    def has_saved(self) -> bool: ...
    def run(self, traits: Traits, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...
    def see_view(self, tensor: Tensor, *, is_returned: bool) -> None: ...
    def see_alias(self, tensor: Tensor) -> None: ...
    def stop_watching(self, tensor: Tensor) -> None: ...
    def pack(self, tensor: Tensor, judge: Any) -> Kept | Handle: ...
    def finish(self, outputs: Sequence[Tensor]) -> None: ...
    def abandon(self) -> None: ...


class SizeCheck:
    """Follows a step that keeps no tape, while it saves no more than an earlier one did."""

    def __init__(
        self,
        counts: Sequence[int],
        late_step: Callable[[int, int], Listener],
        keep: Callable[[Tensor, int], Kept] | None,
    ) -> None:
        """`late_step` makes a step for the rest, given the saves that matched and others' bytes.

        `keep` holds a tensor that has passed, given its position.
        """
        self._counts, self._late_step, self._keep = counts, late_step, keep
        self._matched = self._unexpected_bytes = 0
        self._failed_at: int | None = None

    def passes(self, tensor: Tensor) -> bool:
        if self._failed_at is None:
            if self._matched < len(self._counts) and tensor.numel() <= self._counts[self._matched]:
                self._matched += 1
                return True
            self._failed_at = _private.next_sequence_number()
        self._unexpected_bytes += 0 if tensor.is_leaf else tensor.numel() * tensor.itemsize
        return False

    def kept(self, tensor: Tensor) -> Kept:
        """For the tensor that has just passed."""
        return self._keep(tensor, self._matched - 1) if self._keep else Kept(tensor)

    def successor(self) -> Listener | None:
        """A tape starts at the node after a failure. Any sooner, it would see inside a kernel."""
        if self._failed_at is None or _private.next_sequence_number() <= self._failed_at:
            return None
        return self._late_step(self._matched, self._unexpected_bytes)


class _OpMode(_private.LeanMode):
    """Hands each op that makes or changes a value to the recorder's step."""

    def __init__(self, recorder: "Recorder") -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._recorder = recorder

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        traits, kwargs = KNOWN.get(id(func)) or traits_of(func), kwargs or {}
        if (step := self._recorder.step or self._recorder.late_step()) is None:
            return traits.call(*args, **kwargs)
        # In inference mode, ops such as reshape arrive whole, and may copy.
        if traits.is_view and not torch.is_inference_mode_enabled():
            if func is _DETACH or func is _IS_PINNED:
                step.see_alias(args[0])
            elif func is _RECORD_STREAM:
                # CUDA's allocator ignores this call for a storage that is marked copy-on-write.
                step.stop_watching(args[0])
            elif not _private.is_forward_ad_enabled():
                if func is _VIEW and args[0].shape == tuple(args[1]):
                    step.see_view(args[0], is_returned=True)
            elif torch.is_grad_enabled() and isinstance(args[0].grad_fn, _private.CustomNode):
                step.see_view(args[0], is_returned=False)
            return traits.call(*args, **kwargs)
        if step.units is not None and step.units.is_fsdps_own(args, kwargs):
            return traits.call(*args, **kwargs)
        try:
            return step.run(traits, args, kwargs)
        except KeyboardInterrupt:
            # torch calls no forward hook after one, so the mode stays on a little longer.
            self._recorder.abandon_step()
            raise


class Recorder(SavedTensorHooks):
    """Routes ops and saved tensors to a step, or saved tensors alone to a size check.

    It has at most one of the two, from `record` or `check` until `stop`. Its dispatch mode is on
    only while it has a step, or a check that has failed.
    """

    def __init__(self, is_lossy: bool) -> None:
        super().__init__()
        self.step: Listener | None = None
        self._check: SizeCheck | None = None
        self._mode: _OpMode | None = None
        self._calls = CallWatch() if is_lossy else None
        self._undo = Undo()
        self._last_error: object = _SYS.get("last_value")

    def open(self, owner: object) -> None:
        self._undo.add(self.stop)
        self._undo.add(self.abandon_step)
        self.install(self._undo, owner)

    def prepare(self, undo: Undo, transforms: TransformWatch) -> None:
        if self._calls is not None:
            self._calls.install(undo)

    @property
    def is_busy(self) -> bool:
        return self.step is not None or self._check is not None

    def record(self, step: Listener) -> None:
        self.step, self._check = step, None
        self._listen()

    def check(self, check: SizeCheck) -> None:
        self._check = check

    def stop(self) -> Listener | None:
        """A mode that stayed on would change the bits of some backward formulas."""
        if self._mode is not None:
            _private.leave_mode(self._mode)
        step = self.step
        self.step = self._check = self._mode = None
        return step

    def put_off_closing(self) -> bool:
        """Inside an op, torch has set the mode aside, so the next saved tensor has to close it."""
        is_inside_op = self._mode is not None and self._mode not in _private.dispatch_modes()
        if is_inside_op:
            self._last_error = object()
        return is_inside_op

    def late_step(self) -> Listener | None:
        """Starts the step that takes over from a failed check, if its time has come."""
        if self._mode and self._check and (step := self._check.successor()):
            self.record(step)
        return self.step

    def abandon_step(self) -> None:
        if self.step is not None:
            self.step.abandon()
        self.step = None

    def close(self) -> None:
        """Gives up a step that has not finished, and takes the hooks off for good."""
        self._undo.run()

    def pack(self, tensor: Tensor) -> Kept | Handle:
        if _SYS.get("last_value") is not self._last_error:
            # An interactive shell keeps its latest exception, and with it an interrupted call.
            self._last_error = _SYS.get("last_value")
            Session.current()
        if (step := self.step or self.late_step()) is not None:
            try:
                return step.pack(tensor, self._calls and self._calls.tolerance)
            except KeyboardInterrupt:
                self.abandon_step()
                raise
        if self._check:
            if self._check.passes(tensor):
                return self._check.kept(tensor)
            # A compiled call restores the dispatch keys as it returns, which would mute the mode.
            if compiled_frame() is None:
                self._listen()
        return Kept(tensor)

    def _listen(self) -> None:
        if self._mode is None:
            self._mode = _OpMode(self)
            _private.enter_mode(self._mode)


HOOKS = _OpMode.__torch_dispatch__, Recorder.pack
"""What torch calls from inside the program's ops."""


def foreign_pack_hook() -> object:
    """The innermost hook on saved tensors, if it is not a recorder's: a checkpoint's, mostly."""
    hook = _private.innermost_pack_hook()
    return None if isinstance(getattr(hook, "__self__", None), Recorder) else hook or None


class _BackwardCatcher(TorchFunctionMode):
    """Tells when a backward is about to start, which no hook does."""

    def __init__(self, on_backward: Callable[[list[Tensor]], None]) -> None:
        self._on_backward = on_backward

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(func is backward for backward in _BACKWARDS):
            if torch.compiler.is_compiling():
                # The compiler would swallow an error in what it traces, so this steps out of that.
                torch.compiler.disable(_refuse_compiled_backward)()
            self._on_backward(list(tensors_in(args[0])))
        return func(*args, **(kwargs or {}))


def _refuse_compiled_backward() -> None:
    raise RuntimeError(
        "memory.fit cannot end a step inside compiled code. Have the compiled function return the "
        "loss, and call backward() outside it"
    )


class _Thread(threading.local):
    session: "Session | None" = None


thread = _Thread()


class _Call:
    """Stands for a running call of the model, and tells when its frame is gone.

    torch calls no forward hook after a KeyboardInterrupt. The frame goes once that is handled.
    """

    class _Marker:
        """Lives among the frame's locals."""

    def __init__(self, frame: FrameType, on_gone: Callable[[], object]) -> None:
        marker = frame.f_locals["scrimp's marker"] = self._Marker()
        self._marker, self._frame = weakref.ref(marker, lambda _: on_gone()), id(frame)

    def is_frame(self, frame: FrameType | None) -> bool:
        return id(frame) == self._frame and self._marker() is not None


class Session:
    """One call of the model, or one `Plan.step` block, which may hold several steps.

    It owns a recorder, and decides when each step starts and finishes. A thread has one session at
    most. That is opened by `block` and ends with the block, or else lasts from `enter_model` to
    `leave_model`.
    """

    def __init__(
        self,
        owner: object,
        start: Callable[[Recorder, object], None],
        prepare: Callable[[Undo], None],
        is_lossy: bool,
    ) -> None:
        """`start` sets a recorder going on a step with the given inputs.

        `prepare` turns on whatever else has to be on for as long as the session is open.
        """
        self._prepare = prepare
        self.owner, self._start, self._recorder = owner, start, Recorder(is_lossy)
        self._call: _Call | None = None
        self._handled: BaseException | None = None
        self._catcher: Any = None
        self._is_catcher_paused = self._has_called_model = False
        self._undo = Undo()

    @property
    def is_block(self) -> bool:
        return self._catcher is not None

    @staticmethod
    def current() -> "Session | None":
        """First closes one whose call of the model has been interrupted."""
        session = thread.session
        if session is None or session.is_block:
            return session
        is_running = session._call and any(map(session._call.is_frame, _frames()))
        if not (is_running or session._recorder.put_off_closing()):
            session._undo.run()
        return thread.session

    def _open(self) -> None:
        self._undo.add(self._forget)
        thread.session = self
        exclusive_hooks(self._undo, "memory.fit", Session.current)
        self._prepare(self._undo)
        self._undo.add(self._recorder.close)
        self._recorder.open(self.owner)

    def _forget(self) -> None:
        thread.session = self._call = self._handled = None

    @contextmanager
    def block(self) -> Iterator[None]:
        """Makes each step last beyond the model's call, until a backward or the block's end."""
        self._catcher = _BackwardCatcher(self._on_backward)
        try:
            try:
                self._open()
                self._undo.add(_private.leave_function_mode, self._catcher)
                self._catcher.__enter__()
                if torch.is_grad_enabled():
                    self._start(self._recorder, None)
                yield
                _private.leave_function_mode(self._catcher)
                self._finish([])
            finally:
                self._undo.run()
        finally:
            self._undo.run()  # The first call may have been interrupted as it began.

    def enter_model(self, inputs: object) -> None:
        is_rerun = self.is_block and _torch_private.backward_number() >= 0
        if self._call is not None or is_rerun:
            return  # The model is calling itself, or a checkpoint is running it again.
        frame = _module_call()
        assert frame is not None
        self._call, self._handled = _Call(frame, Session.current), sys.exc_info()[1]
        if not self.is_block:
            self._open()
        step = self._recorder.step
        is_under_way = self._has_called_model or (step is not None and step.has_saved)
        if not (is_under_way and self._recorder.is_busy):
            # A block's step starts over at the model's call, whose inputs choose its schedule.
            self._recorder.abandon_step()
            self._recorder.stop()
            self._start(self._recorder, inputs)
        self._has_called_model = True
        # A function mode slows every op, and the model's own backwards do not end the step.
        innermost = _private.innermost_function_mode()
        self._is_catcher_paused = innermost is not None and innermost is self._catcher
        if self._is_catcher_paused:
            _private.leave_function_mode(self._catcher)

    def leave_model(self, output: object) -> None:
        if self._call is None or not self._call.is_frame(_module_call()):
            return
        if self.is_block:
            self._call = None
            if self._is_catcher_paused:
                self._catcher.__enter__()
            return
        try:
            if sys.exc_info()[1] is self._handled:
                self._finish(list(tensors_in(output)))
        finally:
            self._undo.run()

    def _on_backward(self, roots: list[Tensor]) -> None:
        if self._call is None:
            self._finish(roots)

    def _finish(self, outputs: list[Tensor]) -> None:
        if (step := self._recorder.stop()) is not None:
            step.finish(outputs)


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _module_call() -> FrameType | None:
    """The innermost frame that lasts for the whole of a module's call, hooks included."""
    return next(filter(_private.is_module_call, _frames()), None)
