"""The label mix of clients: read from the run folder, and drawn."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.ticker import MaxNLocator, PercentFormatter

from pbbackend._runfolder import names
from pbbackend._runfolder.formats import parsing
from pbbackend._runfolder.labels import LabelCounts, LabelInfo, read_labels
from pbbackend._util.text import one_line
from pbbackend._util.wording import counted
from pbbackend.report import _charts
from pbbackend.report._words import ClientNames, cut, number, shortened, span

_MAX_CLIENTS = 100
_COLORS = (
    *("#4e79a7", "#f28e2b", "#59a14f", "#e15759", "#b07aa1", "#edc948", "#76b7b2", "#ff9da7", "#9c755f", "#bab0ac"),
    *("#a0cbe8", "#ffd0a0", "#a4dc96", "#9c2f3a", "#6b4a8e", "#a88a1c", "#2f7470", "#d3549a", "#d7b5a6", "#555b66"),
)
_RAMP = ("#440154", "#482878", "#3e4989", "#31688e", "#26828e", "#1f9e89", "#35b779", "#6ece58", "#b5de2b", "#fde725")


@dataclass(frozen=True, kw_only=True)
class LabelMix:
    """`counts` has a row for each of `clients`, and a column for each of `names`."""

    clients: tuple[int, ...]
    names: tuple[str, ...]
    colors: tuple[str, ...]
    counts: tuple[tuple[int, ...], ...]
    caption: str
    client_names: ClientNames  # Of all clients.


def read_label_mix(folder: Path) -> LabelMix:
    with parsing(folder / names.LABELS):  # Its counts and its description may not fit each other.
        return _mix(*read_labels(folder))


def _mix(table: LabelCounts, info: LabelInfo) -> LabelMix:
    client, label, samples = table
    labels = info["labels"]
    together = -(-labels // len(_COLORS))  # Neighbouring labels share a colour if there are too few.
    firsts = range(0, labels, together)
    clients, row, kinds = np.unique(client, return_inverse=True, return_counts=True)
    counts = np.zeros((len(clients), len(firsts)), np.int64)
    np.add.at(counts, (row, label // together), samples)
    sizes = counts.sum(axis=1)
    order = np.lexsort((-counts.max(axis=1) / sizes, counts.argmax(axis=1)))
    order = order[_charts.spread(len(order), _MAX_CLIENTS)]

    caption = f"Clients hold {span(sizes.min(), sizes.max())} samples"
    if info["kind"] == "none":
        caption += ". A sample has several targets, so there is no one label to count."
    else:
        noun = "range" if info["kind"] == "ranges" else "label"
        caption += f", and {span(kinds.min(), kinds.max())} of the {counted(labels, noun)}"
        caption += " of the target." if info["kind"] == "ranges" else "."
    if len(clients) < info["clients"]:
        caption += f" The run recorded {len(clients):,} of its {info['clients']:,} clients."
    if len(order) < len(clients):
        caption += f" Drawn: {len(order)} of {len(clients):,} clients, evenly spread."
    if info["dynamic"]:
        caption += " Clients draw new samples at each selection; this is one draw."
    return LabelMix(
        clients=tuple(clients[order].tolist()),
        names=tuple(_name(info, first, min(first + together, labels) - 1) for first in firsts),
        colors=_RAMP if info["kind"] == "ranges" and labels <= len(_RAMP) else _COLORS,
        counts=tuple(map(tuple, counts[order].tolist())),
        caption=caption,
        client_names=ClientNames(tuple(map(str, info.get("client_names", ())))),
    )


def _name(info: LabelInfo, first: int, last: int) -> str:
    if info["kind"] == "none":
        return "all samples"
    if info["kind"] == "ranges":
        return f"from {number(info['starts'][first])}"
    known = info.get("names")
    ends = [known[label] if known else label for label in sorted({first, last})]
    return " to ".join(one_line(cut(str(end), 80)) for end in ends)


def draw_label_mix(mix: LabelMix) -> _charts.Chart:
    counts = np.array(mix.counts)
    sizes, places = counts.sum(axis=1), np.arange(len(counts))
    tops = counts.cumsum(axis=1) / sizes[:, None]
    bottoms = tops - counts / sizes[:, None]
    left, right = places - 0.43, places + 0.43
    clients = list(map(mix.client_names.of, mix.clients))
    ticks = [shortened(name, _charts.NAME_CHARACTERS) for name in clients] if len(clients) <= 20 else []
    longest = max(map(len, ticks), default=0)
    is_turned = longest * len(ticks) > 52
    extra = 0.07 * longest * is_turned
    figure, (above, below) = _charts.panels(_charts.HALF_WIDTH, 2.9 + extra, heights=(1, 4), bottom=0.48 + extra)
    _charts.boxes(above, left, right, np.zeros(len(sizes)), sizes, color="#b4bcc8", name="sizes")
    above.set(ylim=(0, sizes.max()), ylabel="samples")
    above.yaxis.set_major_locator(MaxNLocator(2, integer=True))
    keys = []
    for label, (name, color) in enumerate(zip(mix.names, mix.colors, strict=False)):
        has = counts[:, label] > 0
        edges = left[has], right[has], bottoms[has, label], tops[has, label]
        _charts.boxes(below, *edges, color=color, name=f"label-{label}")
        keys.append(_charts.Key(name, color))
    below.set(xlim=(-0.6, len(counts) - 0.4), ylim=(0, 1), xlabel="clients, by their commonest label", ylabel="share")
    below.yaxis.set_major_formatter(PercentFormatter(1))
    below.set_xticks(places[: len(ticks)], ticks, rotation=90 * is_turned)
    rows = [(client, *row) for client, row in zip(clients, mix.counts, strict=True)]
    numbers = _charts.as_csv([("client", *mix.names), *rows])
    return _charts.Chart("Label mix", _charts.svg(figure), numbers, tuple(keys), mix.caption)
