"""Time against memory, for each way of saving it."""

from pathlib import Path

_SERIES = {
    "fit": ("memory.fit", "o-"),
    "grid": ("memory.fit, grid plans alone", ".--"),
    "compile": ("torch.compile, activation_memory_budget", "^-"),
    "checkpoint": ("checkpoint on each block", "s"),
    "selective": ("selective checkpoint, keeping products", "D"),
    "plain": ("plain", "k*"),
}


def draw(points: dict[str, tuple[int, float]], path: Path) -> None:
    """Each contender has its peak, and its time over a plain step's."""
    from matplotlib.figure import Figure

    figure = Figure((7, 4.2), layout="constrained")
    axes = figure.subplots()
    for kind, (label, style) in _SERIES.items():
        series = sorted(point for name, point in points.items() if name.split()[0] == kind)
        memory = [100 * peak / points["plain"][0] for peak, _ in series]
        axes.plot(memory, [ratio for _, ratio in series], style, label=label)
    axes.set(xlabel="measured peak, % of plain", ylabel="step time, x plain", xlim=0)
    axes.set_title("BERT with 12 layers of width 256, 8x128 tokens", fontsize="medium")
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")
    figure.savefig(path, dpi=110)
