"""Gives a plan's hooks a place outside the compiler, for a model that was compiled in place."""

from functools import partial, wraps
from typing import Any

from torch import nn

from scrimp._torch_private import compiling


class Shell(nn.Module):
    """Each call of the model goes through this module, until `remove`.

    `model.compile()` compiles the model's own hooks too, and by then no step can start.
    Like that compiled call, a shell is no part of the model's state, its copies or its pickles.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        call = compiling.compiled_call(model)
        assert call is not None
        self._call, self._models = call, [model]  # In a list, it is no submodule.
        # It passes for the compiled call, so that a survey of the model still finds that.
        self._entry = wraps(call)(partial(self))
        compiling.set_compiled_call(model, self._entry)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def remove(self) -> None:
        if compiling.compiled_call(self._models[0]) is self._entry:
            compiling.set_compiled_call(self._models[0], self._call)
