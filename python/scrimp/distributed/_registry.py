"""The exchanges that live in a model's hooks, so that whoever restores the model can find them."""

import weakref
from typing import Any

from torch import nn

_exchanges: weakref.WeakKeyDictionary[nn.Module, weakref.ref[Any]] = weakref.WeakKeyDictionary()


def note(module: nn.Module, exchange: object) -> None:
    _exchanges[module] = weakref.ref(exchange)


def exchanges_in(model: nn.Module) -> list[Any]:
    found = (_exchanges[module]() for module in model.modules() if module in _exchanges)
    return [exchange for exchange in dict.fromkeys(found) if exchange is not None]
