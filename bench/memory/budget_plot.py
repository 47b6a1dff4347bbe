"""Time against memory, for each way of saving it."""

from pathlib import Path

from bench.memory.budget_contenders import Peaks
from bench.memory.drift import Timing

_SERIES = {
    "fit": ("memory.fit", "o-"),
    "grid": ("memory.fit, grid plans alone", ".--"),
    "compile": ("torch.compile, activation_memory_budget", "^-"),
    "checkpoint": ("checkpoint on each block", "s"),
    "selective": ("selective checkpoint, keeping products", "D"),
    "plain": ("plain", "k*"),
}


def draw(peaks: Peaks, times: dict[str, Timing], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7, 4.2), layout="constrained")
    axes = figure.subplots()
    for kind, (label, style) in _SERIES.items():
        names = [name for name in times if name.split()[0] == kind]
        names.sort(key=lambda name: peaks[name][1])
        memory = [100 * peaks[name][1] / peaks["plain"][1] for name in names]
        axes.plot(memory, [times[name].ratio for name in names], style, label=label)
    axes.set(xlabel="measured peak, % of plain", ylabel="step time, x plain", xlim=0)
    axes.set_title("BERT with 12 layers of width 256, 8x128 tokens", fontsize="medium")
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")
    figure.savefig(path, dpi=110)
