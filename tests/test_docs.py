"""Runs the manual's Python, and follows its links."""

import gc
import os
import re

import pytest
import torch
from torch import nn

import scrimp
from tests.support.backends import ROOT
from tests.support.ranks import on_ranks

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


class Names(dict):
    """What the manual leaves to the reader, made when a block first asks for it."""

    def __missing__(self, name):
        makers = {
            "model": lambda: nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(8))),
            "ddp_model": lambda: nn.parallel.DistributedDataParallel(nn.Linear(64, 64)),
            "directory": os.getcwd,
            **dict.fromkeys(("x", "batch", "first_batch", "last_batch"), lambda: torch.randn(2048, 64)),
        }
        self[name] = makers[name]()
        return self[name]


def run_blocks(_, folder):
    os.chdir(folder)
    for page in PAGES:
        for block in blocks(page):
            known = {"torch": torch, "nn": nn, "scrimp": scrimp}
            try:
                exec(block, Names(known))
            except Exception as error:
                raise AssertionError(f"{page.name} has code that fails:\n{block}") from error
            gc.collect()


def test_the_code_runs(tmp_path):
    assert sum(len(blocks(page)) for page in PAGES) > 15
    on_ranks(run_blocks, 1, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        slugs = [re.sub(r"[^\w-]", "", title.lower().replace(" ", "-")) for title in headings]
        assert not anchor or anchor in slugs
