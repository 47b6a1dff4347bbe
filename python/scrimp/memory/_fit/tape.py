"""Records a forward's ops, and runs them again."""

import functools
import weakref
from collections import Counter
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from scrimp import _torch_private
from scrimp._planner import ABSENT
from scrimp._swap.tensor import is_offloaded
from scrimp._torch_private import recording as _private
from scrimp.memory._fit.store import Buffer, ValueStore
from scrimp.memory._planning.schedule import Context
from scrimp.memory._profile.ops import Traits, flat_results, has_storage
from scrimp.memory._profile.trace import Rounding, Value
from scrimp.memory._saved.weights import is_weight

WRITTEN = -1
"""In place of a position among an op's results, for a value that it writes over an input."""

replaying = _private.without_autocast
"""The context for replays. The tape holds ops as autocast left them, so it must not act again."""

# State that a forward changes is copied for replays, up to this size. Larger state is not replayed.
_LARGEST_COPIED_STATE = 1 << 20


class View(tuple[int, torch.dtype, torch.Size, tuple[int, ...], Any]):
    """A tensor without its memory: a value's index, a dtype, a shape, strides and an offset.

    A negative index is the complement of an `External`'s.
    """

    __slots__ = ()

    def over(self, storage: UntypedStorage) -> Tensor:
        _, dtype, shape, strides, offset = self
        return _blank(dtype, storage.device).new().set_(storage, offset, shape, strides)


class _Whole(NamedTuple):
    """An argument that has no storage to refer to: an offloaded weight, or a sparse matrix."""

    tensor: Tensor
    version: int


class _Statistic(NamedTuple):
    """Stands for a running statistic, which a replay must not update again."""

    tensor: Tensor


@dataclass(slots=True, eq=False)
class Op:
    """One entry of a tape, which alone changes it."""

    traits: Traits | None
    """None for a kernel that bypassed the dispatcher."""
    is_replayable: bool
    is_pure: bool
    """Whether it can be replayed from what was there before the forward."""
    is_grad_enabled: bool
    sequence: int
    """One more than that of its backward node, if it has one."""
    key: list[Any]
    """Equal for the same op in two steps that take the same path."""
    inputs: list[int]
    outputs: list[tuple[int, int]]
    """Each value's index, and its position among the results."""
    index: int = 0
    arguments: Any = None
    random: tuple[torch.Generator, torch.Generator] | None = None
    """The generator that it draws from, and a copy of that from before it ran."""


class External:
    """A storage that the forward reads and did not make, such as a weight's or an input's."""

    __slots__ = ("_nbytes", "_owner", "_version", "first_reader", "storage")

    def __init__(self, storage: UntypedStorage, owner: Tensor | None, first_reader: Op) -> None:
        """`owner` has the version counter that shows changes. A copy needs none."""
        self.storage, self._nbytes, self.first_reader = storage, storage.nbytes(), first_reader
        self._owner: Tensor | weakref.ref[Tensor] | None = None
        if owner is not None and not owner.is_inference():
            # A tensor with a history could come to lead back here, through the graph.
            self._owner = owner if owner.is_leaf else weakref.ref(owner)
            self._version = _torch_private.version(owner)

    def is_changed(self) -> bool:
        owner = self._owner() if isinstance(self._owner, weakref.ref) else self._owner
        is_written = owner is not None and _torch_private.version(owner) != self._version
        return is_written or self.storage.nbytes() < self._nbytes


class Tape:
    """Owns the ops of one forward, and tells its `store` of the values that they make.

    Each op is recorded by `begin`, then run by the caller, then completed by `end`. An op that is
    replayable gives the same bits again from the same inputs. The records refer to each other by
    index, so a tape that is dropped is freed at once.
    """

    def __init__(self, context: Context, roundings: Mapping[int, Rounding] | None = None) -> None:
        self.context, self.first_sequence = context, _private.next_sequence_number()
        self.ops: list[Op] = []
        self.store = ValueStore(context.forms, self.ops, roundings)
        self.read: set[int] = set()
        """The values that some replayable op reads."""
        self._device = context.device
        self._impure: set[int] = set()  # The values of the ops that are not pure.
        self._needed: Container[int] | None = None
        self._externals: list[External] = []
        self._external_indices: dict[int, int] = {}
        self._changed_externals: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._watched_inputs: list[tuple[Tensor, Buffer]] = []

    def expect_needed(self, values: Container[int] | None) -> None:
        """Says which values the backward will need, or with None that any might be needed."""
        self._needed = values

    def maker(self, value: int) -> Op:
        return self.ops[self.store.values[value].op]

    def begin(self, traits: Traits, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Op:
        """Records an op that is about to run."""
        can_replay = traits.is_replayable and not torch.is_inference_mode_enabled()
        can_replay &= traits.is_repeatable_on_gpu or self._device.type == "cpu"
        is_grad_enabled, sequence = torch.is_grad_enabled(), _private.next_sequence_number()
        op = Op(traits, can_replay, can_replay, is_grad_enabled, sequence, [traits], [], [])
        if traits.statistics and (traits.training is None or args[traits.training]):
            args = tuple(
                _Statistic(arg) if position in traits.statistics and arg is not None else arg
                for position, arg in enumerate(args)
            )
        positional = self._describe(args, op)
        named = kwargs and dict(zip(kwargs, self._describe(kwargs.values(), op), strict=True))
        for tensor in traits.written_tensors(args, kwargs) if traits.written else ():
            self._before_write(tensor, op)
        if op.is_replayable:
            op.arguments = positional, named
            self.read.update(op.inputs)
            op.is_pure = self._impure.isdisjoint(op.inputs)
            if traits.is_random:
                generator = _generator(args, kwargs)
                op.random = generator, generator.clone_state()
        else:
            op.is_pure = False
        op.key.append(op.is_replayable)
        op.index = len(self.ops)
        self.ops.append(op)
        return op

    def end(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        """Records what the op made."""
        traits, store = op.traits, self.store
        assert traits is not None
        # Only a custom autograd function turns both off. Its kernels may bypass the dispatcher.
        is_in_function = not (op.is_grad_enabled or _private.is_forward_ad_enabled())
        for tensor in traits.written_tensors(args, kwargs) if traits.written else ():
            buffer = store.buffer_of(tensor)
            if buffer is not None and store.values[buffer.value].op != op.index:
                self._overwrite(buffer, op, tensor)
        for position, tensor in enumerate(
            (result,) if type(result) is Tensor else flat_results(result)
        ):
            if isinstance(tensor, Tensor) and has_storage(tensor):
                storage = tensor.untyped_storage()
                is_known = id(storage) in store.buffers or id(storage) in self._external_indices
                if is_known or (traits.written and storage in self._changed_externals):
                    continue
                nbytes, dtype = storage.nbytes() * (tensor.device == self._device), tensor.dtype
                is_mask = dtype is torch.bool or self._makes_mask(op, traits)
                is_cast = traits.func is _torch_private.CAST and op.is_replayable and not op.inputs
                value = Value(op.index, nbytes, dtype, -1, is_mask, is_cast and is_weight(args[0]))
                op.outputs.append((len(store.values), position))
                buffer = store.add(value, tensor, op.sequence)
                if is_in_function or traits.makes_blanks:
                    buffer.watch(tensor)
        if not op.is_pure:
            self._impure.update(dict(op.outputs))
        if self._watched_inputs:
            for tensor, buffer in self._watched_inputs if is_in_function else ():
                buffer.watch(tensor)
            self._watched_inputs.clear()

    def note_unseen_write(self, tensor: Tensor, buffer: Buffer) -> None:
        """Gives a buffer that `was_bypassed` a new value, which cannot be replayed."""
        if self.maker(buffer.value).is_replayable:
            sequence = _private.next_sequence_number()
            op = Op(None, False, False, False, sequence, [None], [buffer.value], [], len(self.ops))
            self.ops.append(op)
            self._overwrite(buffer, op, tensor)
            self._impure.add(buffer.value)
            if self._needed is None or buffer.is_saved or buffer.value in self._needed:
                self.store.hold(buffer.value)

    def _describe(self, arguments: Any, op: Op) -> list[Any]:
        described = []
        for argument in arguments:
            if isinstance(argument, Tensor):
                argument = self._describe_tensor(argument, op)
            elif type(argument) is list and argument and type(argument[0]) is not int:
                argument = self._describe(argument, op)
            described.append(argument)
        return described

    def _describe_tensor(self, tensor: Tensor, op: Op) -> View | _Whole | None:
        if not has_storage(tensor):
            # Only these cost no memory to hold.
            is_sparse_leaf = tensor.layout is not torch.strided and tensor.is_leaf
            op.is_replayable &= (
                is_sparse_leaf or is_offloaded(tensor)
            ) and not tensor.is_inference()
            return _Whole(tensor, _torch_private.version(tensor)) if op.is_replayable else None
        storage = tensor.untyped_storage()
        buffer = self.store.buffers.get(id(storage))
        if buffer is None:
            index = ~self._external_index(storage, tensor, op)
        else:
            if buffer.is_watched:
                self._watched_inputs.append((tensor, buffer))
            if buffer.was_bypassed(tensor, storage):
                self.note_unseen_write(tensor, buffer)
            op.inputs.append(index := buffer.value)
        shape, dtype = tensor.shape, tensor.dtype
        op.key += index, shape, dtype
        return View((index, dtype, shape, tensor.stride(), tensor.storage_offset()))

    def _external_index(self, storage: UntypedStorage, tensor: Tensor, op: Op) -> int:
        index = self._external_indices.get(id(storage))
        if index is None:
            index = len(self._externals)
            self._externals.append(External(storage, _torch_private.base(tensor), op))
            if not (self._changed_externals and storage in self._changed_externals):
                self._external_indices[id(storage)] = index
            elif storage.nbytes() <= _LARGEST_COPIED_STATE:
                # The next forward will change it again, and may come before this one's backward.
                self._copy_external(index)
            else:
                op.is_replayable = False
        return index

    def _copy_external(self, index: int) -> None:
        old = self._externals[index]
        self._externals[index] = External(
            self.store.copy_state(old.storage), None, old.first_reader
        )

    def _before_write(self, tensor: Tensor, op: Op) -> None:
        """Saves what earlier ops read, if it cannot be made again."""
        buffer = self.store.buffer_of(tensor)
        if buffer is not None and self.maker(buffer.value).is_replayable:
            return
        op.is_replayable = False
        if buffer is None and has_storage(tensor):
            self._changed_externals.add(storage := tensor.untyped_storage())
            index = self._external_indices.pop(id(storage), None)
            if index is not None and self._externals[index].first_reader is not op:
                self._copy_external(index)
        elif buffer is not None and buffer.value in self.read and buffer.value in self.store.held:
            self.store.hold_copy(buffer.value)

    def _overwrite(self, buffer: Buffer, op: Op, tensor: Tensor) -> None:
        old = self.store.values[buffer.value]
        nbytes = tensor.untyped_storage().nbytes() * (tensor.device == self._device)
        if nbytes != old.nbytes:
            op.is_replayable = op.is_pure = False
        is_mask = False
        if op.traits is not None and tensor.nbytes == nbytes:
            is_mask = tensor.dtype is torch.bool or self._makes_mask(op, op.traits)
        new = Value(op.index, nbytes, old.dtype, buffer.value, is_mask)
        self.store.overwrite(new, buffer, op.sequence)
        op.outputs.append((buffer.value, WRITTEN))

    def _makes_mask(self, op: Op, traits: Traits) -> bool:
        # The key of an op with one tensor has its traits, three facts about that, and one flag.
        if traits.keeps_masks and len(op.inputs) == 1 and len(op.key) == 5:
            [source] = op.inputs
            return self.store.values[source].is_mask and source not in self.store.non_masks
        return traits.makes_masks

    def replay(
        self, op: Op, inputs: Mapping[int, UntypedStorage], *, in_place: bool = False
    ) -> dict[int, UntypedStorage]:
        """The op's values. Only with `in_place` may it change an input."""
        assert op.traits is not None
        made, operands = {}, {index: inputs[index] for index in op.inputs}
        for index, position in op.outputs:
            if position == WRITTEN:
                old = self.store.values[index].overwrites
                made[index] = operands[old] = inputs[old] if in_place else inputs[old].clone()
        args = self._build(op.arguments[0], op.traits, operands)
        kwargs = {k: self._build(v, op.traits, operands) for k, v in op.arguments[1].items()}
        was_grad_enabled, state = torch.is_grad_enabled(), op.random and op.random[0].get_state()
        try:
            if op.random:
                op.random[0].set_state(op.random[1].get_state())
            # oneDNN's recurrent layers make their workspace only while gradients are enabled.
            _private.set_grad_enabled(op.is_grad_enabled)
            result = op.traits.call(*args, **kwargs)
        finally:
            _private.set_grad_enabled(was_grad_enabled)
            if op.random and state is not None:
                op.random[0].set_state(state)
        results = [result] if type(result) is Tensor else list(flat_results(result))
        return made | {i: results[at].untyped_storage() for i, at in op.outputs if at != WRITTEN}

    def _build(self, argument: Any, traits: Traits, operands: Mapping[int, UntypedStorage]) -> Any:
        kind = type(argument)
        if kind is View:
            if (index := argument[0]) >= 0:
                return argument.over(operands[index])
            if self._externals[~index].is_changed():
                raise _changed_input(traits, argument[2])
            return argument.over(self._externals[~index].storage)
        if kind is _Whole:
            if _torch_private.version(argument.tensor) != argument.version:
                raise _changed_input(traits, argument.tensor.shape)
            return argument.tensor.detach()
        if kind is _Statistic:
            return argument.tensor.clone()
        return [self._build(a, traits, operands) for a in argument] if kind is list else argument

    def recover(self, wanted: int) -> UntypedStorage:
        """Gets a value from whatever is there, with no schedule, and leaves nothing else behind."""
        store = self.store
        if store.form(wanted) != ABSENT:
            return store.get(wanted)
        found: dict[int, UntypedStorage] = {}
        indices, uses, missing = set(), Counter([wanted]), [wanted]
        while missing:
            if (op := self.maker(missing.pop())).index in indices:
                continue
            if not op.is_replayable:
                raise RuntimeError(
                    "memory.fit has freed a tensor that this backward needs and that cannot be "
                    "made again. Pass retain_graph=True to the earlier backward"
                )
            indices.add(op.index)
            uses.update(op.inputs)
            missing += (index for index in op.inputs if not store.is_exact(index))
        for op in (self.ops[index] for index in sorted(indices)):
            found |= {index: store.get(index) for index in {*op.inputs} - found.keys()}
            found |= {i: storage for i, storage in self.replay(op, found).items() if uses[i]}
            uses.subtract(op.inputs)
            found = {index: storage for index, storage in found.items() if uses[index]}
        return found[wanted]

    def mark_lost(self) -> None:
        """Marks the ops that can no longer be replayed, since an input is gone for good."""
        for op in self.ops:
            if op.is_replayable and not op.is_pure:
                is_there = (
                    self.store.is_exact(i) or self.maker(i).is_replayable for i in op.inputs
                )
                op.is_replayable = all(is_there)


@functools.cache
def _blank(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(0, dtype=dtype, device=device)


def _changed_input(traits: Traits, shape: torch.Size) -> RuntimeError:
    return RuntimeError(
        f"a tensor of shape {tuple(shape)} has been modified by an inplace operation since the "
        f"forward, and memory.fit needs it to run {traits.name} again. Change it after the "
        "backward, or change a clone of it"
    )


def _generator(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Generator:
    given = (*args, *kwargs.values())
    for argument in given:
        if isinstance(argument, torch.Generator):
            return argument
    device = kwargs.get("device") or next((a.device for a in given if isinstance(a, Tensor)), None)
    if device is None or device.type != "cuda":
        return torch.default_generator
    index = torch.cuda.current_device() if device.index is None else device.index
    return torch.cuda.default_generators[index]
