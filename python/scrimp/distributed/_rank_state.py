"""What one rank keeps for one parameter. docs/formats.md describes it.

"residual" covers the whole parameter. "owner_residual" and the rule's arrays cover the pieces that
this rank owns, end to end.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from scrimp.optim._rule import STATE_BITS, Group, Rule
from scrimp.optim._state import State, convert_flat, flat_dtype, flat_length, new_flat


@dataclass(frozen=True)
class Share:
    """One rank's share of one parameter."""

    size: int
    owned: int
    has_residuals: bool
    device: torch.device

    def _residual_sizes(self) -> dict[str, int]:
        return {"residual": self.size, "owner_residual": self.owned} if self.has_residuals else {}

    def complete(self, state: State, rule: Rule, group: Group) -> None:
        """Creates whatever the group's options now need, at the width that they ask for."""
        if not state:
            state.update(step=0, bits=group["state_bits"])
            for name, size in self._residual_sizes().items():
                state[name] = torch.zeros(size, dtype=torch.float32, device=self.device)
        if state["bits"] != group["state_bits"]:
            state.update(self._arrays_at(group["state_bits"], state, rule))
        for slot in rule.active_slots(group):
            if slot.name not in state:
                state[slot.name] = new_flat(slot, group, self.owned, self.device)
                if slot.restarts_count:
                    state["step"] = 0

    def restored(self, saved: State, rule: Rule, group: Group, name: str) -> State:
        """A checked copy of saved state."""
        step, bits = saved.get("step"), saved.get("bits")
        if not isinstance(step, int) or step < 0 or bits not in STATE_BITS:
            raise ValueError(f"{name} has step {step!r} and bits {bits!r}, so it is damaged")
        expected = {key: (torch.float32, (size,)) for key, size in self._residual_sizes().items()}
        for slot in rule.slots:
            if slot.name in saved or not slot.optional:
                expected[slot.name] = flat_dtype(bits), (flat_length(self.owned, bits),)
        found = {k: (v.dtype, tuple(v.shape)) for k, v in saved.items() if isinstance(v, Tensor)}
        if found != expected:
            raise ValueError(f"{name} holds {found}, but this rank needs {expected}")
        residuals = {key: saved[key].to(self.device, copy=True) for key in self._residual_sizes()}
        return {"step": step} | residuals | self._arrays_at(group["state_bits"], saved, rule)

    def _arrays_at(self, bits: int, state: State, rule: Rule) -> State:
        arrays: State = {"bits": bits}
        for slot in rule.slots:
            if slot.name in state:
                flat = state[slot.name].to(self.device).contiguous()
                arrays[slot.name] = convert_flat(flat, state["bits"], bits, self.owned, slot)
        return arrays
