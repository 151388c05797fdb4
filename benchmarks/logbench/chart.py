"""The throughput of one message as bars, with a panel for each number of writers."""

from pathlib import Path

from logbench.messages import Message
from logbench.ours import Installed
from logbench.plan import CONTENDERS, Rate, Results

_COLORS = {"ours": "#1f6fb2", "peer": "#8a939b", "baseline": "#d3d8dc"}


def _short(cell: Rate) -> str:
    rate = cell.lines_per_s
    return (f"{rate / 1e6:.1f} M" if rate >= 999_500 else f"{rate / 1e3:.0f} k") + (" *" if cell.damaged_share else "")


def draw(results: Results, message: Message, path: Path, *, caption: str) -> None:
    """The format follows the file's suffix."""
    import matplotlib
    from matplotlib.figure import Figure

    cells = {(each.writers, each.contender): each for each in results.throughput if each.message == message.key}
    rates = {key: each.lines_per_s for key, each in cells.items()}
    counts = sorted({writers for writers, _ in rates})
    sort_by = 4 if 4 in counts else counts[0]
    kinds = [kind for kind in CONTENDERS.values() if (sort_by, kind.key) in rates]
    # From the bottom up.
    kinds.sort(key=lambda kind: (kind is Installed, kind.role != "baseline", rates[sort_by, kind.key]))

    figure = Figure(figsize=(max(2.6 + 2.2 * len(counts), 7), 1.3 + 0.3 * len(kinds)), layout="constrained")
    panels = figure.subplots(1, len(counts), sharex=True, sharey=True, squeeze=False)[0]
    for panel, writers in zip(panels, counts, strict=True):
        lengths = [rates[writers, kind.key] for kind in kinds]
        bars = panel.barh([kind.label for kind in kinds], lengths, 0.68, color=[_COLORS[kind.role] for kind in kinds])
        panel.bar_label(bars, [_short(cells[writers, kind.key]) for kind in kinds], padding=3, fontsize=9)
        panel.set_title("1 writer" if writers == 1 else f"{writers} writers", loc="left", fontsize=10)
        panel.set(xlim=(0, max(rates.values()) * 1.35), xticks=[])
        panel.tick_params(left=False)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle(f"Lines a second into one file: {message.label}", fontweight="bold")
    if any(each.damaged_share for each in cells.values()):
        caption = f"* Some lines were torn, missing or wrong.\n{caption}"
    figure.supxlabel(caption, fontsize=8, color="#555555")
    with matplotlib.rc_context({"svg.hashsalt": "pbbackend"}):  # The same figures give the same file.
        figure.savefig(path, dpi=150, metadata={"Date": None} if path.suffix == ".svg" else None)
