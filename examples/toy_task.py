"""What the examples share: a small network that learns to imitate a random one."""

import argparse
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn

WIDTH = 64


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(self.up(self.norm(x)).relu())


def network(device: torch.device) -> nn.Sequential:
    """The same on every rank."""
    torch.manual_seed(0)
    return nn.Sequential(*(Block() for _ in range(4))).to(device)


def batch(step: int, replica: int, device: torch.device, rows: int = 64) -> tuple[Tensor, Tensor]:
    """Inputs and targets. Ranks that hold parts of one replica must get the same rows."""
    teacher = torch.randn(WIDTH, WIDTH, generator=torch.Generator().manual_seed(0)) / WIDTH**0.5
    generator = torch.Generator().manual_seed(1 + step * 1024 + replica)
    x = torch.randn(rows, WIDTH, generator=generator)
    return x.to(device), (x @ teacher).tanh().to(device)


def arguments(description: str | None, **choices: tuple[str, ...]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--steps", type=int, default=100)
    for name, values in choices.items():
        parser.add_argument(f"--{name}", choices=values, default=values[0])
    return parser.parse_args()


@contextmanager
def launched() -> Iterator[torch.device]:
    """Joins torchrun's ranks: on NCCL if each has a GPU, and else on the CPU."""
    if "LOCAL_RANK" not in os.environ:
        raise SystemExit("start this with torchrun, such as: torchrun --nproc-per-node 4 FILE")
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    else:
        # Where ranks outnumber cores, gloo's threads would otherwise spin against each other.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    yield device
    dist.barrier()
    dist.destroy_process_group()


def report(losses: list[float], stats: dict[str, float]) -> None:
    """From the last rank, which in a pipeline is one that has the loss."""
    if dist.get_rank() == dist.get_world_size() - 1 and losses:
        print(
            f"loss {losses[0]:.4f} -> {losses[-1]:.4f} in {len(losses)} steps; this rank sent "
            f"{stats['bytes_sent'] / 1e6:.2f} MB, compressed {stats['compression_ratio']:.1f}x"
        )
