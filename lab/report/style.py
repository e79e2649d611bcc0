"""The look that all plots share."""

from matplotlib.axes import Axes

# Okabe and Ito's palette, which stays distinct for colour-blind readers.
GREEN, YELLOW, BLUE, RED, GREY = "#009e73", "#f0c94a", "#56b4e9", "#d55e00", "#777777"


def tidy(axes: Axes) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=8)
    axes.grid(axis="y", alpha=0.25)
    axes.set_axisbelow(True)
