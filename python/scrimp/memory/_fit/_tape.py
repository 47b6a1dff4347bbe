"""Records a forward's ops, and follows the lives of the storages that they make."""

import weakref
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from scrimp import _torch_private
from scrimp._torch_private import recording as _private
from scrimp.memory._fit._bypass import was_bypassed, watch
from scrimp.memory._fit._records import (
    WRITTEN,
    Buffer,
    Op,
    Outsider,
    Statistic,
    Value,
    View,
    Whole,
    flat_results,
    has_storage,
    is_constant,
)
from scrimp.memory._fit._traits import Traits

# State that a forward changes is copied for replays, up to this size. Larger state is not replayed.
_LARGEST_COPIED_STATE = 1 << 20


class Tape:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.ops: list[Op] = []
        self.values: list[Value] = []
        self.outsiders: list[Outsider] = []
        self.buffers: dict[int, Buffer] = {}
        """Those that are alive, by their storages' identities."""
        self.homes: dict[int, Buffer] = {}
        """Each value's latest buffer, which may have died or been written since."""
        self.held: dict[int, UntypedStorage] = {}
        """The values that are kept alive for the backward."""
        self.wanted: Container[int] | None = None
        """The values that the backward will need, if that is known."""
        self.live = 0
        """The bytes of the buffers, and of copies."""
        self.copied_state = 0
        """The bytes of state that was copied because the forward changes it."""
        self._outsider_indices: dict[int, int] = {}
        self._changed_outsiders: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._watched_inputs: list[tuple[Tensor, Buffer]] = []
        alive = weakref.ref(self)

        def on_death(buffer: Any) -> None:
            if (tape := alive()) is not None:
                tape.forget(buffer)

        self._on_death = on_death

    def begin(self, traits: Traits, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Op:
        """Records an op that is about to run."""
        op = Op(0, traits, traits.is_replayable and not torch.is_inference_mode_enabled())
        if not traits.is_repeatable_on_gpu and self.device.type != "cpu":
            op.is_replayable = False
        if traits.statistics and (traits.training is None or args[traits.training]):
            args = tuple(
                Statistic(arg) if position in traits.statistics and arg is not None else arg
                for position, arg in enumerate(args)
            )
        op.args = self._describe(args, op)
        op.kwargs = kwargs and dict(zip(kwargs, self._describe(kwargs.values(), op), strict=True))
        for tensor in _written(traits, args, kwargs) if traits.written else ():
            self._before_write(tensor, op)
        if op.is_replayable:
            for index in op.inputs:
                value = self.values[index]
                value.is_read = True
                op.is_pure &= self.ops[value.op].is_pure
            if traits.is_random:
                op.generator = _generator(args, kwargs)
                op.random_state = op.generator.clone_state()
        else:
            op.args, op.kwargs, op.is_pure = [], {}, False
        op.key.append(op.is_replayable)
        op.index = len(self.ops)
        self.ops.append(op)
        return op

    def end(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        """Records what the op made."""
        traits = op.traits
        assert traits is not None
        # Only a custom autograd function turns both off. Its kernels may bypass the dispatcher.
        is_in_function = not (op.is_grad_enabled or _private.is_forward_ad_enabled())
        for tensor in _written(traits, args, kwargs) if traits.written else ():
            buffer = self.buffers.get(id(tensor.untyped_storage())) if has_storage(tensor) else None
            if buffer is not None and self.values[buffer.value].op != op.index:
                self._overwrite(buffer, op, tensor)
        results = (result,) if type(result) is Tensor else flat_results(result)
        for position, tensor in enumerate(results):
            if isinstance(tensor, Tensor) and has_storage(tensor):
                storage = tensor.untyped_storage()
                is_known = id(storage) in self.buffers or id(storage) in self._outsider_indices
                if not (is_known or (traits.written and storage in self._changed_outsiders)):
                    buffer = self._add(op, position, tensor, storage)
                    if is_in_function or traits.makes_blanks:
                        watch(tensor, buffer)
        if self._watched_inputs:
            for tensor, buffer in self._watched_inputs if is_in_function else ():
                watch(tensor, buffer)
            self._watched_inputs.clear()

    def inspect(self, tensor: Tensor, storage: UntypedStorage, buffer: Buffer) -> None:
        """Makes sure that the buffer's value is what the tensor holds, whoever wrote it."""
        if was_bypassed(tensor, storage, buffer) and self.is_replayable(buffer.value):
            op = Op(len(self.ops), None, False)
            op.inputs.append(buffer.value)
            self.ops.append(op)
            self._overwrite(buffer, op, tensor)
            if self.wanted is None or buffer.is_saved or buffer.value in self.wanted:
                self.held[buffer.value] = storage

    def is_replayable(self, index: int) -> bool:
        return self.ops[self.values[index].op].is_replayable

    def storage(self, index: int) -> UntypedStorage:
        """Of a value that the program holds."""
        storage = self.homes[index]()
        assert storage is not None
        return storage

    def adopt(self, index: int, tensor: Tensor) -> None:
        """Takes a tensor that the backward has made again as the home of a value."""
        self.values[index].released = None
        if id(tensor.untyped_storage()) not in self.buffers:
            self._track(index, tensor, tensor.untyped_storage()).is_saved = True

    def hold_copy(self, index: int, storage: UntypedStorage) -> None:
        """For a value whose own storage is about to change."""
        self.held[index] = storage.clone()
        self.live += self.values[index].nbytes

    def forget(self, buffer: Buffer) -> None:
        """Stops counting a buffer that has died, or is about to."""
        if self.buffers.get(buffer.identity) is buffer:
            del self.buffers[buffer.identity]
            value = self.values[buffer.value]
            self.live -= value.nbytes
            if value.released is None:
                value.released = len(self.ops) - 1

    def _describe(self, arguments: Any, op: Op) -> list[Any]:
        described = []
        for argument in arguments:
            if isinstance(argument, Tensor):
                argument = self._describe_tensor(argument, op)
            elif type(argument) is list and argument and type(argument[0]) is not int:
                argument = self._describe(argument, op)
            described.append(argument)
        return described

    def _describe_tensor(self, tensor: Tensor, op: Op) -> View | Whole | None:
        if not has_storage(tensor):
            op.is_replayable &= is_constant(tensor) and not tensor.is_inference()
            return Whole(tensor) if op.is_replayable else None
        storage = tensor.untyped_storage()
        buffer = self.buffers.get(id(storage))
        if buffer is None:
            index = ~self._outsider_index(storage, tensor, op)
        else:
            if buffer.is_watched:
                self._watched_inputs.append((tensor, buffer))
            self.inspect(tensor, storage, buffer)
            op.inputs.append(index := buffer.value)
        shape, dtype = tensor.shape, tensor.dtype
        op.key += index, shape, dtype
        return View((index, dtype, shape, tensor.stride(), tensor.storage_offset()))

    def _outsider_index(self, storage: UntypedStorage, tensor: Tensor, op: Op) -> int:
        index = self._outsider_indices.get(id(storage))
        if index is None:
            index = len(self.outsiders)
            self.outsiders.append(Outsider(storage, tensor, op))
            if self._changed_outsiders and storage in self._changed_outsiders:
                # The next forward will change it again, and may come before this one's backward.
                if storage.nbytes() <= _LARGEST_COPIED_STATE:
                    self._copy_outsider(index)
                else:
                    op.is_replayable = False
                return index
            self._outsider_indices[id(storage)] = index
        return index

    def _copy_outsider(self, index: int) -> None:
        self.outsiders[index].take_copy()
        self.copied_state += self.outsiders[index].nbytes
        self.live += self.outsiders[index].nbytes

    def _before_write(self, tensor: Tensor, op: Op) -> None:
        """Saves what earlier ops read, if it cannot be made again."""
        storage = tensor.untyped_storage() if has_storage(tensor) else None
        buffer = self.buffers.get(id(storage))
        if buffer is not None and self.is_replayable(buffer.value):
            return
        op.is_replayable = False
        if storage is None:
            return
        if buffer is None:
            self._changed_outsiders.add(storage)
            index = self._outsider_indices.pop(id(storage), None)
            if index is not None and self.outsiders[index].first_reader is not op:
                self._copy_outsider(index)
        elif self.values[buffer.value].is_read and buffer.value in self.held:
            self.hold_copy(buffer.value, storage)

    def _overwrite(self, buffer: Buffer, op: Op, tensor: Tensor) -> None:
        storage, old = tensor.untyped_storage(), self.values[buffer.value]
        old.released = op.index - 1
        if self.held.get(buffer.value) is storage:
            del self.held[buffer.value]
        nbytes = storage.nbytes() if tensor.device == self.device else 0
        new = Value(op.index, nbytes, old.dtype, buffer.value)
        if new.nbytes != old.nbytes:
            op.is_replayable = op.is_pure = False
        if op.traits is not None and tensor.nbytes == new.nbytes:
            new.is_mask = self._is_mask(op, tensor)
        self.live += new.nbytes - old.nbytes
        buffer.value, buffer.sequence = len(self.values), op.sequence
        op.outputs.append((buffer.value, WRITTEN))
        self.homes[buffer.value] = buffer
        self.values.append(new)

    def _add(self, op: Op, position: int, tensor: Tensor, storage: UntypedStorage) -> Buffer:
        nbytes = storage.nbytes() if tensor.device == self.device else 0
        value = Value(op.index, nbytes, tensor.dtype)
        value.is_mask = self._is_mask(op, tensor)
        if op.is_replayable and op.traits and op.traits.func is _torch_private.CAST:
            source = op.args[0]
            value.is_weight = not op.inputs and (
                type(source) is Whole or self.outsiders[~source[0]].is_weight
            )
        op.outputs.append((len(self.values), position))
        self.values.append(value)
        return self._track(len(self.values) - 1, tensor, storage)

    def _track(self, index: int, tensor: Tensor, storage: UntypedStorage) -> Buffer:
        buffer = self.buffers[id(storage)] = self.homes[index] = Buffer(storage, self._on_death)
        buffer.identity, buffer.value, buffer.tensor = id(storage), index, weakref.ref(tensor)
        buffer.sequence = self.ops[-1].sequence
        buffer.is_saved = buffer.is_watched = buffer.is_returned = False
        self.live += self.values[index].nbytes
        return buffer

    def _is_mask(self, op: Op, tensor: Tensor) -> bool:
        assert op.traits is not None
        if op.traits.makes_masks or tensor.dtype is torch.bool:
            return True
        is_unary = op.traits.keeps_masks and len(op.inputs) == 1 and len(op.key) == 5
        return is_unary and self.values[op.inputs[0]].is_mask


def _written(traits: Traits, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    given = [args[i] if i < len(args) else kwargs.get(name) for i, name in traits.written]
    return [tensor for tensor in flat_results(given) if isinstance(tensor, Tensor)]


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
