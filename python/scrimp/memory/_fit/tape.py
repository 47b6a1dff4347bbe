"""Records a forward's ops, and runs them again."""

from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from scrimp import _cuda, _torch_private
from scrimp._planner import ABSENT
from scrimp._swap.tensor import is_offloaded
from scrimp._torch_private import recording as _private
from scrimp._torch_private import settings
from scrimp._torch_private.settings import Settings
from scrimp.memory._fit.ceiling import Ceiling
from scrimp.memory._fit.externals import Externals, changed_input
from scrimp.memory._fit.store import Buffer, ValueStore
from scrimp.memory._planning.schedule import Context
from scrimp.memory._profile.ops import Traits, flat_results, has_storage
from scrimp.memory._profile.trace import Rounding, Value
from scrimp.memory._saved.checksum import Checksum
from scrimp.memory._saved.guards import View
from scrimp.memory._saved.weights import is_weight

WRITTEN = -1
"""In place of a position among an op's results, for a value that it writes over an input."""

# `isinstance(x, Tensor)` is slow to say no.
_SCALARS = frozenset({int, float, bool, str, type(None), torch.dtype, torch.device, torch.layout})

replaying = _private.without_autocast
"""The context for replays. The tape holds ops as autocast left them, so it must not act again."""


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
    """Equal for the same op in two steps that take the same path, at any sizes."""
    inputs: list[int]
    outputs: list[tuple[int, int]]
    """Each value's index, and its position among the results."""
    index: int = 0
    elements: int = 0
    """Of all its operands."""
    arguments: Any = None
    settings: Settings = ()
    random: tuple[torch.Generator, torch.Generator] | None = None
    """The generator that it draws from, and a copy of that from before it ran."""


class Tape:
    """Owns the ops of one forward, and tells its `store` of the values that they make.

    Each op is recorded by `begin`, then run by the caller, then completed by `end`. An op that is
    replayable gives the same bits again from the same inputs. The records refer to each other by
    index, so a tape that is dropped is freed at once.
    """

    def __init__(
        self, context: Context, budget: int, roundings: Mapping[int, Rounding] | None = None
    ) -> None:
        self.context, self.first_sequence = context, _private.next_sequence_number()
        self.ceiling = Ceiling(context, budget)
        self.ops: list[Op] = []
        self.store = ValueStore(context.forms, self.ops, roundings)
        self.read: set[int] = set()
        """The values that some replayable op reads."""
        self._device, self._is_on_gpu = context.device, _cuda.is_gpu(context.device)
        self._impure: set[int] = set()  # The values of the ops that are not pure.
        self._needed: Container[int] | None = None
        self._externals = Externals(self.store.copy_state)
        self._external_operands: list[int] = []  # The storages of those of the op under way.
        self._written: Sequence[Tensor] = ()  # The operands that it changes.
        self._settings_count = settings.ON_GPU if self._is_on_gpu else settings.ON_CPU
        self._checksums: dict[int, Checksum] = {}  # Of values that the program could still change.
        self.aliased: list[tuple[Tensor, Buffer]] = []
        """The tensors that were given to `note_alias`, until `check_aliases`."""
        self._watched_inputs: list[tuple[Tensor, Buffer]] = []

    def expect_needed(self, values: Container[int] | None) -> None:
        """Says which values the backward will need, or with None that any might be needed."""
        self._needed = values

    def maker(self, value: int) -> Op:
        return self.ops[self.store.values[value].op]

    def begin(self, traits: Traits, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Op:
        """Records an op that is about to run."""
        can_replay = traits.is_replayable and not torch.is_inference_mode_enabled()
        can_replay &= not self._is_on_gpu or traits.is_repeatable_on_gpu(args)
        is_grad_enabled, sequence = torch.is_grad_enabled(), _private.next_sequence_number()
        op = Op(traits, can_replay, can_replay, is_grad_enabled, sequence, [traits], [], [])
        self.store.sweep()
        self._external_operands.clear()
        if statistics := traits.statistics and traits.updated_statistics(args):
            for tensor in statistics.values():
                self._before_write(tensor)
            args = tuple(_Statistic(a) if i in statistics else a for i, a in enumerate(args))
        self._written = traits.written_tensors(args, kwargs) if traits.written else ()
        for tensor in self._written:
            op.is_replayable &= self._before_write(tensor)
        positional = self._describe(args, op)
        named = kwargs and dict(zip(kwargs, self._describe(kwargs.values(), op), strict=True))
        if op.is_replayable:
            op.arguments = positional, named
            count = settings.POINTWISE if traits.is_pointwise else self._settings_count
            op.settings = settings.current(count)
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
        store.sweep()
        # Only a custom autograd function turns both off. Its kernels may bypass the dispatcher.
        is_in_function = not (op.is_grad_enabled or _private.is_forward_ad_enabled())
        written, self._written = self._written, ()
        for tensor in written:
            buffer = store.buffer_of(tensor)
            if buffer is not None and store.values[buffer.value].op != op.index:
                self._overwrite(buffer, op, tensor)
            if tensor is result and buffer is not None:
                result = ()  # An op that works in place has made nothing else.
        for position, tensor in enumerate(
            (result,) if type(result) is Tensor else flat_results(result)
        ):
            if isinstance(tensor, Tensor) and has_storage(tensor):
                storage = tensor.untyped_storage()
                if id(storage) in store.buffers or id(storage) in self._external_operands:
                    continue
                nbytes, dtype = storage.nbytes() * (tensor.device == self._device), tensor.dtype
                is_mask = dtype is torch.bool or self._makes_mask(op, traits)
                is_cast = traits.func is _torch_private.CAST and op.is_replayable and not op.inputs
                value = Value(op.index, nbytes, dtype, -1, is_mask, is_cast and is_weight(args[0]))
                op.outputs.append((len(store.values), position))
                buffer = store.add(value, tensor, storage, op.sequence)
                if is_in_function or traits.makes_blanks:
                    buffer.watch(tensor)
        for tensor in traits.updated_statistics(args).values() if traits.statistics else ():
            if (buffer := store.buffer_of(tensor)) is not None:
                self._record_unseen_write(tensor, buffer)
        if not op.is_pure:
            self._impure.update(dict(op.outputs))
        if self._watched_inputs:
            for tensor, buffer in self._watched_inputs if is_in_function else ():
                buffer.watch(tensor)
            self._watched_inputs.clear()

    def note_unseen_write(self, tensor: Tensor, buffer: Buffer) -> None:
        """Gives a buffer that `was_bypassed` a new value, which cannot be replayed."""
        if self.maker(buffer.value).is_replayable:
            self._record_unseen_write(tensor, buffer)

    def _record_unseen_write(self, tensor: Tensor, buffer: Buffer) -> None:
        self.store.sweep()
        sequence = _private.next_sequence_number()
        op = Op(None, False, False, False, sequence, [None], [buffer.value], [], len(self.ops))
        self.ops.append(op)
        self._overwrite(buffer, op, tensor)
        self._impure.add(buffer.value)
        if self._needed is None or buffer.is_saved or buffer.value in self._needed:
            self.store.hold(buffer.value)

    def note_alias(self, tensor: Tensor, buffer: Buffer) -> None:
        """The program may be about to hand this tensor to another library."""
        if not self.maker(buffer.value).is_replayable:
            self.guard(buffer.value, tensor.untyped_storage())
        if not (self._is_on_gpu or buffer.is_watched):
            buffer.watch(tensor)
            self.aliased.append((tensor, buffer))

    def check_aliases(self) -> None:
        """Finds out whether anything has asked for their addresses since."""
        while self.aliased:
            tensor, buffer = self.aliased.pop()
            if buffer.was_bypassed(tensor, tensor.untyped_storage()):
                buffer.expose()
                self.note_unseen_write(tensor, buffer)

    def guard(self, index: int, storage: UntypedStorage) -> None:
        """Makes a replay raise if it finds that this value is no longer what it is now."""
        is_wanted = index in self.read and not self.store.values[index].is_weight
        if is_wanted and index not in self._checksums:
            self._checksums[index] = Checksum(storage, range(storage.nbytes()))

    def _describe(self, arguments: Any, op: Op) -> list[Any]:
        described = []
        for argument in arguments:
            if (kind := type(argument)) is list:
                if argument and type(argument[0]) is not int:
                    argument = self._describe(argument, op)
            elif kind is Tensor or (kind not in _SCALARS and isinstance(argument, Tensor)):
                argument = self._describe_tensor(argument, op)
            described.append(argument)
        return described

    def _describe_tensor(self, tensor: Tensor, op: Op) -> View | _Whole | None:
        if not has_storage(tensor):
            # Only these cost no memory to hold.
            is_sparse_leaf = tensor.layout is not torch.strided and tensor.is_leaf
            is_free = is_sparse_leaf or is_offloaded(tensor) or _private.is_efficient_zero(tensor)
            op.is_replayable &= is_free and not tensor.is_inference()
            return _Whole(tensor, _torch_private.version(tensor)) if op.is_replayable else None
        storage = tensor.untyped_storage()
        geometry = tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()
        if (buffer := self.store.buffers.get(id(storage))) is None:
            self._external_operands.append(id(storage))
            external = self._externals.read(storage, tensor, geometry) if op.is_replayable else None
            index, op.is_replayable = ~(external or 0), external is not None
            # Externals are numbered otherwise at sizes at which some are copied.
            op.key += -1, geometry[0]
        else:
            if buffer.is_watched:
                self._watched_inputs.append((tensor, buffer))
            if buffer.was_bypassed(tensor, storage):
                self.note_unseen_write(tensor, buffer)
                op.is_replayable &= not buffer.is_exposed
            op.inputs.append(index := buffer.value)
            op.key += index, geometry[0]
        op.elements += tensor.numel()
        return View((index, *geometry))

    def _before_write(self, tensor: Tensor) -> bool:
        """Saves what earlier ops read, unless it can be made again. Returns whether it can."""
        if (buffer := self.store.buffer_of(tensor)) is None:
            if has_storage(tensor):
                self._externals.before_write(tensor.untyped_storage())
            return False
        storage = tensor.untyped_storage()
        if buffer.is_watched:
            self._watched_inputs.append((tensor, buffer))
        if buffer.was_bypassed(tensor, storage):
            self.note_unseen_write(tensor, buffer)
        if self.maker(buffer.value).is_replayable:
            return True
        if buffer.value in self.read and self.store.held.get(buffer.value) is storage:
            self.store.hold_copy(buffer.value)
        return False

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
        # The key of an op with one tensor has its traits, two facts about that, and one flag.
        if traits.keeps_masks and len(op.inputs) == 1 and len(op.key) == 4:
            [source] = op.inputs
            return self.store.values[source].is_mask and source not in self.store.non_masks
        return traits.makes_masks

    def replay(
        self, op: Op, inputs: Mapping[int, UntypedStorage], *, in_place: bool = False
    ) -> dict[int, UntypedStorage]:
        """The op's values. Only with `in_place` may it change an input."""
        assert op.traits is not None
        made, operands = {}, {index: inputs[index] for index in op.inputs}
        for index in self._checksums.keys() & operands.keys() if self._checksums else ():
            error = partial(changed_input, op.traits.name, "that the forward made")
            self._checksums[index].require_same(operands[index], error)
        for index, position in op.outputs:
            if self._checksums and self.store.form(index) == ABSENT:
                self._checksums.pop(index, None)  # This copy is out of the program's reach.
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
            result = settings.run_under(op.settings, partial(op.traits.call, *args, **kwargs))
        finally:
            try:
                _private.set_grad_enabled(was_grad_enabled)
            finally:  # An interrupt can arrive after any call.
                if op.random and state is not None:
                    op.random[0].set_state(state)
        results = [result] if type(result) is Tensor else list(flat_results(result))
        for index, position in op.outputs:
            if position != WRITTEN:
                made[index] = results[position].untyped_storage()
            if made[index].nbytes() < self.store.values[index].nbytes:
                raise RuntimeError(
                    f"memory.fit ran {op.traits.name} again and got a smaller result, so it "
                    "cannot replay that op. Raise the budget, or remove() the plan"
                )
        return made

    def _build(self, argument: Any, traits: Traits, operands: Mapping[int, UntypedStorage]) -> Any:
        kind = type(argument)
        if kind is View:
            if (index := argument[0]) >= 0:
                return argument.over(operands[index])
            return self._externals.tensor(argument, traits.name)
        if kind is _Whole:
            if _torch_private.version(argument.tensor) != argument.version:
                raise changed_input(traits.name, f"of shape {tuple(argument.tensor.shape)}")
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


def _generator(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Generator:
    given = (*args, *kwargs.values())
    for argument in given:
        if isinstance(argument, torch.Generator):
            return argument
    device = kwargs.get("device") or next((a.device for a in given if isinstance(a, Tensor)), None)
    if device is None or not _cuda.is_gpu(device):
        return torch.default_generator
    return _cuda.default_generator(device)
