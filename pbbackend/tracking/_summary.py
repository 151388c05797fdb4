"""SummaryRecord: MindSpore's way to record a step."""

import os
import re
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self, SupportsIndex

from pbbackend.errors import BadType, BadValue
from pbbackend.log.routing import Route, wait_until_written
from pbbackend.tracking import _checks, _items, _sending
from pbbackend.tracking._events import Encoder
from pbbackend.tracking._items import Item
from pbbackend.tracking._kinds import AnalyticsDataType
from pbbackend.tracking._lines import Point
from pbbackend.tracking._names import UniqueNames
from pbbackend.tracking._receiver import apart_by_type

_PLUGINS = "scalar", "image", "tensor", "histogram"
_SUFFIXED = re.compile(r"(.*)\[:(Scalar|Image|Tensor|Histogram)\]", re.DOTALL)


class SummaryRecord:
    """Gathers values, and records them together as one step.

    With `log_dir` they go straight into a TensorBoard file there, and no hub is needed. Without it they go to the
    hub's MetricsSink, as a writer's do.
    """

    def __init__(
        self, log_dir: str | os.PathLike[str] | None = None, file_prefix: str = "events", file_suffix: str = "_MS"
    ) -> None:
        for name, part in ("file_prefix", file_prefix), ("file_suffix", file_suffix):
            if not isinstance(part, str):
                raise BadType(f"{name} must be text, not {type(part).__name__}")
            if not re.fullmatch(r"[\w.\-]{0,80}", part, re.ASCII):
                raise BadValue(f"{name} is {part!r}, but may hold only 80 letters, digits, dots, dashes or underscores")
        self._pending: dict[tuple[str, str], Item] = {}
        self._is_closed = False
        self._route: Route | None = None  # Where the last step went.
        self._file = None if log_dir is None else _EventFile(Path(log_dir).absolute(), file_prefix, file_suffix)

    def add_value(self, plugin: str, name: str, value: object) -> None:
        """Copies a "scalar", "image", "tensor" or "histogram" for the next `record`. A name's last value is kept."""
        self._add([self._item(plugin, name, value)])

    def add_values(self, values: Iterable[Mapping[str, Any]]) -> None:
        """Takes a list like `[{"name": "x1[:Image]", "data": tensor}]`, where the suffix says the plugin."""
        items = []
        for entry in values:
            if not isinstance(entry, Mapping) or not {"name", "data"} <= entry.keys():
                raise BadType('each value must be a mapping with the keys "name" and "data"')
            if not (found := _SUFFIXED.fullmatch(_checks.tag(entry["name"]))):
                raise BadValue(f"{entry['name']!r} must end in [:Scalar], [:Image], [:Tensor] or [:Histogram]")
            items.append(self._item(found[2].lower(), entry["name"], entry["data"]))
        self._add(items)

    @staticmethod
    def _item(plugin: str, name: str, value: object) -> Item:
        name = _checks.tag(name)
        if plugin not in _PLUGINS:
            raise BadValue(f"{name!r}: the plugin is {plugin!r}, but must be one of {', '.join(_PLUGINS)}")
        if found := _SUFFIXED.fullmatch(name):
            if found[2].lower() != plugin:
                raise BadValue(f"{name!r}: the suffix does not match the plugin {plugin!r}")
            name = _checks.tag(found[1])
        return _items.items(name, value, AnalyticsDataType[plugin.upper()], {})[0]

    def _add(self, items: list[Item]) -> None:
        self._pending |= {(item.type, item.tag): item for item in items}

    def record(self, step: SupportsIndex) -> bool:
        """Records all that is pending as this step. False once closed."""
        if (checked := _checks.step("record", step)) is None:
            raise BadType("'record': the step must be an integer, not None")
        items, self._pending = list(self._pending.values()), {}
        if self._is_closed:
            return False
        if self._file is not None:
            self._file.append(items, checked)
        elif items:
            self._route = _sending.current_scope.get().route
            _sending.send(self._route, items, checked)
        return True

    def flush(self, *, timeout_s: float | None = 30.0) -> bool:
        """Waits until every recorded step is in the event file, or in the hub's metrics file. False if time ran out."""
        return self._route is None or wait_until_written(self._route, timeout_s=timeout_s)

    def close(self) -> None:
        """Flushes. Values that were added but not recorded are dropped."""
        if not self._is_closed:
            self._is_closed = True
            self.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _EventFile:
    def __init__(self, folder: Path, prefix: str, suffix: str) -> None:
        self._encoder = Encoder()
        self._names = UniqueNames()
        now_ns = time.time_ns()  # TensorBoard reads a folder's files in the order of their names.
        self._path = folder / f"{prefix}.out.tfevents.{now_ns // 10**9}.{now_ns % 10**9:09d}.{os.getpid()}{suffix}"
        folder.mkdir(parents=True, exist_ok=True)
        self._path.write_bytes(self._encoder.header(now_ns / 1e9))

    def append(self, items: list[Item], step: int) -> None:
        now = time.time()
        points = [Point(time=now, tag=tag, type=kind, value=value, step=step) for tag, kind, value in items]
        with self._path.open("ab") as file:
            file.write(self._encoder.encode(apart_by_type(point, self._names) for point in points))
