"""Draws each suite's gain and peak memory against glibc."""

from pathlib import Path

# Only `make bench-report` installs matplotlib, so a type check may run without it.
import matplotlib.pyplot as plt  # type: ignore[import-not-found, unused-ignore]

from results import BASELINE, Score

SUBJECT_COLOUR = "#d55e00"
OTHER_COLOURS = ["#0072b2", "#56b4e9", "#009e73", "#999999", "#cc79a7"]
# Text stays text, and the same results give the same bytes.
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "kerf", "font.family": "sans-serif", "font.size": 9}


def draw(suites: dict[str, dict[str, Score]], subject: str, path: Path) -> None:
    names = list(dict.fromkeys(name for means in suites.values() for name in means if name != BASELINE))
    thickness = 0.84 / max(len(names), 1)
    plt.rcParams.update(STYLE)
    size = (9, 1.2 + 0.17 * len(names) * len(suites))
    figure, panels = plt.subplots(1, 2, sharey=True, figsize=size, width_ratios=(3, 2), layout="constrained")
    titles = {"gain": "Gain over glibc (more is better)", "memory": "Peak memory against glibc (less is better)"}
    for panel, (measure, title) in zip(panels, titles.items(), strict=True):
        for slot, name in enumerate(names):
            bars = {
                place + (slot - (len(names) - 1) / 2) * thickness: value
                for place, means in enumerate(suites.values())
                if name in means and (value := means[name].gain.estimate if measure == "gain" else means[name].memory)
            }
            colour = SUBJECT_COLOUR if name == subject else OTHER_COLOURS[(slot - 1) % len(OTHER_COLOURS)]
            label = name if measure == "gain" else None
            drawn = panel.barh(list(bars), list(bars.values()), thickness, color=colour, label=label)
            panel.bar_label(drawn, fmt="%.2f", padding=2, fontsize=7)
        panel.axvline(1, color="black", linewidth=0.6, zorder=0)
        panel.margins(x=0.1, y=0.01)
        panel.set_title(title)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(suites)), list(suites))
    panels[0].invert_yaxis()
    figure.legend(loc="outside upper center", ncols=len(names), frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
