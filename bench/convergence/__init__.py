"""What compression and small state cost in accuracy, as means over paired seeds."""

import argparse
import importlib.util
import statistics
from collections.abc import Iterator
from pathlib import Path

from bench.convergence import batches, finetune, images, local, muon, optimizers, skewed, words
from bench.convergence.runs import OnRanks, Result, Results, Settings
from bench.data import FASHION_MNIST, require_fashion_mnist
from scrimp.bench.report import Row, picture_file, positive

_SUITES: dict[str, OnRanks | optimizers.InOneProcess] = {
    **images.SUITES,
    **batches.SUITES,
    **words.SUITES,
    **skewed.SUITES,
    **finetune.SUITES,
    **optimizers.SUITES,
    **muon.SUITES,
    **local.SUITES,
}
_ON_RANKS = {name for name, suite in _SUITES.items() if isinstance(suite, OnRanks)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--suites", nargs="+", choices=_SUITES, default=list(_SUITES))
    parser.add_argument("--seeds", type=positive, default=3, help="fine-tuning always takes one")
    parser.add_argument("--steps", type=positive, help="by default, each suite's own")
    parser.add_argument("--runs", nargs="+", default=[], help="by default, all of each suite")
    parser.add_argument("--fashion-mnist", type=Path, default=FASHION_MNIST, metavar="FOLDER")
    parser.add_argument(
        "--plot", type=picture_file, metavar="FILE", help="training loss against bytes"
    )


def _check_needs(arguments: argparse.Namespace) -> None:
    if {*images.SUITES, *batches.SUITES} & set(arguments.suites):
        require_fashion_mnist(arguments.fashion_mnist)
    for module, is_needed in (
        ("transformers", finetune.SUITES.keys() & arguments.suites),
        ("peft", "smollm2-lora" in arguments.suites),
    ):
        if is_needed and not importlib.util.find_spec(module):
            raise SystemExit(f"this run needs {module}; pip install it")
    if arguments.plot and _ON_RANKS.isdisjoint(arguments.suites):
        raise SystemExit(f"{arguments.suites} send no bytes, so there is nothing to plot")


def _chosen_runs(suites: list[str], wanted: list[str]) -> dict[str, list[str]]:
    """The names of the runs to make in each suite."""
    known = dict.fromkeys(name for suite in suites for name in _SUITES[suite].runs)
    if unknown := [name for name in wanted if name not in known]:
        raise SystemExit(f"these suites have no runs {unknown}; choose from {list(known)}")
    chosen = {s: [name for name in _SUITES[s].runs if name in (wanted or known)] for s in suites}
    if empty := [suite for suite, names in chosen.items() if not names]:
        raise SystemExit(
            f"the suites {empty} have none of the runs {wanted}; leave them out of --suites"
        )
    return chosen


def run(arguments: argparse.Namespace) -> Iterator[Row]:
    _check_needs(arguments)
    settings = Settings(arguments.device, arguments.seeds, arguments.steps, arguments.fashion_mnist)
    results = {}
    for suite, names in _chosen_runs(arguments.suites, arguments.runs).items():
        results[suite] = _SUITES[suite].measure(settings, names)
        yield from _rows(suite, results[suite])
    if arguments.plot:
        _plot({s: runs for s, runs in results.items() if s in _ON_RANKS}, arguments.plot)


def _rows(suite: str, runs: Results) -> list[Row]:
    """Each run against the first: a loss in percent of it, and an accuracy in points."""
    means = {name: statistics.mean(r["score"] for r in seeds) for name, seeds in runs.items()}
    first, is_accuracy = next(iter(means.values())), suite in images.SUITES
    return [
        {
            "suite": suite,
            "run": name,
            "accuracy, %" if is_accuracy else "validation loss": mean,
            "against the first": f"{mean - first:+.2f}"
            if is_accuracy
            else f"{mean / first - 1:+.2%}",
            "MB sent by a rank": runs[name][0]["bytes"] / 1e6 or None,
            **_exchanges(runs[name]),
            "seeds": " ".join(f"{result['score']:.4g}" for result in runs[name]),
        }
        for name, mean in means.items()
    ]


def _exchanges(seeds: list[Result]) -> Row:
    counts = [str(result["exchanges"]) for result in seeds if result["exchanges"]]
    return {"exchanges": " ".join(counts)} if counts else {}


def _plot(results: dict[str, Results], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((6 * len(results), 4.2), layout="constrained")
    for number, (suite, runs) in enumerate(results.items(), 1):
        axes = figure.add_subplot(1, len(results), number)
        for name, seeds in runs.items():
            # Seeds that chose different batch sizes may differ by a point.
            curves = zip(*(r["curve"] for r in seeds), strict=False)
            losses = [statistics.mean(point) for point in curves]
            sent = [seeds[0]["bytes"] / 1e6 * (i + 1) / len(losses) for i in range(len(losses))]
            axes.semilogx(sent, losses, label=name)
        axes.set(title=suite, xlabel="MB sent by a rank", ylabel="training loss")
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small")
    figure.savefig(path, dpi=110)
