"""The owner's step: average the ranks' packets, advance the state and encode the update."""

from functools import partial

import torch
from torch import Tensor
from torch.testing import assert_close

from scrimp import _ops, reference
from scrimp.bench._balanced_cases import balanced_packets, reference_mean, scaled_rows
from scrimp.bench._kernel_cases import RANKS, flat_tensors, packets_of, peers, rank_packets
from scrimp.bench.workload import CHECKED, Case, Contender, total_bytes
from scrimp.codecs import Balanced, OneBit
from scrimp.optim._state import convert_flat, is_packed

_RECIPE_RANKS = 8
_WIDTH = 576
_DEFAULT_BUCKET = 1 << 22


def _one_bit(size: int, device: torch.device, dtype: torch.dtype) -> list[Contender]:
    """Adagrad with momentum, on `OneBit` packets from four ranks."""
    hyper = [0.01, 0, 0, 0, 0, 0, 1e-10, 0.9]
    gradients = rank_packets(OneBit(), RANKS, size, device)
    weights = flat_tensors(size, device, dtype)
    buffers, sums, residuals = (
        [torch.ones_like(w, dtype=torch.float32) for w in weights] for _ in range(3)
    )
    updates, ones = packets_of(OneBit(), weights), [1] * len(weights)
    call = _ops.RuleCall("adagrad", hyper, 32, weights, (buffers, sums, []), ones, ones)
    ours = Contender(
        "scrimp",
        lambda: _ops.owner_step(call, gradients, "onebit", ones, residuals, updates, "onebit"),
        2 * total_bytes(buffers, sums, residuals) + total_bytes(gradients, updates),
    )

    def plain(w: Tensor, rows: Tensor, buffer: Tensor, total: Tensor, residual: Tensor) -> Tensor:
        state = (buffer, total, total[:0])
        return reference.owner_step("adagrad", hyper, w, rows, state, 1, residual, "onebit")

    ours.run()
    for i, weight in enumerate(weights[:CHECKED]):
        expected = [torch.ones_like(buffers[i]) for _ in range(3)]
        wanted = plain(weight, gradients[i], *expected)
        assert_close([buffers[i], sums[i], residuals[i]], expected)
        assert_close(*(reference.decode(p, len(weight), "onebit") for p in (updates[i], wanted)))
    return [ours, *peers(plain, weights, gradients, buffers, sums, residuals)]


def _default_recipe(
    bits: int, size: int, device: torch.device, dtype: torch.dtype
) -> list[Contender]:
    """AdamW, with `Balanced(1)` both ways and rows of 576, on packets from eight ranks."""
    # A learning rate of 1 makes the update as large as the residual, so the check sees both.
    hyper, step, codec = [1.0, 0.01, 1, 0, 0, 0.9, 0.999, 1e-8, 0], 1000, Balanced(1)
    name = codec.packet_format(torch.float32)
    weights, residuals = flat_tensors(size, device, dtype), flat_tensors(size, device)
    rows = scaled_rows(weights, _WIDTH)
    by_rank = [balanced_packets(flat_tensors(size, device), rows) for _ in range(_RECIPE_RANKS)]
    gradients = [torch.stack(packets) for packets in zip(*by_rank, strict=True)]
    means = [convert_flat(x, 32, bits, len(x), True) for x in flat_tensors(size, device)]
    squares = [convert_flat(x.abs() + 1, 32, bits, len(x), False) for x in residuals]
    updates, count = packets_of(codec, residuals), len(weights)
    state: tuple[list[Tensor], ...] = (means, squares, [])
    call = _ops.RuleCall("adam", hyper, bits, weights, state, list(range(count)), [0] * count)
    arguments = call, gradients, name, [step] * count, residuals, updates, name
    held = total_bytes(means, squares)
    ours = Contender(
        "scrimp",
        partial(_ops.owner_step, *arguments, share=codec.residual_share, rows=rows),
        2 * (held + total_bytes(residuals)) + total_bytes(gradients, updates),
        held / size,
    )

    def owed(i: int) -> Tensor:
        """The exact update and the residual: what is either sent or carried on."""
        update, length = torch.zeros_like(residuals[i]), len(weights[i])
        moments = [
            reference.unpack_state(array, length, bits, signed)
            if is_packed(bits)
            else array.clone()
            for array, signed in ((means[i], True), (squares[i], False))
        ]
        gradient = reference_mean(gradients[i], length, rows, i)
        reference.step("adam", hyper, update, gradient, [*moments, update[:0]], step)
        return update + residuals[i]

    expected = [owed(i) for i in range(min(count, CHECKED))]
    ours.run()
    for total, residual, update in zip(expected, residuals, updates, strict=False):
        sent = reference.decode(update, len(total), name, _WIDTH)
        assert_close(sent + residual, total, rtol=1e-5, atol=1e-4)
    return [ours]


CASES: dict[str, Case] = {
    "owner-step": _one_bit,
    "owner-step-adamw": partial(_default_recipe, 32),
    "owner-step-adamw-8bit": partial(_default_recipe, 8),
    "owner-step-adamw-stripe": partial(_default_recipe, 32),
}
FIXED_SIZES = {"owner-step-adamw-stripe": _DEFAULT_BUCKET // _RECIPE_RANKS}
