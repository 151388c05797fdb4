"""pbbackend evaluate"""

import contextlib
import gc
import json
import math
import sys
from pathlib import Path
from typing import Annotated

import typer

from pbbackend.cli._stdout import say


def evaluate(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.", readable=False)],
    data: Annotated[
        str | None,
        typer.Option(metavar="SOURCE", help="Score this source's test part, or all of it if it has none."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Score a run's model on its held-out rows, or on other data.

    It runs the code that the run's config names.
    """
    gc.set_threshold(20_000)  # For importing torch, as in `run`.
    from pbbackend.federation import Result

    result = Result.open(run)
    with contextlib.redirect_stdout(sys.stderr):  # What users' code prints is no part of the result.
        scores = result.evaluate(data)
    if as_json:
        finite = {name: value if math.isfinite(value) else None for name, value in scores.items()}
        say(json.dumps({"accuracy": None, "loss": None} | finite))
    else:
        width = max(map(len, scores), default=0)
        say(*(f"{name:{width}}  {value:.4f}" for name, value in scores.items()))
