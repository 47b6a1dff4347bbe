"""Runs the manual's Python, and follows its links."""

import os
import re

import pytest
import torch
from torch import nn

from tests.support.backends import ROOT
from tests.support.ranks import on_ranks

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RANKS_NEEDED = {"scaling.md": 2, "model-parallel.md": 4}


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
    """The reader's own model and data, made when a block first asks for them. No import is here."""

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
        return self.setdefault(name, makers[name]())


def run_block(_, code, folder):
    former = os.getcwd()
    os.chdir(folder)
    exec(code, Names())
    os.chdir(former)


def snippets():
    """A block has to import what it uses, but a page need import torch and scrimp only once."""
    for page in PAGES:
        imports = []
        for number, block in enumerate(blocks(page), 1):
            code, ranks = "".join([*imports, block]), RANKS_NEEDED.get(page.name, 1)
            yield pytest.param(code, ranks, id=f"{page.name}-{number}")
            imports += re.findall(r"^import (?:torch|scrimp)\n", block, re.MULTILINE)


@pytest.mark.parametrize(("code", "ranks"), list(snippets()))
def test_the_code_runs(code, ranks, tmp_path):
    on_ranks(run_block, ranks, code, tmp_path)


def test_the_code_is_found():
    assert {"README.md", *RANKS_NEEDED} <= {page.name for page in PAGES if blocks(page)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        slugs = [re.sub(r"[^\w-]", "", title.lower().replace(" ", "-")) for title in headings]
        assert not anchor or anchor in slugs
