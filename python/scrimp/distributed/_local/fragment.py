"""The parameters that travel together, and the two kernels that begin and end their exchange.

  every rank                 a stripe's owner            every rank
weights - anchor + residual  ->  the mean  ->  the outer step of the anchor, and weights = anchor
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from scrimp import _cuda, _local_ops, _ops
from scrimp._layout import Staging
from scrimp._numbers import positive
from scrimp._swap.tensor import is_offloaded
from scrimp.codecs import Codec
from scrimp.distributed import _checks
from scrimp.distributed._checkpoint.spec import Counts
from scrimp.distributed._comm.communicator import Communicator
from scrimp.distributed._comm.mesh import Mesh
from scrimp.distributed._exchange.bucket import PacketBatch
from scrimp.distributed._exchange.striped import StripedExchange
from scrimp.distributed._exchange.table import ParamState, ShardTable
from scrimp.distributed._local.store import Store
from scrimp.distributed._recipe import Recipe, as_recipe, route_for
from scrimp.optim._rule import STATE_BITS
from scrimp.optim._state import flat_dtype, flat_length

SHARED, RESIDUALS = ("anchor", "momentum"), ("residual", "owner_residual")
"""The names of a parameter's arrays: those that are equal on all ranks, and a rank's own."""

# Each bucket costs round trips, so they are large.
BUCKET_SIZE = 1 << 25


@dataclass(frozen=True)
class Settings:
    """What all the ranks have to share."""

    recipe: Recipe
    rule: _local_ops.OuterRule
    anchor_dtype: torch.dtype
    residual_dtype: torch.dtype

    @classmethod
    def checked(
        cls,
        codec: Codec | Recipe,
        rule: _local_ops.OuterRule,
        anchor_dtype: torch.dtype,
        residual_dtype: torch.dtype,
    ) -> "Settings":
        positive(outer_lr=rule.lr)
        _checks.residual_dtype(residual_dtype, error_feedback=True)
        if not (isinstance(rule.momentum, int | float) and 0 <= rule.momentum < 1):
            raise ValueError(f"outer_momentum is {rule.momentum!r}, but must be from 0 to under 1")
        if rule.state_bits not in STATE_BITS:
            raise ValueError(f"state_bits is {rule.state_bits!r}, but must be 32, 16, 8 or 4")
        if anchor_dtype not in (torch.float32, torch.bfloat16):
            raise ValueError(
                f"anchor_dtype is {anchor_dtype}; choose torch.float32 or torch.bfloat16"
            )
        rule = replace(rule, lr=float(rule.lr), momentum=float(rule.momentum))
        return cls(as_recipe(codec), rule, anchor_dtype, residual_dtype)


def checksum(tensor: Tensor) -> Tensor:
    """The sum of a contiguous tensor's 64-bit words, which is the same on any hardware."""
    flat = tensor.view(-1).view(torch.uint8)
    flat = flat.clone() if flat.storage_offset() % 8 else flat
    words = len(flat) // 8 * 8
    return flat[:words].view(torch.int64).sum() + flat[words:].sum()


class Fragment(StripedExchange):
    """An exchange of deltas. Beside its residuals, it owns the anchors and the outer momentum.

    A round is `carry`, and then either `step_anchors` or `take_back`. Like any update, a delta has
    no scales for its columns: the inner optimizer has already given each weight its own step size.
    """

    def __init__(self, comm: Communicator, settings: Settings, store: Store) -> None:
        self._settings, self._store = settings, store
        self.numbers: list[int] = []
        """Its parameters. The table lacks those that another rank of the site exchanges."""
        self.checksums: list[int] = []
        """A checksum of each entry's anchor, which the ranks compare in every exchange."""
        self.sent: dict[int, Tensor] = {}
        """The weights as they were sent, if training goes on until the result is applied."""
        self.decoded: dict[int, Tensor] | None = None
        """The result, where it comes from a checkpoint and not from the packets."""
        self._before: tuple[Counts, list[Tensor] | None] | None = None
        """The counts and residuals from before `carry`, which `take_back` restores."""
        table = ShardTable(comm.rank, comm.size, store.device, BUCKET_SIZE, settings.residual_dtype)
        super().__init__(Mesh(comm), table, warmup_steps=0, returns_mean=False)

    @property
    def entries(self) -> list[ParamState]:
        return list(self.table.params.values())

    def new_entry(self, number: int, param: Tensor) -> ParamState:
        entry = ParamState(number, param, route_for(param, self._settings.recipe))
        entry.dtype = torch.float32  # A delta is fp32, whatever the parameter is.
        return entry

    def kinds_of(self, entry: ParamState) -> dict[str, tuple[int, torch.dtype]]:
        """The length and the dtype of each array that it needs."""
        settings, bits = self._settings, self._settings.rule.state_bits
        kinds = {"anchor": (entry.size, settings.anchor_dtype)}
        if settings.rule.momentum:
            kinds["momentum"] = flat_length(entry.size, bits), flat_dtype(bits)
        sizes = self.table.residual_sizes(entry)
        return kinds | {name: (size, settings.residual_dtype) for name, size in sizes.items()}

    def admit(self, numbers: Iterable[int], held: Mapping[int, Tensor]) -> list[ParamState]:
        """Takes in more parameters. Returns those that this rank holds, whose anchors are zero."""
        self.numbers = sorted([*self.numbers, *numbers])
        entries = [self.new_entry(number, param) for number, param in held.items()]
        self._place([*self.entries, *entries])
        return entries

    def follow_members(self) -> None:
        """Cuts new stripes if the communicator's ranks have changed."""
        if (self.table.rank, self.table.world_size) != (self.comm.rank, self.comm.size):
            self._place(self.entries)

    def _place(self, entries: Sequence[ParamState]) -> None:
        for entry in entries:
            self.fold_owner_residual(entry, entry.state.get("residual"))
            owed = entry.state.pop("owner_residual", None)
            if owed is not None and _cuda.is_gpu(owed.device):
                # On a second stream the fold may still be reading it.
                _cuda.record_stream(owed, _cuda.current_stream(owed.device))
            entry.pieces = []
        table = replace(self.table, rank=self.comm.rank, world_size=self.comm.size)
        table.place_new(sorted(entries, key=lambda entry: entry.number))
        self.restart(table, self.counts)
        kinds = ((e, name, kind) for e in entries for name, kind in self.kinds_of(e).items())
        missing = [(entry, name, kind) for entry, name, kind in kinds if name not in entry.state]
        arrays = self._store.zeros([kind for _, _, kind in missing])
        for (entry, name, _), array in zip(missing, arrays, strict=True):
            entry.state[name] = array

    def fold_owner_residual(self, entry: ParamState, residual: Tensor | None) -> None:
        """Adds this rank's residual as an owner to its `residual` as a sender.

        The senders' residuals are averaged over the ranks, so it is multiplied by their number.
        """
        if residual is not None and "owner_residual" in entry.state:
            for piece in entry.pieces:
                owed = entry.state["owner_residual"][piece.owned_span]
                residual[piece.span].add_(owed, alpha=self.table.world_size)
            self._store.release()

    def one_by_one(self, entries: Iterable[ParamState] | None = None) -> Iterator[ParamState]:
        """Yields the entries, and drops offloaded pages from memory after each."""
        for entry in self.entries if entries is None else entries:
            yield entry
            self._store.release()

    def anchor_here(self, entries: Iterable[ParamState]) -> None:
        """Sets the anchors to the weights. If that rounds them, the weights follow."""
        for entry in self.one_by_one(entries):
            weights, anchor = flat_weights(entry), entry.state["anchor"]
            anchor.copy_(weights)
            if anchor.dtype not in (torch.float32, weights.dtype):
                set_weights(entry, anchor)
        self.note_anchors()

    def moved(self) -> list[ParamState]:
        """The entries whose weights differ from their anchors."""
        pairs = ((entry, flat_weights(entry)) for entry in self.one_by_one())
        return [
            e
            for e, own in pairs
            if not torch.equal(own, e.state["anchor"].to(own.device, own.dtype))
        ]

    def return_to_anchors(self) -> None:
        for entry in self.one_by_one():
            set_weights(entry, entry.state["anchor"])

    def note_anchors(self) -> None:
        sums = [checksum(entry.state["anchor"]) for entry in self.one_by_one()]
        self.checksums = torch.stack(sums).tolist() if sums else []

    def take_weights(self, is_late: bool) -> dict[int, Tensor]:
        """What `carry` is to send. It is a copy if the result will come late."""
        weights = {entry.number: flat_weights(entry) for entry in self.entries}
        if not is_late:
            return {number: own.to(self._store.device) for number, own in weights.items()}
        copies = self._store.zeros([(len(own), own.dtype) for own in weights.values()])
        for entry, copy in zip(self.one_by_one(), copies, strict=True):
            self.sent[entry.number] = copy.copy_(weights[entry.number])
        return self.sent

    def carry(self, weights: Mapping[int, Tensor], scale: float, keeps_residuals: bool) -> None:
        """Runs both stages of the exchange. With no `weights`, this rank's delta is zero."""
        self.follow_members()
        residuals = self._residuals() if keeps_residuals else []
        kept = self._store.zeros([(len(each), each.dtype) for each in residuals])
        for copy, residual in zip(kept, residuals, strict=True):
            copy.copy_(residual)
            self._store.release()
        self._before = self.counts, kept if keeps_residuals else None
        self._pending, self._submitted, self._scale = dict(weights), set(weights), scale
        self.send(self.table.params)
        self.reduce(self._pass_on)
        self.wait()

    def take_back(self) -> None:
        """Undoes a `carry` that did not commit. Residuals that were not kept start from zero."""
        if self._before is not None:
            counts, kept = self._before
            for number, residual in enumerate(self._residuals()):
                residual.zero_() if kept is None else residual.copy_(kept[number])
                self._store.release()
            self._end_step()
            # A collective that failed may still write into the old buckets.
            self.restart(self.table, counts)
        self.sent, self.decoded, self._before = {}, None, None

    def result(self) -> dict[int, Tensor]:
        """The mean delta that `step_anchors` will apply, for a checkpoint."""
        if self.decoded is not None:
            return self.decoded
        arrays = self._store.zeros([(entry.size, torch.float32) for entry in self.entries])
        decoded = dict(zip(self.table.params, arrays, strict=True))
        for batch in self.results():
            batch.decode(batch.cut(decoded))
        return decoded

    def step_anchors(self) -> None:
        """Takes the outer step, and sets the weights. Every rank's anchors get the same bits."""
        staging, rule = Staging(), self._settings.rule
        live = {entry.number: entry.weights(staging).detach() for entry in self.entries}
        weights = {number: own.to(self._store.device) for number, own in live.items()}
        anchors = self._arrays("anchor")
        for batch in (part for whole in self._result_batches() for part in self._parts(whole)):
            packets, codec = batch.for_kernels()
            rows = batch.in_matrices()
            if self.decoded is not None:
                packets = [each.view(torch.uint8) for each in batch.cut(self.decoded)]
                codec, rows = "float32", _ops.NO_ROWS
            arrays = batch.cut(anchors), self._momenta(batch), batch.cut(weights)
            places: dict[str, Any] = {"keys": batch.keys, "starts": batch.starts}
            sent = batch.cut(self.sent) if self.sent else []
            _local_ops.outer_step(
                rule, packets, codec, *arrays, sent, step=self.counts.steps, rows=rows, **places
            )
        for number, own in live.items():
            if weights[number] is not own:
                own.copy_(weights[number])
        staging.write_back()
        self._end_step()
        self.sent, self.decoded, self._before = {}, None, None
        self.note_anchors()

    def _result_batches(self) -> Iterable[PacketBatch]:
        if self.decoded is None:
            return self.results()
        self._prepare_buckets()
        return [batch for bucket in self._buckets for batch in bucket.from_owners]

    def _momenta(self, batch: PacketBatch) -> list[Tensor]:
        rule = self._settings.rule
        spans = (
            slice(*(flat_length(end, rule.state_bits) for end in (p.start, p.start + p.size)))
            for p in batch.pieces
        )
        pairs = zip(batch.entries, spans, strict=True) if rule.momentum else ()
        return [entry.state["momentum"][span] for entry, span in pairs]

    def _arrays(self, name: str) -> dict[int, Tensor]:
        return {entry.number: entry.state[name] for entry in self.entries}

    def _residuals(self) -> list[Tensor]:
        return [e.state[name] for e in self.entries for name in RESIDUALS if name in e.state]

    def _parts(self, batch: PacketBatch) -> Iterator[PacketBatch]:
        """Whatever is offloaded passes through memory a piece at a time."""
        is_away = self._store.directory or any(is_offloaded(e.param) for e in batch.entries)
        for part in batch.singly() if is_away else [batch]:
            yield part
            self._store.release()

    def _encode_batch(self, batch: PacketBatch, seed: int) -> None:
        anchors, scale = self._arrays("anchor"), float(self._scale)
        for part in self._parts(batch):
            part.encode(part.cut(self._pending), part.residuals(), seed, scale, part.cut(anchors))

    def _pass_on(self, source: PacketBatch, target: PacketBatch) -> None:
        # The decoded mean of a whole stripe would be large.
        for pair in zip(source.singly(), target.singly(), strict=True):
            super()._pass_on(*pair)
            self._store.release()

    def _agree_on_columns(self, numbers: Set[int], may_wait: bool) -> bool:
        """A delta has no scales for its columns, so there is nothing to wait for."""
        return True


def flat_weights(entry: ParamState) -> Tensor:
    return entry.weights(Staging()).detach().view(-1)


def set_weights(entry: ParamState, flat: Tensor) -> None:
    staging = Staging()
    entry.weights(staging).detach().view(-1).copy_(flat)
    staging.write_back()
