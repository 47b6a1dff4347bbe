"""Fine-tunes SmolLM2 through Trainer at two sites joined by a slow link, beside stock torch."""

import argparse
import dataclasses
import itertools
import json
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from bench import cluster, pretrained
from bench.data import standard_library
from bench.headline.job import ACCUMULATING, EXACT, RETURNING, SCRIMP, STOCK, Job
from bench.local_steps import sites
from scrimp.bench.report import Row, add_directory_argument, picture_file, positive

_CONTENDERS = (SCRIMP, STOCK, ACCUMULATING, EXACT, RETURNING)
_SCRIPT = ("-m", "bench.headline.script")
_FAST_RATE = "100gbit"
_CHARACTERS, _MOST_TOKENS, _HELD_OUT = range(150, 1000), 256, 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--contenders", nargs="+", choices=_CONTENDERS, default=list(_CONTENDERS))
    parser.add_argument("--rate", default="50mbit", help="as tc writes it; default: %(default)s")
    parser.add_argument("--delay", type=int, default=100, help="each way, in ms")
    parser.add_argument("--model", default=pretrained.SMOLLM2)
    parser.add_argument("--memory", default="1780MiB", help="of scrimp's process")
    parser.add_argument("--rows", type=positive, default=2, help="in a site's batch")
    parser.add_argument("--every", type=positive, default=10, help="batches between exchanges")
    parser.add_argument("--rounds", type=positive, default=5, help="of that many batches")
    parser.add_argument("--exchanges", type=positive, default=5, help="after which stock stops")
    parser.add_argument("--plot", type=picture_file, metavar="FILE", help="loss against time")
    add_directory_argument(parser)


def run(arguments: argparse.Namespace) -> Iterator[Row]:
    if min(arguments.rounds, arguments.exchanges) < 2:
        raise SystemExit("the first exchange is not timed, so ask for two or more")
    pretrained.download(arguments.model)
    curves = {}
    with tempfile.TemporaryDirectory(dir=arguments.directory) as folder:
        Path(folder, "passages.json").write_text(json.dumps(_passages(arguments.model)))
        options = ("memory", "rows", "every", "rounds", "exchanges")
        settings = {name: getattr(arguments, name) for name in options}
        for name in dict.fromkeys(arguments.contenders):
            job = Job(name, Path(folder), arguments.model, arguments.device.type, **settings)
            if name == RETURNING:
                yield {"contender": name, **_kill_and_return(job, arguments.rate, arguments.delay)}
                continue
            link = (_FAST_RATE, 0) if name == EXACT else (arguments.rate, arguments.delay)
            with cluster.machines(2, *link) as machines:
                cluster.launch(machines, 1, [*_SCRIPT, job.to_json()])
            row, curves[name] = _summary(job)
            print(name, row, curves[name], file=sys.stderr)
            yield {"contender": name, **row}
    if arguments.plot:
        _plot(curves, arguments)


def _passages(model: str) -> dict[str, list[list[int]]]:
    """Paragraphs of the standard library's source, as tokens, in a seeded order."""
    from transformers import AutoTokenizer

    paragraphs = dict.fromkeys(" ".join(each.split()) for each in standard_library().split("\n\n"))
    texts = [text for text in paragraphs if len(text) in _CHARACTERS]
    random.Random(0).shuffle(texts)
    tokenizer: Any = AutoTokenizer.from_pretrained(model)
    rows = tokenizer(texts, truncation=True, max_length=_MOST_TOKENS).input_ids
    return {"validation": rows[:_HELD_OUT], "train": rows[_HELD_OUT:]}


def _summary(job: Job) -> tuple[dict[str, Any], list[tuple[float, float]]]:
    """The first record is from before training, and the second is of the round that warms up."""
    both = list(zip(job.records(0), job.records(1), strict=True))
    seconds = [max(a["seconds"], b["seconds"]) for a, b in both]
    tokens = [a["tokens"] + b["tokens"] for a, b in both]
    losses = [statistics.mean([a["loss"], b["loss"]]) for a, b in both]
    speeds = [count / time for count, time in zip(tokens[2:], seconds[2:], strict=True)]
    row = {
        "tokens/s": sum(tokens[2:]) / sum(seconds[2:]),
        "range": f"{min(speeds):.1f} to {max(speeds):.1f}",
        "peak, MiB": max(record["peak"] for record in both[-1]) / 2**20,
        "tokens": sum(tokens),
        "seconds": sum(seconds),
        "loss before": losses[0],
        "loss": losses[-1],
    }
    return row, list(zip(itertools.accumulate(seconds), losses, strict=True))


def _kill_and_return(job: Job, rate: str, delay: int) -> dict[str, Any]:
    """The second site is killed early in the second round, and starts again from its checkpoint."""
    with ExitStack() as stack:
        machines = stack.enter_context(cluster.machines(2, rate, delay))
        stack.enter_context(sites.lighthouse(machines[0], min_replicas=1, join_timeout_ms=60_000))
        environment = cluster.environment(2) | {"RUST_LOG": "error"}

        def started(site: int, dies_at: int | None = None) -> "subprocess.Popen[bytes]":
            own = dataclasses.replace(job, site=site, dies_at=dies_at).to_json()
            command = ["ip", "netns", "exec", machines[site], sys.executable, *_SCRIPT, own]
            process = stack.enter_context(subprocess.Popen(command, env=environment))
            stack.callback(process.kill)
            return process

        start, survivor = time.perf_counter(), started(0)
        if started(1, job.every + 1).wait() != -signal.SIGKILL:
            raise SystemExit("the second site failed before it was killed; its output is above")
        if started(1).wait() or survivor.wait():
            raise SystemExit("a site failed; its output is above")
    first, second = (job.records(site)[-1] for site in range(2))
    seconds = time.perf_counter() - start
    if first["sites"] < 2:
        raise SystemExit("the run ended before the second site was back; raise --rounds")
    if first["final loss"] != second["final loss"]:
        raise AssertionError(f"the sites ended apart: {first} and {second}")
    return {
        "peak, MiB": max(first["peak"], second["peak"]) / 2**20,
        "seconds": seconds,
        "loss": first["final loss"],
        "rounds": first["rounds"],
        "sites at the end": first["sites"],
    }


def _plot(curves: dict[str, list[tuple[float, float]]], arguments: argparse.Namespace) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        label, style = (f"{name}, on a fast link", ":o") if name == EXACT else (name, "-o")
        axes.plot(*zip(*curve, strict=True), style, label=label, markersize=4)
    title = f"Two sites at {arguments.rate}, with {arguments.delay} ms each way"
    axes.set(xlabel="seconds of training", ylabel="validation loss", title=title)
    axes.legend()
    figure.savefig(arguments.plot, dpi=110)
