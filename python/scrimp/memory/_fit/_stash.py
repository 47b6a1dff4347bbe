"""Values that wait for the backward packed, swapped or compressed."""

import time
from collections.abc import Mapping
from functools import partial
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from scrimp import _ops
from scrimp._planner import LOSSY, PACKED, SWAPPED
from scrimp._swap.port import SMALLEST_SWAPPED, Place, as_place, saves_memory
from scrimp.memory._fit._meter import seconds_of
from scrimp.memory._fit._records import Value
from scrimp.memory._packing import Packed, check_precision, pack_mask, quantize
from scrimp.memory._swapper import Swapped, Swapper
from scrimp.memory._tolerance import DELICATE_BITS, Tolerance

Price = tuple[int, float, float]
"""The bytes left on the device, and the seconds to store and to load."""

_PROBE_ELEMENTS = 1 << 20
_CALL_SECONDS = 4e-5
# With an error bound, the size depends on the values, and may grow from step to step.
_BOUND_MARGIN = 1.1


def parse_compress(compress: object) -> tuple[int | None, float | None] | None:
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


class Stasher:
    """Converts values, and knows what that costs on this machine."""

    def __init__(self, offload: Place | None, compress: object) -> None:
        self.precision = parse_compress(compress)
        self.place = None if offload is None else as_place(offload, "offload")
        # Every send is followed by a wait for room, so the swapper's own bound is never reached.
        self._swapper = None if self.place is None else Swapper(self.place, max_in_flight=1 << 62)
        self._rates: dict[int, tuple[float, float]] = {}
        self.seconds_per_swapped_byte = 0.0

    def calibrate(self, device: torch.device) -> None:
        """Measures each form's seconds for a byte. That takes memory, so it precedes any step."""
        self._rates.clear()
        ramp = torch.arange(_PROBE_ELEMENTS, dtype=torch.float32, device=device)
        samples = {PACKED: (ramp % 3).sign()}
        if self.precision is not None:
            samples[LOSSY] = ramp.sin()
        for form, sample in samples.items():
            packed = self.store(form, sample, Tolerance.ANY)
            assert isinstance(packed, Packed)
            store = seconds_of(partial(self.store, form, sample, Tolerance.ANY), device)
            self._rates[form] = store / ramp.nbytes, seconds_of(packed.unpack, device) / ramp.nbytes
        if self._swapper is not None and self.place and saves_memory(self.place, device):
            swapper = self._swapper

            def round_trip() -> None:
                sent = swapper.send(ramp)
                sent.wait()
                sent.get()

            self.seconds_per_swapped_byte = seconds_of(round_trip, device) / 2 / ramp.nbytes
            # Copies run beside the compute, but take this much of the host's time from it.
            start = time.process_time()
            round_trip()
            busy = (time.process_time() - start) / 2 / ramp.nbytes if device.type == "cpu" else 0
            self._rates[SWAPPED] = busy, busy

    def window(self, limit: int) -> int:
        """How much of a budget to set aside for copies in flight."""
        return min(limit // 8, 64 << 20) if SWAPPED in self._rates else 0

    def prices(self, value: Value, loss: tuple[Tolerance, int], window: int) -> dict[int, Price]:
        """For each form that the value can take. `loss` has its compressed size, if known."""
        nbytes, sizes = value.nbytes, {}
        if nbytes < SMALLEST_SWAPPED or value.is_weight:
            return {}
        if value.is_mask and value.dtype in (torch.bool, *_ops.FLOAT_TYPES):
            sizes[PACKED] = nbytes // value.dtype.itemsize // 8 + 64
        elif self.precision is not None and loss[0] != Tolerance.NONE:
            sizes[LOSSY] = int(loss[1] * (1 if self.precision[0] else _BOUND_MARGIN))
        if SWAPPED in self._rates:
            sizes[SWAPPED] = 0
        prices = {}
        for form, size in sizes.items():
            # A copy that does not fit the window has to be waited for.
            is_awaited = form == SWAPPED and nbytes > window
            fixed = _CALL_SECONDS + is_awaited * nbytes * self.seconds_per_swapped_byte
            store, load = self._rates[form]
            prices[form] = size, fixed + store * nbytes, fixed + load * nbytes
        return prices

    def lossy_bytes(self, value: Value, storage: UntypedStorage, allowed: Tolerance) -> int:
        """Only trying tells the size under an error bound, so that tries some of the elements."""
        assert self.precision is not None
        flat = _flat(storage, value.dtype)
        sample = flat[: 1 << 16] if self.precision[0] else _spread_sample(flat)
        packed = self.store(LOSSY, sample, allowed)
        assert packed is not None
        return -(-packed.nbytes * len(flat) // len(sample))

    def store(self, form: int, flat: Tensor, allowed: Tolerance) -> Packed | Swapped | None:
        if form == PACKED:
            return pack_mask(flat)
        if form == SWAPPED:
            assert self._swapper is not None
            return self._swapper.send(flat)
        assert self.precision is not None
        bits, error_bound = self.precision
        return quantize(
            flat, bits if allowed == Tolerance.ANY else bits and DELICATE_BITS, error_bound
        )


class Stash:
    """One step's converted values."""

    def __init__(self, stasher: Stasher) -> None:
        self._stasher = stasher
        self._entries: dict[int, tuple[int, Packed | Swapped]] = {}
        self._leaving: list[tuple[int, int]] = []
        self.nbytes = 0

    def __contains__(self, index: int) -> bool:
        return index in self._entries

    def form(self, index: int) -> int:
        return self._entries[index][0]

    def size(self, index: int) -> int:
        form, stored = self._entries[index]
        return 0 if form == SWAPPED else stored.nbytes

    def is_exact(self, index: int) -> bool:
        return index in self._entries and self.form(index) != LOSSY

    def put(
        self, index: int, form: int, value: Value, storage: UntypedStorage, allowed: Tolerance
    ) -> bool:
        """False if it turns out not to be a mask."""
        dtype = torch.uint8 if form == SWAPPED else value.dtype
        stored = self._stasher.store(form, _flat(storage, dtype), allowed)
        if stored is None:
            return False
        self._entries[index] = form, stored
        self.nbytes += self.size(index)
        if form == SWAPPED:
            self._leaving.append((index, value.nbytes))
        return True

    def settle(self, window: int) -> None:
        """Waits until no more than `window` bytes are on their way out."""
        leaving = sum(nbytes for _, nbytes in self._leaving)
        while leaving > window:
            index, nbytes = self._leaving.pop(0)
            leaving -= nbytes
            if index in self._entries and isinstance(sent := self._entries[index][1], Swapped):
                sent.wait()

    def prefetch(self, index: int) -> None:
        if isinstance(sent := self._entries[index][1], Swapped):
            sent.prefetch()

    def load(self, index: int) -> UntypedStorage:
        stored = self._entries[index][1]
        if isinstance(stored, Packed):
            return stored.unpack().untyped_storage()
        flat = stored.get()
        start = int(flat.storage_offset())
        storage: UntypedStorage = flat.untyped_storage()[start : start + len(flat)]
        return storage

    def discard(self, index: int) -> None:
        self.nbytes -= self.size(index)
        del self._entries[index]


def _flat(storage: UntypedStorage, dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage)


def _spread_sample(flat: Tensor) -> Tensor:
    """Whole blocks, from all along it."""
    blocks = flat[: len(flat) // _ops.BLOCK * _ops.BLOCK].view(-1, _ops.BLOCK)
    return blocks[:: len(blocks) // 256 + 1].contiguous().view(-1)
