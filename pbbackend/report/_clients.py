"""Each client's latest score: a row a client, the worst at the top."""

import numpy as np
from matplotlib.ticker import PercentFormatter

from pbbackend.report import _charts
from pbbackend.report._tables import Tasks
from pbbackend.report._words import ClientNames, number, percent

_MAX_DOTS = 100
_LARGEST = 1e100


def draw_clients(tasks: Tasks, names: ClientNames) -> _charts.Chart | None:
    """Of the accuracy on clients' own test splits, or else of their training loss."""
    is_accuracy = bool(np.isfinite(tasks.accuracy).any())
    measured = tasks.accuracy if is_accuracy else tasks.loss
    newest_first = np.flatnonzero(np.abs(measured) < _LARGEST)[::-1]
    if not len(newest_first):
        return None
    latest = newest_first[np.unique(tasks.client[newest_first], return_index=True)[1]]
    latest = latest[np.argsort(measured[latest] * (1 if is_accuracy else -1), kind="stable")]
    drawn = latest[_charts.spread(len(latest), _MAX_DOTS)]
    height = min(1.0 + 0.15 * len(drawn), 4.0)
    figure, (axes,) = _charts.panels(_charts.HALF_WIDTH, height, left=_charts.margin_for(names))
    axes.plot(measured[drawn], np.arange(len(drawn)), "o", color="#3d74c4", ms=5, clip_on=False, gid="clients")
    _charts.name_rows(axes, tasks.client[drawn], names)
    axes.set(xlabel="accuracy on its own test split" if is_accuracy else "training loss", ylabel="client")
    axes.grid()
    if is_accuracy:
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.set_xlim(min(measured[drawn].min(), 0), max(measured[drawn].max(), 1))
    shown, worst = percent if is_accuracy else number, latest[0]
    caption = f"The median is {shown(float(np.median(measured[latest])))}, and the worst client is "
    caption += f"{names.of(tasks.client[worst])} with {shown(measured[worst])}. Each is from the client's last report."
    if len(drawn) < len(latest):
        caption += f" Drawn: {len(drawn)} of {len(latest):,} clients, evenly spread."
    measure = "accuracy" if is_accuracy else "loss"
    rows = [[names.of(tasks.client[each]), tasks.round[each], measured[each]] for each in drawn]
    title = "Accuracy by client" if is_accuracy else "Training loss by client"
    return _charts.Chart(
        title, _charts.svg(figure), _charts.as_csv([["client", "round", measure], *rows]), caption=caption
    )
