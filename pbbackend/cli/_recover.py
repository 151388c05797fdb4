"""pbbackend recover"""

import typer

from pbbackend._util.console import warn
from pbbackend.log.recovery import is_hub_name, recover_all


def recover() -> None:
    """Save dead hubs' records, and free what dead processes left.

    Records go to the hub's own files, and to standard output if no file takes them. Live hubs are left alone.
    """
    outcomes = list(recover_all())
    for outcome in outcomes:
        if outcome.problem is not None:
            warn(f"{outcome.name} is left as it is: {outcome.problem}")
        elif is_hub_name(outcome.name):
            where = ", ".join([*outcome.files, *(["standard output"] if outcome.printed else [])]) or "nothing"
            warn(f"{outcome.name}: recovered {outcome.records:,} records into {where}")
        else:
            warn(f"{outcome.name}: removed")
    if not outcomes:
        warn("nothing to recover")
    if any(outcome.problem is not None for outcome in outcomes):
        raise typer.Exit(1)
