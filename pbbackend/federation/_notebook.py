"""A run's progress bar in a notebook. It is plain HTML, so it needs no widgets and stays in the saved file."""

import html
import importlib
import sys
import time
from collections.abc import Sequence
from typing import Any

from pbbackend._runfolder.tables import RoundRow
from pbbackend.federation.observer import Observer

_REDRAW_S = 0.2


def is_in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class NotebookBar(Observer):
    def __init__(self, rounds: int) -> None:
        self._rounds = rounds
        self._round = 0
        self._measures = ""
        self._handle: Any = None
        self._drawn_at = 0.0

    def on_data(self, notes: Sequence[str]) -> None:
        for note in notes:
            print(note)

    def on_begin(self) -> None:
        self._handle = importlib.import_module("IPython.display").display(self._content(), raw=True, display_id=True)

    def on_round(self, row: RoundRow) -> None:
        self._round = row.round
        self._measures = "".join(f", {name} {value:.4f}" for name, value in row.measures.items())
        if time.monotonic() - self._drawn_at >= _REDRAW_S:
            self._draw()

    def on_end(self) -> None:
        if self._handle is not None:
            self._draw()

    def _draw(self) -> None:
        self._drawn_at = time.monotonic()
        self._handle.update(self._content(), raw=True)

    def _content(self) -> dict[str, str]:
        text = f"round {self._round}/{self._rounds}{self._measures}"
        bar = f'<progress value="{self._round}" max="{self._rounds}"></progress>'
        return {"text/plain": text, "text/html": f"{bar} {html.escape(text)}"}
