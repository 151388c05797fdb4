"""The C core, from native/. Private: the rest of pbbackend is its only caller."""

from collections.abc import Callable
from collections.abc import Mapping as _Mapping
from contextvars import ContextVar
from types import TracebackType
from typing import Any, Final, Self, TypeAlias, final

from _typeshed import ReadableBuffer, StrOrBytesPath
from typing_extensions import disjoint_base

HEADER_BYTES: Final[int]
RING_HEADER_BYTES: Final[int]
CONTROL_BYTES: Final[int]
LAYOUT_VERSION: Final[int]
WRITER_OVERHEAD: Final[int]
MAX_SLOTS: Final[int]
SITE_INLINE: Final[int]

SENT: Final[int]
DROPPED: Final[int]
NO_HUB: Final[int]
TOO_LARGE: Final[int]

RECORD_TEXT: Final[int]
RECORD_FIELDS: Final[int]
RECORD_EXCEPTION: Final[int]
RECORD_SPILLED: Final[int]
RECORD_CUT: Final[int]
RECORD_NOTICE: Final[int]
RECORD_VIA_LOGGING: Final[int]
RECORD_FROM_SINK: Final[int]
RECORD_ECHO: Final[int]
RECORD_POINT: Final[int]

STYLE_TEXT: Final[int]
STYLE_COLOR: Final[int]
STYLE_JSON: Final[int]
STYLE_TRITON: Final[int]
STYLE_TRITON_ISO8601: Final[int]
STYLE_MSGPACK: Final[int]
STYLE_METRICS: Final[int]
STYLE_RELAY: Final[int]

context_var: Final[ContextVar[dict[str, object] | None]]

def checksum(mapping: Mapping, size: int, /) -> int:
    """Of the first `size` bytes of a segment's body."""

def levels_changed() -> None:
    """Makes every logger of this process ask for its level again."""

def mark_hub_thread(record_flags: int, /) -> None:
    """From now on this thread's log calls never wait, and its records carry these flags."""

def thread_flags() -> int: ...
def set_record_class(kind: type, attribute_count: int, pack_fields: Callable[..., bytes], /) -> None:
    """Says which LogRecords Route.forward may take. `pack_fields` gets the context, and for `extra` the attributes."""

@final
class Mapping:
    def __new__(cls, fd: int, size: int) -> Self: ...
    def view(self) -> memoryview: ...

@final
class Claim:
    """Bytes of a file, held until `close` or this process's death. A forked child's copy is closed."""

    def __new__(cls, path: StrOrBytesPath) -> Self: ...
    def take(self, byte: int, /) -> bool: ...
    def give_up(self, byte: int, /) -> None: ...
    def is_held(self, byte: int, /) -> bool:
        """By any other Claim, in this process or another."""

    def inode(self) -> int | None:
        """None once closed."""

    def close(self) -> None: ...

@disjoint_base
class Mutex:
    owner_died: bool
    def __new__(cls, mapping: Mapping, offset: int, *, create: bool) -> Self: ...
    def acquire(self, *, timeout_s: float | None = None) -> bool: ...
    def release(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...

@final
class Futex:
    def __new__(cls, mapping: Mapping, offset: int) -> Self: ...
    def ticket(self) -> int: ...
    def wait(self, ticket: int, timeout_s: float, /) -> bool:
        """For one short slice at most. True if notified since the ticket was taken."""

    def notify(self) -> None: ...

@final
class Frames:
    """Both methods wait for one short slice at most, return None for "try again", and raise OSError for damage."""

    def __new__(cls, mapping: Mapping, offset: int) -> Self: ...
    def put(self, message: ReadableBuffer, timeout_s: float, /) -> bool | None: ...
    def get(self, timeout_s: float, /) -> bytes | None: ...

@final
class Control:
    def __new__(cls, mapping: Mapping, *, create: bool) -> Self: ...
    def close(self) -> None:
        """Admits no more writers."""

    def is_closed(self) -> bool: ...
    def has_ring(self, slot: int, /) -> bool: ...
    def read_levels(self) -> bytes: ...
    def write_levels(self, packed: bytes, /) -> None: ...
    def unfinished_write(self, file: int, /) -> tuple[int, int, int, bytes] | None:
        """Inode, start, end and first bytes of a batch that was begun and not committed."""

@disjoint_base
class Link:
    """Raises BlockingIOError for a ring that is not free to reuse, and BrokenPipeError for a closed hub."""

    def __new__(cls, control: Control, claim: Claim, mapping: Mapping, slot: int, drops: bool) -> Self: ...
    def positions(self) -> tuple[int, int]:
        """Bytes that the hub has written out and released, and bytes published. Wakes the hub."""

@disjoint_base
class Route:
    def link(self) -> Any:
        """The Link, or None. Calls `_connect` until the route is settled."""

    def is_settled(self) -> bool: ...
    def settle(self, link: Link | None, /) -> None: ...
    def reset(self) -> None: ...
    def put(self, link: Link, payload: bytes, may_drop: bool, /) -> int:
        """Sends a record that carries its own site: SENT, DROPPED, TOO_LARGE, or NO_HUB if the link has ended."""

    def put_point(self, link: Link, site: bytes, fields: bytes, /) -> bool:
        """Sends a point with no file, and lets the hub sleep on. False if it is too large or the link has ended."""

    def forward(self, record: object, /) -> bool:
        """False leaves the LogRecord to the caller."""

_ExcInfo: TypeAlias = (
    bool | BaseException | tuple[type[BaseException] | None, BaseException | None, TracebackType | None] | None
)

@disjoint_base
class Logger:
    def __new__(cls, route: Route, name: str) -> Self: ...
    @property
    def name(self) -> str: ...
    @property
    def _route(self) -> Any: ...
    def isEnabledFor(self, level: int) -> bool: ...
    def log(
        self,
        level: int,
        msg: object,
        *args: object,
        exc_info: _ExcInfo = None,
        extra: _Mapping[str, object] | None = None,
        stack_info: bool = False,
        stacklevel: int = 1,
    ) -> None: ...
    def info(
        self,
        msg: object,
        *args: object,
        exc_info: _ExcInfo = ...,
        extra: _Mapping[str, object] | None = None,
        stack_info: bool = False,
        stacklevel: int = 1,
    ) -> None: ...
    debug = info
    warning = info
    warn = info
    error = info
    exception = info
    critical = info
    fatal = info

@final
class Drain:
    def __new__(cls, control: Control, name: str, *, must_write: bool) -> Self: ...
    def add_output(self, style: int, min_level: int, file: int, /) -> int:
        """`file` numbers the hub's files, and is -1 for an output that `take` empties."""

    def set_file(self, output: int, fd: int, max_bytes: int, /) -> None: ...
    def set_folder(self, output: int, path: bytes, /) -> None:
        """Where an output of STYLE_METRICS saves the files of its points."""

    def status(self, output: int, /) -> tuple[int, int, bool]:
        """The last write's errno, the records not written so far, and whether the file must be rotated."""

    def take(self, output: int, /) -> tuple[bytes, int]: ...
    def run(self) -> int:
        """Works without the GIL until there is news. Returns the last request that was served."""

    def inject(self, payload: bytes, /) -> bool: ...
    def losses(self, with_drops: bool, /) -> list[tuple[int, int, int, int]]:
        """For each ring with news: pid, records dropped, damaged stretches, and the errno of opening it."""

    def unmap(self) -> None:
        """After the last `run`: lets go of the rings' memory. `counts` and `recent` still answer."""

    def request(self, closing: bool, /) -> int: ...
    def counts(self) -> tuple[int, int, int]:
        """Delivered, dropped, cut."""

    def recent(self, pid: int, /) -> str: ...
