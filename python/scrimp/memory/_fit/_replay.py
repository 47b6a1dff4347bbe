"""Runs recorded ops again."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import UntypedStorage

from scrimp import _torch_private
from scrimp._torch_private import recording as _private
from scrimp.memory._fit._records import WRITTEN, Op, Statistic, View, Whole, flat_results
from scrimp.memory._fit._stash import Stash
from scrimp.memory._fit._tape import Tape


@contextmanager
def replaying() -> Iterator[None]:
    """The tape holds ops as autocast left them, so it must not act again."""
    with _private.without_autocast(), torch.no_grad():
        yield


def replay(
    tape: Tape, op: Op, inputs: Mapping[int, UntypedStorage], *, in_place: bool = False
) -> dict[int, UntypedStorage]:
    """The op's values. Only with `in_place` may it change an input."""
    assert op.traits is not None
    made, operands = {}, {index: inputs[index] for index in op.inputs}
    for index, position in op.outputs:
        if position == WRITTEN:
            old = tape.values[index].overwrites
            made[index] = operands[old] = inputs[old] if in_place else inputs[old].clone()
    args = _build(op.args, tape, op, operands)
    kwargs = {name: _build(value, tape, op, operands) for name, value in op.kwargs.items()}
    generator = op.generator
    if generator is not None:
        state = generator.get_state()
        generator.set_state(op.random_state.get_state())
    try:
        # oneDNN's recurrent layers make their workspace only while gradients are enabled.
        with torch.set_grad_enabled(op.is_grad_enabled):
            results = list(flat_results(op.traits.call(*args, **kwargs)))
    finally:
        if generator is not None:
            generator.set_state(state)
    for index, position in op.outputs:
        if position != WRITTEN:
            made[index] = results[position].untyped_storage()
    return made


def _build(argument: Any, tape: Tape, op: Op, operands: Mapping[int, UntypedStorage]) -> Any:
    kind = type(argument)
    if kind is View:
        index = argument[0]
        if index >= 0:
            return argument.over(operands[index])
        if tape.outsiders[~index].is_changed():
            raise _changed_input(op, argument[2])
        return argument.over(tape.outsiders[~index].storage)
    if kind is Whole:
        if _torch_private.version(argument.tensor) != argument.version:
            raise _changed_input(op, argument.tensor.shape)
        return argument.tensor.detach()
    if kind is Statistic:
        return argument.tensor.clone()
    return [_build(item, tape, op, operands) for item in argument] if kind is list else argument


def _changed_input(op: Op, shape: torch.Size) -> RuntimeError:
    assert op.traits is not None
    return RuntimeError(
        f"a tensor of shape {tuple(shape)} has been modified by an inplace operation since the "
        f"forward, and memory.fit needs it to run {op.traits.name} again. Change it after the "
        "backward, or change a clone of it"
    )


def recover(tape: Tape, stash: Stash, wanted: int) -> UntypedStorage:
    """Makes a value that no schedule has foreseen, and leaves nothing else behind."""
    if wanted in tape.held:
        return tape.held[wanted]
    if wanted in stash:
        return stash.load(wanted)
    found: dict[int, UntypedStorage] = {}
    indices, uses, missing = set(), Counter([wanted]), [wanted]
    while missing:
        op = tape.ops[tape.values[missing.pop()].op]
        if op.index in indices:
            continue
        if not op.is_replayable:
            raise RuntimeError(
                "memory.fit has freed a tensor that this backward needs and that cannot be made "
                "again. Pass retain_graph=True to the earlier backward"
            )
        indices.add(op.index)
        uses.update(op.inputs)
        missing += (i for i in op.inputs if i not in tape.held and not stash.is_exact(i))
    for op in (tape.ops[index] for index in sorted(indices)):
        for index in op.inputs:
            if index not in found:
                found[index] = tape.held[index] if index in tape.held else stash.load(index)
        found |= {i: storage for i, storage in replay(tape, op, found).items() if uses[i]}
        for index in op.inputs:
            uses[index] -= 1
            if not uses[index]:
                del found[index]
    return found[wanted]


def mark_lost(tape: Tape, stash: Stash) -> None:
    """Marks the ops that can no longer be replayed, since an input of theirs is gone for good."""
    for op in tape.ops:
        if op.is_replayable and not op.is_pure:
            op.is_replayable = all(
                i in tape.held or stash.is_exact(i) or tape.is_replayable(i) for i in op.inputs
            )
