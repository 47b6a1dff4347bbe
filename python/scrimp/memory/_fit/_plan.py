"""`fit`, and the plan that it attaches to a model."""

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from os import PathLike
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from scrimp import _torch_private
from scrimp._planner import Effort
from scrimp._swap.port import Place
from scrimp.memory._fit import _models, _private, _report
from scrimp.memory._fit._budget import Limit, free_memory, parse_budget
from scrimp.memory._fit._costs import Costs, import_meta_kernels
from scrimp.memory._fit._course import Course
from scrimp.memory._fit._kinds import Kind, Kinds
from scrimp.memory._fit._recorder import BackwardCatcher, Recorder, tensors_in
from scrimp.memory._fit._stash import Stasher
from scrimp.memory._fit._step import Step
from scrimp.memory._fit._trace import Setting, Situation, Trace
from scrimp.memory._turns import require_free

_plans: weakref.WeakKeyDictionary[nn.Module, weakref.ref["Plan"]] = weakref.WeakKeyDictionary()


def fit(
    model: nn.Module,
    budget: int | float | str,
    *,
    offload: Place | None = None,
    compress: int | Mapping[str, float] | None = None,
) -> "Plan":
    """Makes every forward and backward of `model` stay within `budget`, as fast as it can.

    Each tensor that autograd saves is kept, recomputed or packed, by its measured cost. Gradients,
    running statistics and random numbers stay exactly those of a plain run, unless `compress` is
    given. A second call on the same model replaces the first.

    Args:
        model: any eager module, which is not changed but for two hooks.
        budget: what one forward and backward may allocate on the device, new gradients included,
            above what was live when the forward began. Bytes, text such as "2GiB" or "1.5 GB", a
            share of the unplanned peak such as "40%", or "auto" for what the device has free.
        offload: lets tensors be swapped, to "cpu" for pinned host memory or to a directory.
        compress: lets tensors be stored with loss, in 2, 4 or 8 bits or within
            `{"error_bound": ...}`.

    Raises:
        BudgetError: from the forward or the backward, if no plan can meet the budget.
    """
    return Plan(model, budget, offload=offload, compress=compress)


@dataclass
class _Session:
    """The time during which a plan's hooks are on, in one thread."""

    plan: "Plan"
    recorder: Recorder
    frame: FrameType | None = None
    """The call of the model that is under way."""
    catcher: BackwardCatcher | None = None
    """Set inside `Plan.step`."""
    is_catcher_paused: bool = False
    has_called_model: bool = False
    handled: BaseException | None = None
    """The exception that the caller was already handling."""
    kind: Kind | None = None
    limit: Limit = Limit()
    was_foreseen: bool = False


class _Thread(threading.local):
    session: _Session | None = None


_thread = _Thread()


class _Hook:
    """A copy of the model, such as a moving average, gets a hook that does nothing."""

    def __init__(self, act: Callable[..., None] | None = None) -> None:
        self._act = act

    def __call__(self, *arguments: Any) -> None:
        if self._act is not None and (torch.is_grad_enabled() or _thread.session is not None):
            if torch.compiler.is_compiling():
                torch.compiler.disable(_models.refuse_compilation)("the model")
            self._act(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()


class Plan:
    """A budget that is in force on a model. `fit` makes one."""

    def __init__(
        self,
        model: nn.Module,
        budget: int | float | str,
        *,
        offload: Place | None = None,
        compress: int | Mapping[str, float] | None = None,
        effort: Effort = Effort.GENETIC,
    ) -> None:
        model = _models.unwrapped(model)
        _models.require_supported(model)
        self._limit, self._effort = parse_budget(budget), effort
        self._stasher, self._kinds = Stasher(offload, compress), Kinds()
        self._model, self._params = weakref.ref(model), list(model.parameters())
        self._setting: Setting | None = None
        self._latest: tuple[Kind, Limit, Situation] | None = None
        import_meta_kernels()
        if not any(param.is_meta for param in self._params):
            self._survey(model, ())
        if model in _plans and (earlier := _plans[model]()) is not None:
            earlier.remove()
        _plans[model] = weakref.ref(self)
        self._hooks = [
            model.register_forward_pre_hook(_Hook(self._enter), prepend=True, with_kwargs=True),
            model.register_forward_hook(_Hook(self._leave), always_call=True),
        ]

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Brings what follows the model's call, such as its loss, into the budget.

        That lasts until a backward, which may be inside the block or after it. A later call of the
        model in the same block starts another step.
        """
        model = self._model()
        if not self._hooks or model is None:
            raise RuntimeError("this plan has been removed; call memory.fit again")
        if _current_session() is not None:
            raise RuntimeError(
                "plan.step() cannot be used inside another step, or inside a forward"
            )
        session = _Session(self, Recorder(self._stasher.precision is not None))
        session.catcher = BackwardCatcher(partial(self._on_backward, session))
        _thread.session = session
        try:
            with session.catcher:
                if torch.is_grad_enabled():
                    self._start(session, model, None)
                try:
                    yield
                finally:
                    _resume_catcher(session)
            self._finish(session, [])
        finally:
            _close(session)

    def report(self) -> str:
        """A table of what is kept, recomputed and stored, by module, with the predicted peak and time.

        It describes the latest kind of step, as its next one will run.
        """
        course = self._latest_course()
        return _report.NOTHING_YET if course is None else _report.table(course)

    def plot(self, path: str | PathLike[str]) -> None:
        """Draws the predicted memory over the step, in an image file. It needs matplotlib."""
        if (course := self._latest_course()) is None:
            raise RuntimeError(_report.NOTHING_YET)
        _report.plot(course, path)

    def remove(self) -> None:
        """Leaves the model as it was. A backward that is still to come keeps to its budget."""
        for hook in self._hooks:
            hook.remove()
        self._hooks = []
        _current_session()

    def _latest_course(self) -> Course | None:
        if self._latest is None:
            return None
        kind, limit, situation = self._latest
        trace = kind.trace
        assert trace is not None
        now = Situation(situation.new_gradients, trace.pinned, trace.held_elsewhere)
        return kind.course(limit, self._effort, now)

    def _survey(self, model: nn.Module, inputs: object) -> Setting:
        """The model may have been moved, wrapped or given new parameters since the last time."""
        _models.require_supported(model)
        self._params, device = list(model.parameters()), _models.device_of(model, inputs)
        if self._setting is None or self._setting.device != device:
            self._stasher.calibrate(device)
        costs = (
            self._setting.costs
            if self._setting and self._setting.device == device
            else Costs(device)
        )
        names = {id(module): name for name, module in model.named_modules()}
        reserve = _models.travelling_bytes(self._params)
        self._setting = Setting(device, costs, self._stasher, names, reserve)
        return self._setting

    def _enter(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        session = _current_session()
        if not torch.is_grad_enabled():
            return
        if session is None:
            session = _thread.session = _Session(
                self, Recorder(self._stasher.precision is not None)
            )
        elif session.plan is not self:
            if session.recorder.is_busy:
                raise RuntimeError(
                    "a model with a budget was called inside the step of another. One budget covers "
                    "everything in its step, so remove() one of the two plans"
                )
            raise RuntimeError("call a model with another budget outside this plan.step()")
        elif session.frame is not None or _torch_private.backward_number() >= 0:
            return  # The model is calling itself, or a checkpoint is running it again.
        session.frame, session.handled = _calling_frame(), sys.exc_info()[1]
        step = session.recorder.step
        if not session.recorder.is_busy or not (
            session.has_called_model or (step and step.has_saved)
        ):
            if (idle := session.recorder.stop()) is not None:
                idle.abandon()
            self._start(session, model, (args, kwargs))
        session.has_called_model = True
        # A function mode slows every op, and the model's own backwards do not end the step.
        if session.catcher is not None and _private.innermost_function_mode() is session.catcher:
            session.catcher.__exit__(None, None, None)
            session.is_catcher_paused = True

    def _leave(self, model: nn.Module, args: object, output: object) -> None:
        session = _thread.session
        if session is None or session.plan is not self or session.frame is not _calling_frame():
            return
        session.frame = None
        _resume_catcher(session)
        if session.catcher is None:
            try:
                if sys.exc_info()[1] is session.handled:
                    self._finish(session, list(tensors_in(output)))
            finally:
                _close(session)

    def _on_backward(self, session: _Session, roots: list[Tensor]) -> None:
        if session.frame is None:
            self._finish(session, roots)

    def _start(self, session: _Session, model: nn.Module, inputs: object) -> None:
        require_free("memory.fit")
        signature = _models.signature(model, self._params, inputs), session.catcher is not None
        kind = session.kind = self._kinds[signature]
        is_foreseeable = kind.is_foreseeable()
        setting = (
            kind.trace.setting if kind.trace and is_foreseeable else self._survey(model, inputs)
        )
        limit = self._limit or free_memory(setting.device)
        recorder = session.recorder
        course = kind.course(limit, self._effort) if is_foreseeable else None
        session.limit, session.was_foreseen = limit, course is not None
        if course is not None:
            self._latest = kind, limit, course.situation
        if course is None or not course.is_plain or kind.surprises:
            return recorder.record(Step(setting, limit, course, recorder.hook))

        counts = [count for _, _, count in course.trace.saves]
        recorder.compare(counts, partial(Step.late, course, limit, recorder.hook))

    def _finish(self, session: _Session, outputs: list[Tensor]) -> None:
        step, kind = session.recorder.stop(), session.kind

        def keep(trace: Trace) -> None:
            assert kind is not None
            kind.surprises += session.was_foreseen
            kind.keep(trace)
            if trace.nodes:
                self._latest = kind, session.limit, trace.situation()

        if step is not None:
            step.finish(outputs, keep)


def _calling_frame() -> FrameType | None:
    """The innermost frame that lasts for the whole of a module's call, hooks included."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and not _private.is_module_call(frame):
        frame = frame.f_back
    return frame


def _current_session() -> _Session | None:
    """Clears away one that a KeyboardInterrupt has left behind."""
    session = _thread.session
    if session is not None and session.frame is not None:
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame is not session.frame:
            frame = frame.f_back
        if frame is None and session.catcher is None:
            _close(session)
    return _thread.session


def _resume_catcher(session: _Session) -> None:
    if session.is_catcher_paused and session.catcher is not None:
        session.catcher.__enter__()
        session.is_catcher_paused = False


def _close(session: _Session) -> None:
    _thread.session = session.frame = session.handled = None
    if (step := session.recorder.close()) is not None:
        step.abandon()
