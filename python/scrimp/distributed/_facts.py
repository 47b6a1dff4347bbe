"""What the ranks compare, in words that can stand in an error."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

from torch import Tensor

from scrimp._layout import memory_order
from scrimp.distributed._ledger import local_part
from scrimp.optim import _shards
from scrimp.optim._rule import Group


def describe_parameters(params: Sequence[Tensor]) -> list[str]:
    facts = [f"{len(params)} parameters"]
    for number, param in enumerate(params):
        own = local_part(param)
        order = memory_order(own)
        facts.append(
            f"a {'' if param.requires_grad else 'frozen '}parameter {number} of shape "
            f"{tuple(param.shape)}, {param.dtype} and "
            f"{f'dimension order {order}' if order else 'the usual layout'}"
        )
        if _shards.is_dtensor(param):
            facts.append(f"a shard of shape {tuple(own.shape)}, placed as {param.placements}")
    return facts


def describe_group(number: int, group: Group) -> str:
    def plain(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.tolist()
        return [plain(item) for item in value] if isinstance(value, tuple | list) else value

    options = {k: plain(v) for k, v in group.items() if k not in ("params", "param_names")}
    numbers = {k: v for k, v in sorted(options.items()) if isinstance(v, Real | list | None)}
    return (
        f"a group {number} of {len(group['params'])} parameters with lr {numbers.pop('lr', None)}, "
        f"codec {group['codec']} and options {numbers}"
    )
