"""Runs the manual's Python, and follows its links."""

import gc
import os
import re

import pytest
import torch
from torch import nn
from torch.distributed import device_mesh, fsdp
from torch.distributed.tensor import parallel
from torch.utils import data

import scrimp
from tests.support.backends import ROOT
from tests.support.ranks import on_ranks

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RANKS_NEEDED = {"scaling.md": 2, "model-parallel.md": 4}
IMPORTED = (scrimp.optim, scrimp.codecs, scrimp.distributed, data, device_mesh, fsdp, parallel)


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x):
        for _ in range(6):
            x = self.down(self.up(x).tanh()).sin()
        return x.square().mean()


def rows(count=256):
    return torch.randn(count, 64)


def backward(model, batch):
    loss = model(batch[0])
    loss.backward()
    return loss


class Names(dict):
    """What the manual leaves to the reader, made when a block first asks for it."""

    def __missing__(self, name):
        makers = {
            "model": Model,
            "ddp_model": lambda: nn.parallel.DistributedDataParallel(Model()),
            "optimizer": lambda: torch.optim.SGD(self["model"].parameters(), lr=0.01),
            "directory": os.getcwd,
            "batches": lambda: [rows(), rows()],
            "steps": lambda: 101,
            "next_rows": lambda: lambda count: (rows(count),),
            "backward": lambda: lambda batch: backward(self["model"], batch),
            "loss_function": lambda: lambda output, target: output - target.mean(),
            **dict.fromkeys(("x", "y", "batch", "first_batch", "last_batch"), rows),
        }
        if name in makers:
            return self.setdefault(name, makers[name]())
        for module in IMPORTED:
            if not name.startswith("_") and name in dir(module):
                return getattr(module, name)
        raise KeyError(name)


def run_blocks(_, pages, folder):
    os.chdir(folder)
    for page in pages:
        for block in blocks(page):
            try:
                exec(block, Names(torch=torch, nn=nn, scrimp=scrimp))
            except Exception as error:
                raise AssertionError(f"{page.name} has code that fails:\n{block}") from error
            gc.collect()


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_the_code_runs(ranks, tmp_path):
    pages = [page for page in PAGES if RANKS_NEEDED.get(page.name, 1) == ranks]
    assert any(map(blocks, pages))
    on_ranks(run_blocks, ranks, pages, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        slugs = [re.sub(r"[^\w-]", "", title.lower().replace(" ", "-")) for title in headings]
        assert not anchor or anchor in slugs
