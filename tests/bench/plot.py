"""Draws the side-by-side rollouts."""

from collections.abc import Sequence
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

from tests.rig.rollout import DRAINER, SCENARIO, Measurement

PANELS = {
    "Failed requests (%)": (lambda m: 100 * m.failed / m.sent, "{:.1f}"),
    "Last response to SIGTERM (s, median)": (lambda m: median(m.stop_delays), "{:.2f}"),
    "Pod-seconds terminating": (lambda m: m.mean("terminating"), "{:.0f}"),
    "Rollout, to new pods ready (s)": (lambda m: m.mean("until_ready"), "{:.1f}"),
}


def draw(results: Sequence[Measurement], file: Path) -> None:
    figure = Figure(figsize=(10, 4.6), layout="constrained")
    figure.suptitle(SCENARIO, fontsize=9, color="#555555")
    names = [result.name for result in results]
    colours = ["#1f6fb2" if name == DRAINER.name else "#a8adb3" for name in names]
    for axes, (title, (value, style)) in zip(figure.subplots(2, 2).flat, PANELS.items(), strict=True):
        axes.bar_label(axes.barh(names, list(map(value, results)), color=colours), fmt=style, padding=3)
        axes.set_title(title, loc="left", fontsize=11)
        axes.invert_yaxis()
        axes.margins(x=0.12)
        axes.set_xticks([])
        axes.tick_params(left=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=110)
