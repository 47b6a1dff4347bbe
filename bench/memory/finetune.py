"""Fine-tuning a pretrained language model under `memory.limit`, against stock torch and peft.

Each contender is an ordinary process, whose peak from start to end, time and losses are reported.
The rival first runs alone, since limits are shares of its peak. Then all take turns, step by step.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from subprocess import PIPE
from typing import Any

from bench import pretrained
from bench.data import unindented_library
from bench.figures import extremes
from scrimp.bench._figures import ratios
from scrimp.bench.report import Row, picture_file, positive

_FIRST_STEPS = 4
_SCRIPT = Path(__file__).with_name("finetune_run.py")
_ALLOCATOR_SETTINGS = ("MALLOC_", "GLIBC_TUNABLES", "LD_PRELOAD", "PYTORCH_", "THP_")
_BASELINES = {"full": "torch, fused AdamW", "lora": "peft, checkpoints"}

Result = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--finetune-model", default=pretrained.SMOLLM2, metavar="NAME")
    parser.add_argument("--finetune-jobs", nargs="+", choices=_BASELINES, default=list(_BASELINES))
    for name, default in (("full", [24, 40, 70]), ("lora", [90])):
        parser.add_argument(
            f"--finetune-{name}-limits",
            nargs="+",
            type=positive,
            default=default,
            metavar="PERCENT",
            help=f"of the peak of {_BASELINES[name]} (%(default)s)",
        )
    parser.add_argument(
        "--finetune-steps", type=positive, default=8, help=f"after the first {_FIRST_STEPS}"
    )
    parser.add_argument(
        "--finetune-plot", type=picture_file, metavar="FILE", help="draws time against the limit"
    )


def run(arguments: argparse.Namespace) -> list[Row]:
    _download(arguments.finetune_model)
    with tempfile.NamedTemporaryFile("w") as text:
        text.write(unindented_library()[: 1 << 20])
        text.flush()
        rows = [row for job in arguments.finetune_jobs for row in _race(job, text.name, arguments)]
    if arguments.finetune_plot:
        _draw(rows, arguments.finetune_model, arguments.finetune_plot)
    return rows


def _download(name: str) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    AutoTokenizer.from_pretrained(name)
    AutoModelForCausalLM.from_pretrained(name)


def _race(job: str, text: str, arguments: argparse.Namespace) -> list[Row]:
    from bench.memory.finetune_run import Settings

    steps, place = _FIRST_STEPS + arguments.finetune_steps, arguments.directory
    common = Settings(arguments.finetune_model, text, str(arguments.device), place, steps)
    common = common._replace(lora=job == "lora")
    contenders = {_BASELINES[job]: common._replace(checkpoints=common.lora)}
    [trial] = _in_turns(contenders.values())
    for percent in getattr(arguments, f"finetune_{job}_limits"):
        limit = trial["peak"] * percent // 100
        # The usual way of loading may pass the limit by itself.
        is_tight = limit < 1.02 * trial["loading peak"]
        contenders[f"limit {percent}%"] = common._replace(limit=limit, loads_offloaded=is_tight)
    results = _in_turns(contenders.values())
    return [
        _row(job, name, result | {"limit": settings.limit}, results[0])
        for (name, settings), result in zip(contenders.items(), results, strict=True)
    ]


def _in_turns(contenders: Iterable[tuple[Any, ...]]) -> list[Result]:
    plain = {k: v for k, v in os.environ.items() if not k.startswith(_ALLOCATOR_SETTINGS)}
    with contextlib.ExitStack() as stack:
        processes, results = [], []
        for settings in contenders:
            command = [sys.executable, str(_SCRIPT), json.dumps(settings)]
            process = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, env=plain, text=True)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
            results.append(_until_it_stops(process))
        while None in results:
            for number in (n for n, result in enumerate(results) if result is None):
                print(file=processes[number].stdin, flush=True)
                results[number] = _until_it_stops(processes[number])
    return [result for result in results if result is not None]


def _until_it_stops(process: "subprocess.Popen[str]") -> Result | None:
    """None if it is waiting for its next turn."""
    from bench.memory.finetune_run import WAITING

    for line in process.stdout or ():
        if line.strip() == WAITING:
            return None
        if line.startswith("{"):
            process.wait()
            return dict(json.loads(line))
        print(line, end="", file=sys.stderr)
    raise RuntimeError(f"a contender ended with status {process.wait()}; its error is above")


def _row(job: str, name: str, own: Result, stock: Result) -> Row:
    row: Row = {"op": job, "contender": name, "limit, MiB": own.get("limit", 0) / 2**20 or None}
    if "least" in own:
        return {**row, "measures": f"refused; the least is {own['least'] / 2**20:.0f} MiB"}

    def ratio(field: str, start: int = _FIRST_STEPS) -> float:
        return float(sum(own[field][start:]) / sum(stock[field][start:]))

    later, pairs = own["seconds"][_FIRST_STEPS:], zip(own["losses"], stock["losses"], strict=True)
    errors = [100 * abs(loss / expected - 1) for loss, expected in pairs]
    if not all(error < 100 for error in errors):
        raise AssertionError(f"{name} has losses {own['losses']}, not {stock['losses']}")
    return {
        **row,
        "peak, MiB": own["peak"] / 2**20,
        "% of stock": 100 * own["peak"] / stock["peak"],
        "s a step": sum(later) / len(later),
        "x stock": ratio("seconds"),
        "step by step": extremes(ratios(later, stock["seconds"][_FIRST_STEPS:])),
        "in CPU time": ratio("cpu"),
        "with the first steps": ratio("seconds", 0),
        "start, s": own["start"],
        "last loss": own["losses"][-1],
        "worst loss, % off": max(errors),
        "measures": ", ".join(measure.split()[-1] for measure in own.get("measures", ())),
    }


def _draw(rows: list[Any], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7, 4.2), layout="constrained")
    axes = figure.subplots()
    for (job, baseline), color in zip(_BASELINES.items(), ("C0", "C1"), strict=True):
        if not (ran := [row for row in rows if row["op"] == job and "s a step" in row]):
            continue
        points = sorted((row["limit, MiB"], row["s a step"]) for row in ran[1:])
        label = f"memory.limit, {'LoRA' if job == 'lora' else 'all weights'}"
        axes.plot([x for x, _ in points], [y for _, y in points], "o-", color=color, label=label)
        axes.plot(ran[0]["peak, MiB"], ran[0]["s a step"], "*", ms=12, color=color, label=baseline)
    axes.set(xlabel="limit, or a rival's peak, MiB", ylabel="seconds a step", xlim=0, ylim=0)
    axes.set_title(f"{title}, batches of up to 2x256 tokens", fontsize="medium")
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")
    figure.savefig(path, dpi=110)
