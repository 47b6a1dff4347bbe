"""How Python describes an update rule of csrc/optim/rules.h."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor

from scrimp._layout import ordered
from scrimp._ops import RuleCall

if TYPE_CHECKING:
    from scrimp.optim._batch import Batch

Group = dict[str, Any]
State = dict[str, Any]
Number = float | Tensor

STATE_BITS = (32, 16, 8, 4)

# Each option, with the only value that it may then have.
_RULED_OUT_BY_DIFFERENTIABLE = (
    ("state_bits", 32),
    ("max_grad_norm", None),
    ("step_in_backward", False),
    ("offload", None),
)


@dataclass(frozen=True)
class Slot:
    """One array of state: its name, which is torch's, and its place among the kernel's three."""

    name: str
    position: int
    signed: bool = False
    optional: bool = False
    """Whether only some options need it."""
    initial_key: str | None = None
    """The group option that holds its first value, if that is not zero."""
    restarts_count: bool = False
    """Whether the rule treats the step after its creation as the first."""


class GroupRules(ABC):
    """What an optimizer asks of its parameter groups."""

    name: str
    telltale_keys: tuple[str, ...]
    """Group options that tell this rule's checkpoints from those of torch's other optimizers."""
    foreign_keys: tuple[str, ...] = ()
    """Options that only other rules have, for a rule that has none of its own to be told by."""
    fixed_options: tuple[tuple[str, Any], ...] = ()
    """Options that no checkpoint overrides."""

    @abstractmethod
    def check(self, group: Group) -> None:
        """Raises if an option is invalid."""

    def for_group(self, group: Group) -> "GroupRules":
        """The rule that steps this group, in an optimizer that has more than one."""
        return self

    def group_defaults(self) -> Group:
        """What a new group gets in place of the optimizer's defaults."""
        return {}

    def check_param(self, param: Tensor, *, is_stepping: bool) -> None:  # noqa: B027
        """Raises if the rule cannot step a parameter of this kind."""

    def admit(self, group: Group, defaults: Group) -> None:
        """Checks the options of a new group, and gives it those that are its rule's own."""
        rule = self.for_group(defaults | group)
        rule.check(defaults | rule.group_defaults() | group)
        group.update(rule.group_defaults() | group)


class Rule(GroupRules):
    slots: ClassVar[tuple[Slot, ...]]
    sparse_error: ClassVar[str | None] = None
    batch_type: ClassVar["type[Batch] | None"] = None
    """What steps a rule that is not elementwise, and so is more than one call of the kernel."""

    def for_group(self, group: Group) -> "Rule":
        return self

    @abstractmethod
    def active_slots(self, group: Group) -> tuple[Slot, ...]:
        """The state that the group's options need."""

    @abstractmethod
    def own_hypers(self, group: Group) -> tuple[Number, ...]:
        """What the rule's prepare() reads, in its order."""

    @abstractmethod
    def check_own(self, group: Group) -> None:
        """Raises torch's errors for the rule's own options."""

    @abstractmethod
    def step_eagerly(self, group: Group, param: Tensor, gradient: Tensor, state: State) -> None:
        """One step in torch's own ops, on complete state of the parameter's dtype."""

    def decouples_decay(self, group: Group) -> bool:
        return False

    def call(self, group: Group) -> RuleCall:
        """A call with the group's options as they are now, and no tensors yet."""
        hyper = (
            group["lr"],
            group["weight_decay"],
            self.decouples_decay(group),
            bool(group["maximize"]),
            group["max_grad_norm"] or 0.0,
            *self.own_hypers(group),
        )
        return RuleCall(self.name, hyper, group["state_bits"])

    def check(self, group: Group) -> None:
        if isinstance(group["lr"], Tensor) and group["lr"].numel() != 1:
            raise ValueError("Tensor lr must be 1-element")
        require_non_negative(group["lr"], "learning rate")
        require_non_negative(group["weight_decay"], "weight_decay value")
        self.check_own(group)
        if group.get("fused") and group["differentiable"]:
            raise RuntimeError("`fused` does not support `differentiable`")
        if group.get("fused") and group["foreach"]:
            raise RuntimeError("`fused` and `foreach` cannot be `True` together.")
        bits = group["state_bits"]
        if not isinstance(bits, int) or bits not in STATE_BITS:
            raise ValueError(f"Invalid state_bits: {bits!r}; choose 32, 16, 8 or 4")
        check_max_grad_norm(group["max_grad_norm"])
        self.check_combinations(group)

    def check_combinations(self, group: Group) -> None:
        """Raises for options that rule each other out. It reads no tensor."""
        for option, plain in _RULED_OUT_BY_DIFFERENTIABLE if group["differentiable"] else ():
            if group[option] != plain:
                raise ValueError(
                    f"differentiable=True needs a step that autograd can follow, which rules out "
                    f"{option}={group[option]!r}; drop one of them"
                )
        max_norm = group["max_grad_norm"]
        if max_norm is not None and group["step_in_backward"]:
            raise ValueError(
                f"max_grad_norm={max_norm} needs every gradient before the first step, so it rules "
                "out step_in_backward=True; drop one of them"
            )


class DecoupledRule(Rule):
    """A rule that torch lacks. It always uses all its state, and its weight decay is decoupled."""

    @abstractmethod
    def direction(self, group: Group, gradient: Tensor, arrays: list[Tensor], step: int) -> Tensor:
        """Advances real arrays of state in place, and returns what the rate multiplies."""

    def active_slots(self, group: Group) -> tuple[Slot, ...]:
        return self.slots

    def decouples_decay(self, group: Group) -> bool:
        return True

    def step_eagerly(self, group: Group, param: Tensor, gradient: Tensor, state: State) -> None:
        if gradient.is_sparse:
            raise RuntimeError(self.sparse_error)
        tensors = param, -gradient if group["maximize"] else gradient
        weights, gradient, *arrays = (
            ordered(t, ()) for t in (*tensors, *(state[s.name] for s in self.slots))
        )
        state["step"] += 1
        direction = self.direction(group, gradient, arrays, int(state["step"]))
        # A clone, since autograd may have to keep the weights as they were.
        weights.sub_(group["lr"] * (direction + group["weight_decay"] * weights.clone()))


def as_lists(state: State, *keys: str) -> list[list[Tensor]]:
    """Arguments for torch's functional optimizers, which take a list for each kind of state."""
    return [[] if state.get(key) is None else [state[key]] for key in keys]


def chosen(group: Group, *keys: str) -> dict[str, Any]:
    """Those options, and the ones that all of torch's functional optimizers take."""
    return {key: group[key] for key in ("lr", "weight_decay", "maximize", *keys)}


def check_betas(betas: Sequence[Number], count: int) -> None:
    if len(betas) != count:
        raise ValueError(f"Invalid betas: {betas}; pass {count} numbers")
    for i, beta in enumerate(betas):
        if isinstance(beta, Tensor) and beta.numel() != 1:
            raise ValueError(f"Tensor betas[{i}] must be 1-element")
        if not 0.0 <= beta < 1.0:
            raise ValueError(f"Invalid beta parameter at index {i}: {beta}")


def check_max_grad_norm(value: object) -> None:
    if value is not None and not (isinstance(value, Real) and float(value) > 0):
        raise ValueError(f"Invalid max_grad_norm: {value!r}; pass a number above 0, or None")


def require_non_negative(value: Number, name: str) -> None:
    if not 0.0 <= value < math.inf:
        raise ValueError(f"Invalid {name}: {value}; it must be finite and at least 0")
