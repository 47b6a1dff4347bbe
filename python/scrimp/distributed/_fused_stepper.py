"""An optimizer of scrimp's between the two stages: decode, step and encode in one kernel."""

import torch
from torch import Tensor

from scrimp import _ops, optim
from scrimp.codecs._builtin import KernelCodec
from scrimp.distributed._bucket import Run
from scrimp.distributed._exchange import owner_residuals, write_values
from scrimp.distributed._ledger import Member
from scrimp.distributed._stepper import Stepper, moves
from scrimp.distributed._stripes import Piece
from scrimp.optim._rule import STATE_BITS, Group
from scrimp.optim._state import State, convert_flat, flat_dtype, flat_length, new_flat, placed


class FusedStepper(Stepper):
    def __init__(self, prototype: optim.FusedOptimizer) -> None:
        self.rules = self._rule = prototype.rule
        self.defaults = prototype.defaults
        self.signed_names = [slot.name for slot in self._rule.slots if slot.signed]

    def complete(self, member: Member) -> None:
        state, group = member.state, self.groups[member.group]
        if state.setdefault("bits", group["state_bits"]) != group["state_bits"]:
            state.update(self._converted(state, member, state["bits"]))
        for slot in self._rule.active_slots(group):
            if slot.name not in state:
                state[slot.name] = new_flat(slot, group, member.owned, member.param.device)
                if slot.restarts_count:
                    state["step"] = 0

    def restored(self, saved: State, member: Member) -> State:
        bits = saved.pop("bits", 32)
        if bits not in STATE_BITS:
            raise ValueError(f"it has {bits!r} bits, but must have 32, 16, 8 or 4")
        shape = flat_dtype(bits), (flat_length(member.owned, bits),)
        expected = {s.name: shape for s in self._rule.slots if s.name in saved or not s.optional}
        found = {k: isinstance(v, Tensor) and (v.dtype, tuple(v.shape)) for k, v in saved.items()}
        if found != expected:
            raise ValueError(f"it holds {found}, but this rank needs {expected}")
        return self._converted(saved, member, bits)

    def from_plain(self, plain: State, count: int | None) -> State:
        state = {
            name: value for name, value in plain.items() if value is not None and name != "order"
        }
        # torch's SGD counts nothing: all that matters to it is whether the buffer has begun.
        return state | {"step": int(state.get("step", bool(state)))}

    def _converted(self, state: State, member: Member, bits: int) -> State:
        group = self.groups[member.group]
        arrays: State = {"bits": group["state_bits"]}
        for slot in self._rule.slots:
            if slot.name in state:
                flat = state[slot.name].to(member.param.device).contiguous()
                flat = convert_flat(flat, bits, arrays["bits"], member.owned, slot.signed)
                arrays[slot.name] = placed(flat, group)
        return arrays

    def kept_share(self, group: Group) -> float:
        decay = float(group["weight_decay"]) if self._rule.decouples_decay(group) else 0.0
        return 1 - float(group["lr"]) * decay

    def write_updates(self, gradients: Run, updates: Run) -> None:
        number = gradients.members[0].group
        group, pieces = self.groups[number], gradients.pieces
        call = self._rule.call(group | {"max_grad_norm": None})
        call.weights = [self.turn.weights[piece.param][piece.span] for piece in pieces]
        call.keys, call.starts = [p.param for p in pieces], [p.start for p in pieces]
        for slot in self._rule.active_slots(group):
            column = (_owned(m.state[slot.name], p, call.state_bits) for p, m in gradients)
            call.state[slot.position].extend(column)
        arguments = call, *gradients.for_kernels(), [m.state["step"] for m in gradients.members]
        scale, codec = self.turn.clips[number], updates.codec
        if isinstance(codec, KernelCodec):
            residuals, name = (
                owner_residuals(updates, moves(group)),
                codec.packet_format(torch.float32),
            )
            _ops.owner_step(
                *arguments,
                residuals,
                updates.packets,
                name,
                scale=scale,
                share=codec.residual_share,
            )
        else:
            values = [torch.empty_like(weights, dtype=torch.float32) for weights in call.weights]
            _ops.owner_step(
                *arguments, [], [v.view(torch.uint8) for v in values], "float32", scale=scale
            )
            write_values(values, updates, self.turn.seed, carries=moves(group))


def _owned(array: Tensor, piece: Piece, bits: int) -> Tensor:
    start = flat_length(piece.owned_start, bits)
    return array[start : start + flat_length(piece.size, bits)]
