"""The linear scaling rule of Goyal et al. (2017), with its gradual warm-up."""

from typing import Any

from torch.optim import Optimizer

from scrimp._numbers import whole_numbers
from scrimp.optim._checkpoint import StateDict
from scrimp.optim._rule import Group


class LinearScaling:
    """Multiplies the learning rate by the batch's size over `base_size` (Goyal et al., 2017).

    Call `resize` when the batch changes. The factor acts only inside `optimizer.step()`. So any
    scheduler works beside it, and the groups and checkpoints keep the unscaled rate.

    Args:
        optimizer: any optimizer without `step_in_backward`. Its steps count the warm-up.
        base_size: the batch size that the learning rate was tuned for.
        warmup_steps: after `resize`, the factor climbs in a straight line over this many steps.
        power: 1 for the linear rule, 0.5 for the square root, which suits Adam, or 0 for none.
    """

    def __init__(
        self, optimizer: Optimizer, base_size: int, *, warmup_steps: int = 10, power: float = 1.0
    ) -> None:
        whole_numbers(1, base_size=base_size)
        whole_numbers(0, warmup_steps=warmup_steps)
        if not (isinstance(power, int | float) and 0 <= power <= 1):
            raise ValueError(f"power is {power!r}, but must be from 0 to 1")
        for group in optimizer.param_groups:
            if power and (group.get("step_in_backward") or group.get("lr") is None):
                raise ValueError(
                    "the rate is scaled inside step(), which needs an lr in every group and rules "
                    "out step_in_backward=True; change the optimizer, or pass power=0"
                )
        self.base_size, self.warmup_steps, self.power = base_size, warmup_steps, power
        self.size, self._start, self._steps = base_size, 1.0, warmup_steps
        self._unscaled: list[tuple[Group, Any]] = []
        self._handles = [
            optimizer.register_step_pre_hook(self._scale),
            optimizer.register_step_post_hook(self._count),
        ]

    @property
    def factor(self) -> float:
        """What the next step's learning rate is multiplied by."""
        return self._factor_after(self._steps + 1)

    def resize(self, size: int) -> None:
        """Says that batches have `size` rows from now on. A smaller one needs no warm-up."""
        whole_numbers(1, size=size)
        if size != self.size:
            self._start, self._steps, self.size = self._factor_after(self._steps), 0, size

    def remove(self) -> None:
        """Stops scaling, and leaves the optimizer as it was."""
        self._unscale()
        for handle in self._handles:
            handle.remove()

    def state_dict(self) -> StateDict:
        """The size, and how far the warm-up has come."""
        return {"size": self.size, "start": self._start, "steps": self._steps}

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Restores the size and the warm-up from what `state_dict()` returned."""
        self.size, self._start, self._steps = (state_dict[k] for k in ("size", "start", "steps"))

    def _factor_after(self, steps: int) -> float:
        goal: float = (self.size / self.base_size) ** self.power
        if steps >= self.warmup_steps or goal <= self._start:
            return goal
        return self._start + (goal - self._start) * steps / self.warmup_steps

    def _scale(self, optimizer: Optimizer, *_: object) -> None:
        # A step that raised never came to its post-hook.
        self._unscale()
        self._unscaled = [(group, group.get("lr")) for group in optimizer.param_groups]
        if self.factor != 1:
            for group, rate in self._unscaled:
                group["lr"] = rate * self.factor

    def _count(self, *_: object) -> None:
        # A subclass's step may call its parent's, and so the hooks twice.
        self._steps += bool(self._unscaled)
        self._unscale()

    def _unscale(self) -> None:
        for group, rate in self._unscaled:
            if rate is not None:
                group["lr"] = rate
        self._unscaled = []
