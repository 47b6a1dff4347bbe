"""Muon's kernels, and its whole step beside torch's on the matrices of a transformer's blocks."""

from functools import partial

import torch
from torch import Tensor
from torch.testing import assert_close

from scrimp import _muon_ops, _ops, optim, reference
from scrimp.bench._kernel_cases import flat_tensors, peers
from scrimp.bench._optimizer_cases import state_bytes
from scrimp.bench.workload import Case, Contender, lazy_peer, total_bytes

# The width and the number of blocks. The products' time grows faster than the elements do.
_MODELS = {"muon-width-64": (64, 2), "muon-width-384": (384, 1)}
_SIDES = ((3, 1), (1, 1), (4, 1), (1, 4))


def _step(
    width: int, bits: int, size: int, device: torch.device, dtype: torch.dtype
) -> list[Contender]:
    shapes = [(a * width, b * width) for a, b in _SIDES] * (size // (12 * width**2))
    params = [torch.zeros(shape, device=device, dtype=dtype) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    ours = optim.Muon(params, lr=1.0, state_bits=bits)
    ours.step()
    wide = params[3]
    assert wide.grad is not None
    expected = -reference.orthogonalize(wide.grad.cpu())
    # The products may be bf16, whose roundings the iteration magnifies.
    assert_close(wide.cpu().double(), expected, rtol=0, atol=0.1 * float(expected.abs().max()))
    held = state_bytes(ours)
    return [
        Contender("scrimp", ours.step, 3 * total_bytes(params) + 2 * held, held / size),
        lazy_peer("torch", lambda: torch.optim.Muon(params).step),
    ]


def _momentum(size: int, device: torch.device, dtype: torch.dtype) -> list[Contender]:
    gradients, buffers = (
        flat_tensors(size, device, dtype),
        flat_tensors(size, device, torch.float32),
    )
    directions = [torch.empty_like(buffer, dtype=torch.bfloat16) for buffer in buffers]
    zeros, counters = [0] * len(buffers), list(torch.zeros(len(buffers), device=device))
    hyper = [0, 0, 1, 0, 0, 0.95, 1]
    call = _ops.RuleCall("muon", hyper, 32, directions, (buffers, [], []), zeros, zeros)
    run, expected = partial(_muon_ops.momentum, call, gradients, counters), buffers[-1].clone()
    run()
    wanted = reference.muon_momentum(gradients[-1], expected, 0.95).bfloat16()
    assert_close([directions[-1], buffers[-1]], [wanted, expected])

    def plain(gradient: Tensor, buffer: Tensor) -> Tensor:
        return reference.muon_momentum(gradient, buffer, 0.95).bfloat16()

    moved = total_bytes(gradients, buffers, buffers, directions)
    return [Contender("scrimp", run, moved), *peers(plain, gradients, buffers)]


def _normalize(size: int, device: torch.device, dtype: torch.dtype) -> list[Contender]:
    matrices = torch.randn(8, 1, size // 8, device=device, dtype=dtype)
    output = torch.empty_like(matrices)
    run = partial(_muon_ops.normalize, matrices, output, 1e-7)
    run()
    assert_close(output, reference.normalize(matrices, 1e-7))

    def plain(matrix: Tensor, result: Tensor) -> Tensor:
        return result.copy_(matrix / torch.linalg.vector_norm(matrix).clamp(min=1e-7))

    return [Contender("scrimp", run, 3 * output.nbytes), *peers(plain, [*matrices], [*output])]


_STEPS = {
    name + suffix: (width, blocks, bits)
    for name, (width, blocks) in _MODELS.items()
    for suffix, bits in (("", 32), ("-8bit", 8))
}
CASES: dict[str, Case] = {
    "muon-momentum": _momentum,
    "muon-normalize": _normalize,
    **{name: partial(_step, width, bits) for name, (width, _, bits) in _STEPS.items()},
}
FIXED_SIZES = {name: 12 * width**2 * blocks for name, (width, blocks, _) in _STEPS.items()}
