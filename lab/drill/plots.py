"""Plots of a drill over time: one row for each arm, on shared axes so that rows can be compared."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lab.drill.results import Results
from lab.drill.score import Score
from lab.report.style import BLUE, GREEN, GREY, RED, YELLOW, tidy

_FATES = {"on_time": GREEN, "late": YELLOW, "refused": BLUE, "failed": RED}
type Phases = Sequence[tuple[str, float, float]]


def figures(results: Results) -> dict[str, Figure]:
    """By caption, of each arm's first run."""
    first = [runs[0] for runs in results.by_arm().values()]
    drawn = {f"Over time, seed {first[0].seed}": _over_time(first, results.phases)}
    if proxied := [run for run in first if run.samples[0].front_rss]:
        drawn["Memory of the proxy"] = _memory(proxied)
    return drawn


def _over_time(runs: Sequence[Score], phases: Phases) -> Figure:
    figure = Figure(figsize=(12, 1 + 1.35 * len(runs)), layout="constrained")
    rows = figure.subplots(len(runs), 3, sharex="col", sharey="col", squeeze=False)
    for (fates, latency, queues), run in zip(rows, runs, strict=True):
        _fates(fates, run, phases[-1][2] or 1)
        fates.set_ylabel(run.arm, rotation=0, ha="right", va="center", fontweight="bold")
        medians = [(m.at, m.median_latency) for m in run.timeline if m.median_latency is not None]
        latency.plot([at for at, _ in medians], [s for _, s in medians], ".", color="#333333")
        _queues(queues, run)
        for axes in (fates, latency, queues):
            tidy(axes)
            for _, start, _ in phases[1:]:
                axes.axvline(start, color=GREY, linewidth=0.6, linestyle=":")
        _events(queues, run)
    titles = ("Calls per second, by their fate", "Median seconds to deliver", "Calls waiting")
    labels = ("time of arrival, s", "time of arrival, s", "time, s")
    for top, bottom, title, label in zip(rows[0], rows[-1], titles, labels, strict=True):
        top.set_title(title, fontsize=10, pad=22)
        top.set_ylim(0, max(top.get_ylim()[1], 1))
        bottom.set_xlabel(label, fontsize=9)
    rows[0][1].set_xlim(rows[0][0].get_xlim())
    for axes in rows[0][::2]:
        place = {"loc": "lower center", "bbox_to_anchor": (0.5, 0.98), "ncols": 4}
        axes.legend(frameon=False, fontsize=8, columnspacing=1, handlelength=1, **place)
    return figure


def _fates(axes: Axes, run: Score, end: float) -> None:
    edges = [moment.at for moment in run.timeline] + [end]
    floor = [0.0] * len(run.timeline)
    for fate, colour in _FATES.items():
        top = [low + getattr(moment, fate) for low, moment in zip(floor, run.timeline, strict=True)]
        label = fate.replace("_", " ")
        axes.stairs(top, edges, baseline=floor, fill=True, color=colour, linewidth=0, label=label)
        floor = top


def _queues(axes: Axes, run: Score) -> None:
    times = [sample.at for sample in run.samples]
    axes.plot(times, [s.engine_waiting for s in run.samples], color=RED, label="in the engines")
    axes.plot(times, [s.gateway_queued for s in run.samples], color=BLUE, label="in Tidegate")


def _events(axes: Axes, run: Score) -> None:
    """Mark them along the top; name them too, unless there are too many to read."""
    top = axes.get_xaxis_transform()
    for at, what in run.events:
        axes.plot(at, 0.97, "v", color=GREY, markersize=4, transform=top)
        if len(run.events) <= 6:
            axes.text(at, 0.9, what, fontsize=7, rotation=90, ha="center", va="top", transform=top)


def _memory(runs: Sequence[Score]) -> Figure:
    figure = Figure(figsize=(12, 2.6), layout="constrained")
    axes = figure.subplots()
    for run in runs:
        sizes = [sample.front_rss / 2**20 for sample in run.samples]
        axes.plot([sample.at for sample in run.samples], sizes, label=run.arm)
    axes.set(xlabel="time, s", ylabel="resident MiB", ylim=(0, axes.get_ylim()[1] * 1.1))
    axes.legend(frameon=False, fontsize=8, loc="center left", bbox_to_anchor=(1, 0.5))
    tidy(axes)
    return figure
