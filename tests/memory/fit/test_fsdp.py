"""Under FSDP2, a budget has to hold with FSDP's own memory, and to change no bit."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard

import scrimp
from scrimp import memory
from tests.memory.fit.helpers import TOLERANCE, assert_identical, profiled_peak, totals
from tests.support.ranks import on_ranks

WIDTH, WORDS, ROWS = 32, 100, 1024


class Block(nn.Module):
    def __init__(self, leaks=False):
        super().__init__()
        self.norm, self.leaks = nn.LayerNorm(WIDTH), leaks
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        hidden = nn.functional.dropout(nn.functional.gelu(self.up(self.norm(x))), 0.1)
        output = x + self.down(hidden)
        if self.leaks:
            self.penalty = hidden.sin().cos().mean()
        return output


class Model(nn.Module):
    def __init__(self, calls, leaks):
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.blocks, self.calls = nn.ModuleList(Block(leaks) for _ in range(6)), calls
        self.head.weight = self.embedding.weight

    def forward(self, words):
        x = self.embedding(words)
        for block in [*self.blocks] * self.calls:
            x = block(x).tanh()
        return nn.functional.cross_entropy(self.head(x), words)


def _built(variant, budget):
    torch.manual_seed(0)
    model = Model(1 + (variant == "shared blocks"), variant.endswith("penalty"))
    model.blocks[1].up.requires_grad_(variant != "frozen")
    options = {"mesh": init_device_mesh("cpu", (dist.get_world_size(),))}
    if variant == "mixed precision":
        options["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    if variant in ("never resharded", "root resharded"):
        options["reshard_after_forward"] = variant == "root resharded"
    plan = budget and variant == "fit first" and memory.fit(model, budget)
    for block in model.blocks:
        for unit in (block.down, block) if variant == "nested" else (block,):
            fully_shard(unit, **options)
    fully_shard(model, **options)
    if variant == "prefetched":
        for block, later in zip(model.blocks, model.blocks[1:], strict=False):
            block.set_modules_to_forward_prefetch([later])
    if variant == "compressed":
        scrimp.distributed.compress_fsdp(model)
    return model, plan or (budget and memory.fit(model, budget))


def _trained(variant, budget, directory=None):
    """Each step's loss and peak, and this rank's weights at the end."""
    model, plan = _built(variant, budget)
    if directory and budget:
        plan = memory.fit(model, budget, offload=directory)
    optimizer, losses, peaks = torch.optim.SGD(model.parameters(), lr=0.01), [], []
    torch.manual_seed(dist.get_rank())
    for number in range(4):
        # Ranks with other lengths have other plans.
        rows = ROWS - (100 * number + 60 * dist.get_rank()) * (variant == "varying lengths")
        is_last = variant != "accumulating" or number % 2 == 1
        model.set_requires_gradient_sync(is_last)

        def step(rows=rows):
            losses.append(model(torch.randint(WORDS, (rows,))))
            losses[-1].backward()

        # The profiler misreads the freeing of what an earlier step has left.
        for block in model.blocks:
            block.penalty = None
        # While a profiler runs, fit cannot measure.
        peaks.append(profiled_peak(step) if number > 1 else step())
        if is_last:
            optimizer.step()
            optimizer.zero_grad()
    assert not plan or directory or totals(plan)["recomputed"] != "-"
    return [*losses, *(param.to_local() for param in model.parameters())], max(peaks[2:])


def _compare(_, variant, directory=None):
    expected, plain_peak = _trained(variant, None)
    actual, peak = _trained(variant, budget := int(0.45 * plain_peak), directory)
    assert_identical(actual, expected)
    # A penalty may yet have a backward of its own, so each block's two tensors for that are kept.
    for_later = 6 * 2 * ROWS * 4 * WIDTH * 4 * (variant == "unused penalty")
    assert peak <= TOLERANCE * budget + for_later


def test_without_fsdp_an_unused_branch_stays_in_the_budget():
    model, words, budget = Model(1, leaks=True), torch.randint(WORDS, (ROWS,)), 6_900_000
    memory.fit(model, budget)
    for _ in range(2):
        model(words).backward()
    for block in model.blocks:
        block.penalty = None
    assert profiled_peak(lambda: model(words).backward()) <= TOLERANCE * budget


@pytest.mark.parametrize(
    "variant",
    [
        "plain",
        "fit first",
        "varying lengths",
        "nested",
        "shared blocks",
        "frozen",
        "mixed precision",
        "never resharded",
        "root resharded",
        "prefetched",
        "accumulating",
        "compressed",
        "unused penalty",
    ],
)
def test_it_trains_to_the_same_bits_within_the_budget(variant):
    on_ranks(_compare, 2, variant)


def test_with_swapping(tmp_path):
    on_ranks(_compare, 2, "plain", str(tmp_path))


def _at_the_lowest_peak(_):
    """With few rows, most of the peak is FSDP's own."""
    words = torch.randint(WORDS, (64,))
    model, _ = _built("plain", 1)
    with pytest.raises(memory.BudgetError) as refused:
        model(words).backward()
    model, _ = _built("plain", lowest := refused.value.lowest)
    for _ in range(2):
        model(words).backward()
        model.zero_grad()
    assert lowest / 2 < profiled_peak(lambda: model(words).backward()) <= TOLERANCE * lowest


def test_the_budget_counts_gathered_weights_and_their_gradients():
    on_ranks(_at_the_lowest_peak, 2)


def _with_a_penalty(_):
    model, _ = _built("penalty", "30%")
    loss = model(torch.randint(WORDS, (ROWS,))) + sum(block.penalty for block in model.blocks)
    with pytest.raises(RuntimeError, match="FSDP has not gathered its weights"):
        loss.backward()


def test_a_replay_outside_its_unit_says_what_to_do():
    on_ranks(_with_a_penalty, 1)


def _under_the_first_fsdp(_):
    wrapped = FullyShardedDataParallel(Block(), device_id=torch.device("cpu"))
    with pytest.raises(RuntimeError, match="fully_shard"):
        memory.fit(wrapped, "50%")


def _compiled_too(_):
    model = Block()
    model.compile(backend="eager")
    with pytest.raises(RuntimeError, match="not with both"):
        memory.fit(fully_shard(model), "50%")


def test_compiling_as_well_is_refused():
    on_ranks(_compiled_too, 1)


@pytest.mark.filterwarnings("ignore")
def test_the_first_fsdp_is_refused():
    on_ranks(_under_the_first_fsdp, 1)
