"""`fit`, and the plan that it attaches to a model."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from os import PathLike
from typing import Any

import torch
from torch import nn

from scrimp._planner import Effort
from scrimp._swap.port import Place
from scrimp.memory._fit import _models, _report
from scrimp.memory._fit._budget import Limit, parse_budget
from scrimp.memory._fit._costs import Costs, import_meta_kernels
from scrimp.memory._fit._course import Course
from scrimp.memory._fit._free_memory import free_memory
from scrimp.memory._fit._kinds import Kind, Kinds
from scrimp.memory._fit._recorder import Recorder, refuse_tracing
from scrimp.memory._fit._refusal import refusal
from scrimp.memory._fit._session import Session, thread
from scrimp.memory._fit._stash import Stasher
from scrimp.memory._fit._step import Step
from scrimp.memory._fit._trace import Setting, Situation, Trace

# With this many times the peak to spare, a step is not even checked against its course.
_AMPLE = 16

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


class _Hook:
    """A copy of the model, such as a moving average, gets a hook that does nothing."""

    def __init__(self, act: Callable[..., None] | None = None) -> None:
        self._act = act

    def __call__(self, *arguments: Any) -> None:
        if self._act is not None and (torch.is_grad_enabled() or thread.session is not None):
            if torch.compiler.is_compiling():
                refuse_tracing("the model")
            self._act(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()


class Plan:
    """A budget that is in force on a model. `fit` makes one.

    `effort` can stop the search early, for comparing its parts.
    """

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
        self._latest_limit = Limit()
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
        if Session.current() is not None:
            raise RuntimeError("plan.step() cannot be used inside another step, or in a forward")
        with self._open(model, is_block=True).block():
            yield

    def report(self) -> str:
        """What is kept, recomputed and stored, by module, with the predicted peak and time.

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
        Session.current()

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
        if self._setting is not None and self._setting.device == device:
            costs = self._setting.costs
        else:
            costs = Costs(device)
            self._stasher.calibrate(device)
        names = {id(module): name for name, module in model.named_modules()}
        reserve = _models.travelling_bytes(self._params)
        gradients = _models.new_gradient_bytes(self._params)
        self._setting = Setting(device, costs, self._stasher, names, reserve, gradients)
        return self._setting

    def _open(self, model: nn.Module, *, is_block: bool) -> Session:
        start = partial(self._start, model, is_block)
        return Session(self, start, is_lossy=self._stasher.precision is not None)

    def _enter(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        session = Session.current()
        if not torch.is_grad_enabled():
            return
        if session is not None and session.owner is not self:
            raise RuntimeError(
                "a model with a budget was called inside the step of another. One budget covers "
                "everything in its step, so remove() one of the two plans"
            )
        (session or self._open(model, is_block=False)).enter_model((args, kwargs))

    def _leave(self, model: nn.Module, args: object, output: object) -> None:
        if thread.session is not None and thread.session.owner is self:
            thread.session.leave_model(output)

    def _start(
        self, model: nn.Module, is_block: bool, recorder: Recorder, inputs: object
    ) -> Callable[[Trace], None]:
        signature = _models.signature(model, self._params, inputs, is_block)
        course = self._borrowed_course(signature)
        if course is None:
            course = self._start_own(self._kinds[signature], model, is_block, recorder, inputs)
        else:
            self._watch(course, is_block, recorder)

        def keep(learnt: Trace) -> None:
            kind = self._kinds[signature]
            kind.keep(learnt, is_surprise=course is not None)
            if learnt.nodes:
                self._latest = kind, self._latest_limit, learnt.situation()

        return keep

    def _renewed_limit(self, setting: Setting) -> Limit:
        self._latest_limit = self._limit or free_memory(setting.device)
        return self._latest_limit

    def _borrowed_course(self, signature: _models.Signature) -> Course | None:
        """Inputs of a new shape need no tape if larger ones have needed none."""
        kind = self._kinds.next_larger(signature)
        if kind is None or kind.trace is None:
            return None
        return kind.course_to_lend(self._renewed_limit(kind.trace.setting))

    def _start_own(
        self, kind: Kind, model: nn.Module, is_block: bool, recorder: Recorder, inputs: object
    ) -> Course | None:
        trace = kind.foreseeable_trace()
        if trace is not None:
            setting = trace.setting
        elif inputs is None and self._setting and self._latest:
            setting = self._setting
        else:
            setting = self._survey(model, inputs)
        limit = self._renewed_limit(setting)
        course = None if trace is None else kind.course(limit, self._effort, trace.situation())
        if course is not None:
            if not course.fits and course.trace.nodes:
                raise refusal(course.trace, course.situation, course.budget)
            self._latest = kind, limit, course.situation
        if course is None or not course.is_plain or kind.surprises:
            recorder.record(Step(setting, limit, course, recorder.hook))
        else:
            self._watch(course, is_block, recorder)
        return course

    def _watch(self, course: Course, is_block: bool, recorder: Recorder) -> None:
        """Runs a step that is expected to need no plan."""
        limit = self._latest_limit
        if (limit.share >= 1 or course.budget >= _AMPLE * course.peak) and not is_block:
            recorder.close()
        else:
            recorder.compare(course.saved_counts, partial(Step.late, course, limit, recorder.hook))
