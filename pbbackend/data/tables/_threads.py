"""Working on several columns or blocks at once. numpy and pyarrow release the GIL."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from pbbackend._util.machine import usable_cpus

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_LEAST_ROWS = 50_000  # With fewer, threads cost more than they save.


def in_threads(work: Callable[[_Item], _Result], items: Sequence[_Item], *, rows: int) -> list[_Result]:
    """Of several errors, it raises that of the first item."""
    if rows < _LEAST_ROWS or len(items) < 2:
        return list(map(work, items))
    with ThreadPoolExecutor(min(usable_cpus(), 16)) as pool:
        return list(pool.map(work, items))
