"""Which new gradients outlast their arrival. One that a hook uses and frees takes no room."""

import warnings
from collections.abc import Iterable

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from scrimp._hooks import claimant
from scrimp._swap.tensor import is_offloaded
from scrimp._torch_private.recording import has_accumulate_hooks
from scrimp.memory._planning.fsdp import Units


def lacks_gradient(leaf: Tensor) -> bool:
    """Whether a backward would allocate one for it on the device."""
    return leaf.grad is None and not is_offloaded(leaf)


def waiting_bytes(leaves: Iterable[Tensor]) -> int:
    """What the gradients that count as freed may take at any time in the backward."""
    return sum(owner.waiting_bytes for owner in set(map(claimant, leaves)) if owner is not None)


class GradientHooks:
    """Asks our optimizers whether they free gradients, and watches what other hooks do.

    Leaves are known by id, since `torch.utils.swap_tensors` refuses one with a weak reference.
    """

    def __init__(self) -> None:
        self._frees: dict[int, bool] = {}
        self._watches: dict[int, RemovableHandle] = {}
        self.units: Units | None = None
        """FSDP frees gradients too, with no hook on their leaves."""

    def frees(self, leaf: Tensor) -> bool:
        if self.units and self.units.frees(leaf):
            return True
        if not has_accumulate_hooks(leaf):
            return False
        if (owner := claimant(leaf)) is not None:
            return owner.frees_gradients
        return self._frees.get(id(leaf), False)

    def watch(self, leaves: Iterable[Tensor]) -> list[Tensor]:
        """Sees what hooks do in the next backward. Returns the leaves never seen before."""
        hooked = [leaf for leaf in leaves if has_accumulate_hooks(leaf) and lacks_gradient(leaf)]
        foreign = [leaf for leaf in hooked if claimant(leaf) is None]
        for leaf in foreign:
            if id(leaf) in self._watches:
                self._watches[id(leaf)].remove()
            self._watches[id(leaf)] = leaf.register_post_accumulate_grad_hook(self._see)
        return [leaf for leaf in foreign if id(leaf) not in self._frees]

    def assume_freed(self, leaves: Iterable[Tensor]) -> None:
        """Until a backward shows otherwise."""
        self._frees |= dict.fromkeys(map(id, leaves), True)

    def _see(self, leaf: Tensor) -> None:
        if leaf.grad is not None and self._frees.get(id(leaf)):
            warnings.warn(
                "this step is over its budget, which counted on a hook to free a gradient that it "
                "has kept. Set the gradient to None in the hook, or raise the budget",
                stacklevel=1,
            )
        self._frees[id(leaf)] = leaf.grad is None
        self._watches.pop(id(leaf)).remove()
