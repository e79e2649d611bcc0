"""The picture of a sweep: the envelope, and the throughput curves that it comes from."""

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from lab.report.style import BLUE, GREEN, GREY, RED, YELLOW, tidy
from lab.sweep.survey import Survey
from lab.sweep.walls import WALLS


def envelope(survey: Survey) -> Figure:
    figure = Figure(figsize=(12, 4.2), layout="constrained")
    walls, curves = figure.subplots(1, 2)
    findings = survey.findings
    sizes = [sum(finding.size) for finding in findings]
    capacities = [finding.capacity or 0.5 for finding in findings]
    walls.fill_between(sizes, 0.5, capacities, color=GREEN, alpha=0.2, linewidth=0)
    walls.plot(sizes, capacities, "o-", color=GREEN, label="capacity")
    for name, colour, marker in zip(WALLS, (BLUE, YELLOW, RED, GREY), "s^Dx", strict=True):
        found = {sum(f.size): f.envelope.walls[name] for f in findings if name in f.envelope.walls}
        if found:
            style = f"{marker}--"
            walls.plot(list(found), list(found.values()), style, color=colour, label=f"{name} wall")
    walls.set(xlabel="tokens per request", ylabel="concurrent calls", xscale="log")
    walls.set_yscale("log", base=2)
    walls.set_ylim(bottom=0.8)
    walls.set_xticks(sizes)
    walls.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    for finding in findings:
        steps = finding.envelope.steps
        rates = [step.calls_per_s * finding.size.output for step in steps]
        curves.plot([step.concurrency for step in steps], rates, ".-", label=str(finding.size))
        if finding.output_tokens_per_s:
            curves.plot(
                finding.capacity, finding.output_tokens_per_s, "ko", fillstyle="none", ms=10
            )
    curves.set(xlabel="concurrent calls (capacity is circled)", ylabel="output tokens per second")
    curves.set_xscale("log", base=2)
    curves.set_ylim(bottom=0)
    for axes in (walls, curves):
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.legend(frameon=False, fontsize=9)
        tidy(axes)
    return figure
