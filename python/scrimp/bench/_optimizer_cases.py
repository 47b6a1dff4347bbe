"""Whole calls of `optimizer.step()`, beside torch's fused steps and other libraries'."""

import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.testing import assert_close

from scrimp import optim, reference
from scrimp.bench.workload import CHECKED, Contender, gpt2_tensors, lazy_peer
from scrimp.optim._state import is_packed

_OTHER_LIBRARIES = {
    ("AdamW", 8): [("bitsandbytes", "AdamW8bit"), ("torchao", "AdamW8bit")],
    ("AdamW", 4): [("torchao", "AdamW4bit")],
    ("Lion", 8): [("bitsandbytes", "Lion8bit")],
    ("AdEMAMix", 8): [("bitsandbytes", "AdEMAMix8bit")],
    ("SGD", 8): [("bitsandbytes", "SGD8bit")],
}
# The gap between two levels of state: relative, and as a share of the largest value.
_GAPS = {32: (1e-5, 1e-7), 16: (2**-7, 1e-7), 8: (2**-4, 2**-11), 4: (1, 1 / 11)}


def state_bytes(optimizer: torch.optim.Optimizer) -> int:
    states = optimizer.state.values()
    return sum(v.nbytes for state in states for v in state.values() if isinstance(v, Tensor))


@dataclass
class OptimizerCase:
    name: str
    options: dict[str, Any] = field(default_factory=dict)
    """For both libraries."""
    extras: dict[str, Any] = field(default_factory=dict)
    """For ours alone."""
    dtype: torch.dtype | None = None
    """For our weights alone, whatever is asked for."""
    tensors: Callable[[int, torch.device], list[Tensor]] = gpt2_tensors

    def __call__(self, size: int, device: torch.device, dtype: torch.dtype) -> list[Contender]:
        params = self._params(size, device, self.dtype or dtype)
        ours = getattr(optim, self.name)(params, **self.options, **self.extras)
        _check_two_steps(ours, params)
        count, held = sum(p.numel() for p in params), state_bytes(ours)
        passes = 4 if "max_grad_norm" in self.extras else 3
        moved = passes * count * params[0].itemsize + 2 * held
        if params[0].dtype != dtype:
            params = self._params(size, device, dtype)
        contenders = [Contender("scrimp", ours.step, moved, held / count), self._torch(params)]
        bits = self.extras.get("state_bits", 32)
        for library, name in _OTHER_LIBRARIES.get((self.name, bits), []):
            if importlib.util.find_spec(library):
                prepare = partial(self._other, library, name, params)
                contenders.append(lazy_peer(library, prepare, compiles=library == "torchao"))
        return contenders

    def _other(self, library: str, name: str, params: list[Tensor]) -> Callable[[], object]:
        kind = getattr(importlib.import_module(f"{library}.optim"), name)
        step: Callable[[], object] = kind(params, **self.options).step
        return step

    def _params(self, size: int, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        params = [tensor.to(dtype).requires_grad_() for tensor in self.tensors(size, device)]
        for param in params:
            param.grad = torch.randn_like(param)
        return params

    def _torch(self, params: list[Tensor]) -> Contender:
        # torch has no fused RMSprop, and 2.11 no fused Adagrad for CUDA.
        is_fused = self.name != "RMSprop" and not (self.name == "Adagrad" and params[0].is_cuda)
        kind = "fused" if is_fused else "foreach"
        # Someone who takes up a rule that torch lacks is most likely to come from AdamW.
        name = self.name if hasattr(torch.optim, self.name) else "AdamW"
        label = kind if name == self.name else f"{kind} {name}"
        max_norm = self.extras.get("max_grad_norm")

        def prepare() -> Callable[[], object]:
            peer = getattr(torch.optim, name)(params, **self.options, **{kind: True})

            def step() -> None:
                if max_norm is not None:
                    torch.nn.utils.clip_grad_norm_(params, max_norm, foreach=True)
                peer.step()

            return step

        return lazy_peer(f"torch {label}" if max_norm is None else f"torch clip + {kind}", prepare)


@torch.no_grad()
def _check_two_steps(ours: optim.FusedOptimizer, params: list[Tensor]) -> None:
    group = ours.param_groups[0]
    bits, hyper = group["state_bits"], [float(value) for value in ours.rule.call(group).hyper]
    gradients = [p.grad for p in params if p.grad is not None]
    norm = reference.sum_squares(gradients) ** 0.5
    states = [p.new_zeros((3, *p.shape), dtype=torch.float32) for p in params[:CHECKED]]
    for t in (1, 2):
        expected = [p.clone() for p in params[:CHECKED]]
        ours.step()
        for param, wanted, g, state in zip(params, expected, gradients, states, strict=False):
            reference.step(ours.rule.name, hyper, wanted, g, list(state), t, norm)
            assert_close(param, wanted, rtol=2 * torch.finfo(param.dtype).eps, atol=1e-7)
            for slot in ours.rule.active_slots(group):
                kept, exact = ours.state[param][slot.name], state[slot.position]
                if is_packed(bits):
                    kept = reference.unpack_state(kept, param.numel(), bits, slot.signed)
                kept, (relative, share) = kept.float().view(param.shape), _GAPS[bits]
                assert_close(kept, exact, rtol=relative, atol=share * float(exact.abs().max()))
                # The next step starts from the rounded state.
                exact.copy_(kept)


def _equal_tensors(count: int, size: int, device: torch.device) -> list[Tensor]:
    return [torch.randn(size // count, device=device) for _ in range(count)]


def _at_each_width(op: str, case: OptimizerCase) -> dict[str, OptimizerCase]:
    narrower = {
        f"{op}-{bits}bit": replace(case, extras=case.extras | {"state_bits": bits})
        for bits in (16, 8, 4)
    }
    return {op: case, **narrower}


CASES = {
    **_at_each_width("adamw", OptimizerCase("AdamW")),
    **_at_each_width("adamw-bf16-weights", OptimizerCase("AdamW", dtype=torch.bfloat16)),
    "adamw-clip": OptimizerCase("AdamW", extras={"max_grad_norm": 1.0}),
    # These tensors are so small that the host's work for each of them decides the time.
    "adamw-300-tensors": OptimizerCase("AdamW", tensors=partial(_equal_tensors, 300)),
    "adamw-1000x100": OptimizerCase("AdamW", tensors=partial(_equal_tensors, 1000)),
    **_at_each_width("sgd-momentum", OptimizerCase("SGD", {"momentum": 0.9})),
    "adagrad": OptimizerCase("Adagrad"),
    **_at_each_width("adagrad-momentum", OptimizerCase("Adagrad", extras={"momentum": 0.9})),
    "rmsprop": OptimizerCase("RMSprop"),
    "adam": OptimizerCase("Adam"),
    **_at_each_width("lion", OptimizerCase("Lion")),
    **_at_each_width("ademamix", OptimizerCase("AdEMAMix")),
}
FIXED_SIZES = {"adamw-300-tensors": 300 * 1024, "adamw-1000x100": 1000 * 100}
