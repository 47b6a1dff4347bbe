"""Loads and exports optimizer state, checking all of it before anything changes."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from scrimp._pages import Churn, trim_heap
from scrimp._swap.snapshot import with_plain_tensors
from scrimp.optim import _eager, _edits, _shards, _state
from scrimp.optim._rule import STATE_BITS, Group, GroupRules, Rule
from scrimp.optim._state import DESCRIPTIONS, State

StateDict = dict[str, Any]

FORMAT_VERSION = 1
PACKED_KEY = "scrimp_packed_state"
"""Where a trainer's checkpoint keeps a state dict that torch's optimizers would misread."""

# These say how this process works, not where training stands, so a checkpoint leaves them alone.
_KEPT_ON_LOAD = (
    "state_bits",
    "step_in_backward",
    "offload",
    "format_version",
    "foreach",
    "fused",
    "capturable",
    "differentiable",
    "codec",
    "ns_dtype",
)
_EXTRAS = ("state_bits", "max_grad_norm", "stochastic_rounding", "step_in_backward", "offload")


def load(
    optimizer: Optimizer,
    state_dict: StateDict,
    rule: GroupRules,
    restore: Callable[[StateDict], dict[Tensor, State]],
) -> None:
    """torch's load_state_dict and the user's hooks, with `restore` to make the new state.

    torch would cast all state to the parameter's dtype, so the state goes around it.
    """
    restored: defaultdict[Tensor, State] = defaultdict(dict)

    def take_state(_: Optimizer, saved: StateDict) -> StateDict:
        saved = saved.get(PACKED_KEY, saved)
        groups = merged_groups(optimizer.param_groups, saved, rule)
        with torch.no_grad():
            restored.update(restore(saved))
        return {"state": {}, "param_groups": groups}

    def give_state(_: Optimizer) -> None:
        optimizer.state = restored

    with (
        optimizer.register_load_state_dict_pre_hook(take_state),
        optimizer.register_load_state_dict_post_hook(give_state, prepend=True),
    ):
        Optimizer.load_state_dict(optimizer, state_dict)


def require_readable_version(version: object, newest: int) -> None:
    if version not in range(1, newest + 1):
        raise ValueError(
            f"the checkpoint has format version {version!r}, and this scrimp reads up to "
            f"{newest}; upgrade scrimp"
        )


def merged_groups(live_groups: list[Group], saved: StateDict, rule: GroupRules) -> list[Group]:
    if not {"state", "param_groups"} <= saved.keys():
        raise ValueError(
            f"this is not an optimizer's state_dict(): its keys begin {list(saved)[:4]}"
        )
    if not (
        isinstance(saved["state"], Mapping)
        and isinstance(saved["param_groups"], list | tuple)
        and all(isinstance(g, Mapping) and "params" in g for g in saved["param_groups"])
    ):
        raise ValueError(
            'the checkpoint is damaged: "state" must be a dict, and "param_groups" a list of dicts '
            'with "params"; load another'
        )
    for group in saved["param_groups"]:
        require_readable_version(group.get("format_version", FORMAT_VERSION), FORMAT_VERSION)
    sizes = [[len(g["params"]) for g in groups] for groups in (saved["param_groups"], live_groups)]
    if sizes[0] != sizes[1]:
        what = "number" if len(sizes[0]) != len(sizes[1]) else "size"
        raise ValueError(
            f"loaded state dict has a different {what} of parameter groups: its groups hold "
            f"{sizes[0]} parameters, and the optimizer's hold {sizes[1]}"
        )
    merged: list[Group] = []
    for live, group in zip(live_groups, saved["param_groups"], strict=True):
        own, saver = rule.for_group(live), rule.for_group(group)
        missing = [key for key in saver.telltale_keys if key not in group]
        if missing:
            raise ValueError(
                f"the checkpoint is for another rule than {rule.name}: its groups have no "
                f"{missing}; load it into the kind of optimizer that saved it"
            )
        if own is not saver:
            raise ValueError(
                f"the checkpoint's group {len(merged)} is for the rule {saver.name}, and the "
                f"optimizer's is for {own.name}; build the groups as they were when it was saved"
            )
        if foreign := [key for key in rule.foreign_keys if key in group and key not in live]:
            raise ValueError(
                f"the checkpoint is for another rule than {rule.name}: its groups have {foreign}; "
                "load it into the kind of optimizer that saved it"
            )
        kept = {key: live[key] for key in _KEPT_ON_LOAD if key in live}
        if group.get("max_grad_norm") is None:
            # Clipping is often added on resuming, after a run without it has diverged.
            kept["max_grad_norm"] = live["max_grad_norm"]
        merged.append(live | group | kept | dict(rule.fixed_options))
        try:
            own.check(merged[-1])
        except TypeError as error:
            options = {key: value for key, value in group.items() if key != "params"}
            raise ValueError(
                f"the checkpoint has an option of the wrong type among {options} ({error}); "
                "correct it, or load another"
            ) from None
    return merged


def by_number(states: Mapping[Any, State]) -> dict[Any, State]:
    """Distributed checkpoint loads tensors in place, but other values under "0" beside 0."""

    def merged(old: Any, new: Any) -> Any:
        if not (isinstance(old, dict) and isinstance(new, dict)):
            return new
        return old | {key: merged(old.get(key), value) for key, value in new.items()}

    twins = {str(key): key for key in states if isinstance(key, int)}
    kept = {key: state for key, state in states.items() if key not in twins}
    return kept | {
        n: merged(states[n], states[text]) for text, n in twins.items() if text in states
    }


def saved_states(
    groups: list[Group], saved: StateDict
) -> Iterator[tuple[int, Tensor, Group, State]]:
    """Each parameter that has saved state, with its number, its live group and that state."""
    live = [(param, group) for group in groups for param in group["params"]]
    names = [name for group in saved["param_groups"] for name in group["params"]]
    states = by_number(saved["state"])
    strays = states.keys() - set(names)
    if strays:
        raise ValueError(f"the checkpoint has state for {list(strays)}, which are in no group")
    for number, (name, (param, group)) in enumerate(zip(names, live, strict=True)):
        if states.get(name):
            yield number, param, group, states[name]


def restore_states(
    groups: list[Group], saved: StateDict, rule: Rule, live: dict[Tensor, State] | None = None
) -> dict[Tensor, State]:
    """Resident state takes its place in `live` as it is made, so that both are never held."""
    if "exchange" in saved["param_groups"][0]:
        raise ValueError(
            "the checkpoint is one rank's part of a ShardedOptimizer; use its full_state_dict()"
        )
    entries = list(saved_states(groups, saved))
    # Our rules differ in their groups' options, so in a checkpoint of ours a key that the rule
    # does not know is one that the user has added.
    is_ours = all("format_version" in group for group in saved["param_groups"])

    def known(group: Group) -> set[str]:
        return {"step", *DESCRIPTIONS, *(slot.name for slot in rule.for_group(group).slots)}

    for number, param, group, state in entries:
        name = f"the checkpoint's state for parameter {number}"
        if not isinstance(state, Mapping):
            raise ValueError(f"{name} is a {type(state).__name__}, but must be a dict")
        if not is_ours and (strays := sorted(state.keys() - known(group))):
            raise ValueError(f"{name} has {strays}, so it is for another rule than {rule.name}")
        _check_state(dict(state), param, rule.for_group(group), name)
    restored, churn = {}, Churn()
    trim_heap()
    # A full disk has to leave all as it was, so what goes to a disk comes first.
    for _, param, group, state in sorted(entries, key=lambda entry: entry[2]["offload"] is None):
        state = dict(state)
        restored[param] = _copied(state, param, rule, group, group["state_bits"])
        if live is not None and group["offload"] is None:
            live[param] = restored[param]
        churn.add(param.nbytes)
        for key in (key for key in state if key not in known(group)):
            value = state[key]
            is_tensor = isinstance(value, Tensor)
            restored[param][key] = (
                value.to(param.device, copy=True) if is_tensor else copy.deepcopy(value)
            )
    return {param: restored[param] for _, param, _, _ in entries}


def _copied(state: State, param: Tensor, rule: Rule, group: Group, bits: int) -> State:
    rule = rule.for_group(group)
    if _eager.is_eager(param, group):
        return _eager.copied(state, param, rule, group)
    return _state.converted(state, param, rule, group, bits)


def _check_state(state: State, param: Tensor, rule: Rule, name: str) -> None:
    bits, step = state.get("bits", 32), state.get("step", 0)
    if not _edits.is_count(step):
        step = step.tolist() if isinstance(step, Tensor) else step
        raise ValueError(f"{name} has step {step!r}, but must have one count from 0 up")
    needed = {slot.name for slot in rule.slots if not slot.optional}
    missing = [key for key in sorted(needed and {"step", *needed}) if state.get(key) is None]
    if missing:
        raise ValueError(f"{name} lacks {missing}, so it is cut or for another rule")
    if bits not in STATE_BITS:
        raise ValueError(f"{name} has {bits!r} bits, but must have 32, 16, 8 or 4")

    shape, local_shape = tuple(param.shape), tuple(_shards.local(param).shape)
    if _state.is_packed(bits):
        order = _state.order_of(state, param)
        saved_shape = tuple(torch.as_tensor(state.get("shape", [-1])).tolist())
        if saved_shape != shape:
            raise ValueError(f"{name} has shape {saved_shape}, but the parameter has {shape}")
        if order and sorted(order) != list(range(param.dim())):
            raise ValueError(f"{name} has order {order}, which does not fit shape {shape}")
        shape, local_shape = _state.packed_shapes(param, bits)
    elif param.is_complex() and bits == 16:
        shape, local_shape = (*shape, 2), (*local_shape, 2)
    for slot in rule.slots:
        array = state.get(slot.name)
        if array is None:
            continue
        is_complex = param.is_complex() and bits == 32
        if not isinstance(array, Tensor) or not _has_dtype_for(array, bits, is_complex):
            kind = getattr(array, "dtype", type(array))
            raise ValueError(f"{name} has {slot.name} of {kind}, which {bits}-bit state is not")
        if array.shape != shape:
            raise ValueError(
                f"{name} has {slot.name} of shape {tuple(array.shape)}, but needs {shape}"
            )
        if _shards.local(array).shape != local_shape:
            raise ValueError(
                f"{name} has a shard of shape {tuple(_shards.local(array).shape)}, but this rank "
                f"needs {local_shape}; load it through torch.distributed.checkpoint"
            )


def _has_dtype_for(array: Tensor, bits: int, is_complex: bool) -> bool:
    if _state.is_packed(bits):
        return array.dtype == torch.uint8
    return array.is_complex() if is_complex else array.is_floating_point()


@torch.no_grad()
def export(groups: list[Group], saved: StateDict, rule: Rule) -> StateDict:
    """`saved` with fp32 state, and without what torch's optimizers do not know."""
    names = [name for group in saved["param_groups"] for name in group["params"]]
    states = {}
    for number, param, group, state in saved_states(groups, saved):
        plain = _copied(state, param, rule, group, 32)
        plain["step"] = plain["step"].cpu()
        states[names[number]] = {k: v for k, v in plain.items() if k not in DESCRIPTIONS}
    return {"state": with_plain_tensors(states), "param_groups": plain_groups(saved)}


def plain_groups(saved: StateDict) -> list[Group]:
    """A checkpoint's groups, without the options that torch's optimizers do not know."""
    dropped = (*_EXTRAS, "format_version", "exchange", "ns_dtype")
    return [{k: v for k, v in g.items() if k not in dropped} for g in saved["param_groups"]]
