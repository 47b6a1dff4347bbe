"""The smaller forms in which a value can wait for the backward, and what each of them costs."""

import time
from collections.abc import Mapping
from functools import partial
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from scrimp import _cuda, _ops
from scrimp._planner import LOSSY, PACKED, SWAPPED, Rates
from scrimp._swap.port import SMALLEST_SWAPPED, Place, as_place, saves_memory
from scrimp.memory._profile.meter import seconds_of
from scrimp.memory._profile.trace import Rounding, Value
from scrimp.memory._saved.packing import Packed, Tolerance, check_precision, pack_mask, quantize
from scrimp.memory._swapper import Swapped, Swapper

Stored = Packed | Swapped

_PROBE_ELEMENTS = 1 << 20
# With an error bound, the size depends on the values, and may grow from step to step.
_BOUND_MARGIN = 1.1


def _parse_compress(compress: object) -> tuple[int | None, float | None] | None:
    """The bits and the error bound."""
    if compress is None:
        return None
    options: Any = compress
    if isinstance(compress, Real) and not isinstance(compress, bool):
        options = {"bits" if isinstance(compress, Integral) else "error_bound": compress}
    if not isinstance(options, Mapping) or not set(options) <= {"bits", "error_bound"}:
        raise TypeError(
            f'compress is {compress!r}; pass 2, 4 or 8 bits, or {{"error_bound": 0.001}}'
        )
    check_precision(options.get("bits"), options.get("error_bound"))
    return options.get("bits"), options.get("error_bound")


class Forms:
    """Packs, swaps and compresses values, as far as the user's options allow.

    It holds no value itself. `calibrate` has to precede the other calls on each new device.
    """

    def __init__(self, offload: Place | None, compress: object) -> None:
        self.precision = _parse_compress(compress)
        self._place = None if offload is None else as_place(offload, "offload")
        # Every send is followed by a wait for room, so the swapper's own bound is never reached.
        self._swapper = Swapper(self._place, max_in_flight=1 << 62) if self._place else None
        self.rates, self._can_swap = Rates({}, 0.0), False

    def calibrate(self, device: torch.device) -> None:
        """Measures each form's seconds for a byte. That takes memory, so it precedes any step."""
        ramp = torch.arange(_PROBE_ELEMENTS, dtype=torch.float32, device=device)
        samples = {PACKED: (ramp % 3).sign()} | ({LOSSY: ramp.sin()} if self.precision else {})
        rates, transfer = {}, 0.0
        for form, sample in samples.items():
            store = partial(self._store, form, sample, Tolerance.ANY)
            packed = store()
            assert isinstance(packed, Packed)
            seconds = seconds_of(store, device), seconds_of(packed.unpack, device)
            rates[form] = seconds[0] / ramp.nbytes, seconds[1] / ramp.nbytes
        if (swapper := self._swapper) and self._place and saves_memory(self._place, device):

            def round_trip() -> None:
                sent = swapper.send(ramp)
                sent.wait()
                sent.get()

            transfer = seconds_of(round_trip, device) / 2 / ramp.nbytes
            # Copies run beside the compute, but take this much of the host's time from it.
            start = time.process_time()
            round_trip()
            busy = (time.process_time() - start) / 2 / ramp.nbytes * (not _cuda.is_gpu(device))
            rates[SWAPPED] = busy, busy
        self.rates, self._can_swap = Rates(rates, transfer), SWAPPED in rates

    def sizes(self, value: Value, rounding: Rounding | None, *, can_pack: bool) -> dict[int, int]:
        """The forms that the value can take, each with the bytes that it leaves on the device."""
        if value.nbytes < SMALLEST_SWAPPED or value.is_weight:
            return {}
        sizes = {SWAPPED: 0} if self._can_swap else {}
        if can_pack and value.is_mask and value.dtype in (torch.bool, *_ops.FLOAT_TYPES):
            sizes[PACKED] = value.nbytes // value.dtype.itemsize // 8 + 64
        elif self.precision and rounding and rounding.tolerance:
            sizes[LOSSY] = int(rounding.nbytes * (1 if self.precision[0] else _BOUND_MARGIN))
        return sizes

    def rounding(self, value: Value, tensor: Tensor, allowed: Tolerance) -> Rounding:
        """Only trying tells the size under an error bound, so this tries some of the elements."""
        is_suited = tensor.dtype == value.dtype and value.dtype in _ops.FLOAT_TYPES
        if not (self.precision and allowed and is_suited) or value.nbytes < SMALLEST_SWAPPED:
            return Rounding(Tolerance.NONE, 0)
        flat = _flat(tensor.untyped_storage(), value.dtype)
        sample = flat[: 1 << 16] if self.precision[0] else _spread_sample(flat)
        packed = self._store(LOSSY, sample, allowed)
        assert packed is not None
        return Rounding(allowed, -(-packed.nbytes * len(flat) // len(sample)))

    def store(
        self, form: int, value: Value, storage: UntypedStorage, rounding: Rounding | None
    ) -> Stored | None:
        """None if it was to be packed, and turns out not to be a mask."""
        flat = _flat(storage, torch.uint8 if form == SWAPPED else value.dtype)
        return self._store(form, flat, Tolerance(rounding.tolerance if rounding else 0))

    def _store(self, form: int, flat: Tensor, allowed: Tolerance) -> Stored | None:
        if form == PACKED:
            return pack_mask(flat)
        if form == SWAPPED:
            assert self._swapper is not None
            return self._swapper.send(flat)
        assert self.precision is not None
        return quantize(flat, allowed.bits(self.precision[0]), self.precision[1])


def _flat(storage: UntypedStorage, dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage)


def _spread_sample(flat: Tensor) -> Tensor:
    """Whole blocks, from all along it."""
    blocks = flat[: len(flat) // _ops.BLOCK * _ops.BLOCK].view(-1, _ops.BLOCK)
    return blocks[:: len(blocks) // 256 + 1].contiguous().view(-1)
