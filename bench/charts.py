"""Charts of saved results."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from bench.results import Result, number

_OURS = "#0072B2"
_STYLES = {
    "statement": ("one statement", "#D55E00", "s"),
    "unpaced": ("unpaced chunks", "#E69F00", "^"),
    "fixed-sleep": ("fixed 0.5 s sleep", "#009E73", "v"),
    "article": ("the article's loop", "#CC79A7", "D"),
    "classic": ("classic pacing", "#56B4E9", "P"),
    "automatic": ("automatic pacing (default)", _OURS, "o"),
}
_NUMBERS = FuncFormatter(lambda value, _: number(value))


def _tidy(axes: Axes) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.set_axisbelow(True)


def _tradeoff_panel(axes: Axes, result: Result, variant: str) -> None:
    if alone := result.spread(variant, "none", "p90"):
        axes.axhline(alone.value, color="0.35", linestyle="--", linewidth=1, label="no job")
    for name, (label, color, marker) in _STYLES.items():
        x, y = (result.spread(variant, name, key) for key in ("rows_per_second", "p90"))
        if x and y:
            axes.errorbar(
                x.value,
                y.value,
                xerr=[[x.value - x.low], [x.high - x.value]],
                yerr=[[y.value - y.low], [y.high - y.value]],
                fmt=marker,
                color=color,
                markersize=11 if name == "automatic" else 7,
                elinewidth=0.8,
                label=label,
            )
    axes.set(xlabel="job speed, rows/s", yscale="log")
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(_NUMBERS)
    axes.locator_params(axis="x", nbins=5)
    axes.yaxis.set_major_formatter(_NUMBERS)
    axes.yaxis.set_minor_formatter(NullFormatter())
    _tidy(axes)


def _tradeoff(results: Mapping[int, Result]) -> Figure:
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    for axes, (percent, result) in zip(panels, results.items(), strict=True):
        _tradeoff_panel(axes, result, f"{percent}% load")
        axes.set_title(f"Live traffic at {percent}% of capacity")
    panels[0].set_ylabel("live p90 latency, ms (log scale)")
    figure.legend(
        *panels[-1].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False
    )
    return figure


def _step(result: Result) -> Figure:
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    speed, sleep = figure.subplots(2, 1, sharex=True)
    for sample in result.samples:
        seconds, rows, asleep = zip(*sample["series"], strict=True)
        speed.plot(seconds, rows, color=_OURS, alpha=0.6)
        sleep.plot(seconds, asleep, color=_OURS, alpha=0.6)
    for axes in (speed, sleep):
        axes.axvspan(0, result.samples[0]["load_seconds"], color="0.9", zorder=0)
        axes.set_ylim(bottom=0)
        axes.yaxis.set_major_formatter(_NUMBERS)
        _tidy(axes)
    speed.set(title="Live traffic at 75% of capacity (shaded); one line a round", ylabel="rows/s")
    sleep.set(xlabel="seconds since the load arrived", ylabel="share asleep", ylim=(0, 1.05))
    return figure


def draw(results: Mapping[str, Result], folder: Path) -> None:
    """Write the charts for which there are results."""
    loaded = {n: results[f"load-{n}"] for n in (30, 75) if f"load-{n}" in results}
    if loaded:
        _tradeoff(loaded).savefig(folder / "latency-and-speed.png", dpi=120)
    if "step" in results:
        _step(results["step"]).savefig(folder / "load-step.png", dpi=120)
