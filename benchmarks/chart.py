"""The headline rows as one SVG. Equal results give an equal file."""

from collections.abc import Sequence

from benchmarks.model import Result
from benchmarks.rows import HEADLINES

_OURS, _THEIRS, _INK = "#d9480f", "#adb5bd", "#343a40"
_COLUMNS = 2
_CAPTION = (
    "Seconds from a cold start; less is better. Local servers on two cores, not a real cloud."
)
_NOT_PEERS = ("released", "floor")


def draw(results: Sequence[Result], path: str) -> None:
    """Draw the headline rows that are among `results`. Raises ValueError if none is."""
    import matplotlib
    from matplotlib.figure import Figure

    measured = {
        (result.row.name, result.setting): result
        for result in results
        if any(outcome.medians for outcome in result.outcomes.values())
    }
    shown = {title: measured[key] for key, title in HEADLINES.items() if key in measured}
    if not shown:
        names = ", ".join(name for name, _ in HEADLINES)
        raise ValueError(f"the chart needs one of the rows {names}, under its usual setting")

    style = {"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "warmfs", "text.color": _INK}
    with matplotlib.rc_context(style):
        lines = -(-len(shown) // _COLUMNS)
        figure = Figure(figsize=(9, 1.55 * lines + 0.5), layout="constrained")
        figure.suptitle(_CAPTION, size=9)
        for index, (title, result) in enumerate(shown.items(), 1):
            axes = figure.add_subplot(lines, _COLUMNS, index)
            times = {
                label: outcome.medians[""].seconds
                for label, outcome in result.outcomes.items()
                if outcome.medians and label not in _NOT_PEERS
            }
            times = dict(sorted(times.items(), key=lambda item: item[1]))
            colours = [_OURS if label == "warmfs" else _THEIRS for label in times]
            bars = axes.barh(list(times), list(times.values()), color=colours, height=0.7)
            axes.bar_label(bars, fmt="%.2f", padding=3)
            axes.set_title(title, loc="left", size=9, weight="bold")
            axes.set_xlim(0, max(times.values()) * 1.15)
            axes.set_xticks([])
            axes.invert_yaxis()
            axes.tick_params(length=0, labelcolor=_INK)
            axes.set_frame_on(False)
        figure.savefig(path, metadata={"Date": None, "Creator": None})
