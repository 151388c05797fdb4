"""Tables of figures, and of targets beside what was measured."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tabulate import tabulate

from common import show_progress

_RELATIONS = {"at least": operator.ge, "over": operator.gt, "at most": operator.le, "under": operator.lt}


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]], *, text_columns: int = 1) -> None:
    """Prints Markdown that also lines up in a terminal. Columns after the first `text_columns` are aligned right."""
    if body := list(rows):
        show_progress()
        alignment = ["left"] * text_columns + ["right"] * (len(header) - text_columns)
        print(f"\n{title}\n\n{tabulate(body, header, 'pipe', colalign=alignment, disable_numparse=True)}", flush=True)


def ratio(first: float | None, second: float | None) -> float | None:
    return None if first is None or not second else first / second


@dataclass(frozen=True)
class Target:
    name: str
    relation: str
    bound: float
    unit: str
    measured: float | None
    met: bool | None  # None if the run left out some of what the target needs.


def target(
    name: str, relation: str, bound: float, measured: float | None, *, unit: str = "x", is_complete: bool = True
) -> Target:
    met = _RELATIONS[relation](measured, bound) if measured is not None and is_complete else None
    return Target(name, relation, bound, unit, measured, met)


def print_targets(targets: Iterable[Target]) -> None:
    """Leaves out those that were not measured."""
    rows = (
        [
            each.name,
            f"{each.relation} {each.bound:g}{each.unit}",
            f"{each.measured:,.2f}{each.unit}",
            {True: "met", False: "NOT MET", None: "partial run"}[each.met],
        ]
        for each in targets
        if each.measured is not None
    )
    print_table("Targets", ["", "target", "measured", "verdict"], rows, text_columns=2)
