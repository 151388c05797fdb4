"""The C core. Private: the rest of pbbackend is its only caller."""

from collections.abc import Callable
from collections.abc import Mapping as _Mapping
from contextvars import ContextVar
from types import TracebackType
from typing import Any, Final, NoReturn, Self, TypeAlias, final

from _typeshed import ReadableBuffer, StrOrBytesPath
from typing_extensions import disjoint_base

HEADER_BYTES: Final[int]
RING_HEADER_BYTES: Final[int]
CONTROL_BYTES: Final[int]
LAYOUT_VERSION: Final[int]
WRITER_OVERHEAD: Final[int]
MAX_SLOTS: Final[int]
DIGEST_BYTES: Final[int]
MAX_FILES: Final[int]
JOURNAL_BYTES: Final[int]

SENT: Final[int]
DROPPED: Final[int]
NO_HUB: Final[int]
TOO_LARGE: Final[int]

KIND_LOG: Final[int]
KIND_NOTICE: Final[int]
KIND_POINT: Final[int]

RECORD_CUT: Final[int]
RECORD_VIA_LOGGING: Final[int]
RECORD_FROM_SINK: Final[int]
RECORD_ECHO: Final[int]
RECORD_SHOWN: Final[int]
MAX_SHOWN: Final[int]

context_var: Final[ContextVar[dict[str, object] | None]]

_RawRecord: TypeAlias = tuple[int, str, str, int, str, int, str, int, int, int, bytes, bytes, bytes, str, bytes]

def time_of_record(created: float, msecs: float, /) -> int:
    """The time in nanoseconds that gives those two of a LogRecord back."""

def encode_record(record: _RawRecord, worker: str, /) -> bytes:
    """For `Drain.inject` and `Route.emit_spilled`. `worker` is for a record that names none."""

def encode_point_file(suffix: str, digest: bytes, content: bytes, /) -> bytes:
    """The message of a point that carries this file."""

def levels_changed() -> None:
    """Makes every logger of this process ask for its level again."""

def mark_hub_thread(record_flags: int, /) -> None:
    """From this call on, this thread's log calls never wait, and its records carry these flags."""

def show_lines(
    block: bytes,
    /,
    *,
    as_json: bool,
    workers: tuple[bytes, ...],
    fields: tuple[tuple[bytes, ...], ...],
    text: bytes,
    since: bytes,
    is_recent: Callable[[bytes], bool],
    tint_of: Callable[[bytes], bytes | None],
    normalise: Callable[[bytes], bytes | None],
) -> tuple[bytes, int, int]:
    """The lines of a JSON log that pass, and how many of all are records and damaged. An empty filter passes all.

    Each of `fields` is a key and then its allowed values. `since` is a time as a hub writes it in UTC, and `is_recent`
    judges times in any other form. `tint_of` gives a level's colour, or None if it does not pass. `normalise` gives an
    unusual line's `Line.normal_json`, or None if it is no record.
    """

def text_line(time: bytes, level: bytes, worker: bytes, place: bytes, body: bytes, packed_fields: bytes, /) -> str:
    """The line of the style "text" that has these parts."""

def catch_sigterm(limit_s: int, /) -> bool:
    """If SIGTERM has its default action, hands it to `wait_for_sigterm`. The process ends `limit_s` after it anyway."""

def release_sigterm() -> None:
    """Gives SIGTERM its default action again, unless the program has set another, and wakes `wait_for_sigterm`."""

def wait_for_sigterm() -> bool:
    """True after SIGTERM, and the main thread then runs no more Python. False after `release_sigterm`."""

def end_by_sigterm() -> NoReturn: ...
def set_record_class(
    kind: type, attribute_count: int, reserved: frozenset[str], pack_fields: Callable[..., bytes], /
) -> None:
    """Says which LogRecords Route.forward may take. `pack_fields` gets the context, and for `extra` the attributes."""

def set_origin_source(source: Callable[[int], tuple[Watch, bytes | Callable[[], bytes]]], /) -> None: ...
def origin(wants: int, /) -> bytes:
    """The running thread's, from the source."""

def replacement(owner: object, name: str, previous: Callable[..., object], /) -> Any:
    """The native form of a method of logging.Logger, or of a function of `logging`. It falls back on `previous`."""

def install(
    route: Route, planner: Callable[[Any], tuple[Any, ...]], deliver: Callable[..., object], reserved: frozenset[str], /
) -> None:
    """Until `uninstall`, the replacements follow `planner(logger)`. `deliver` takes what `forward` leaves."""

def uninstall() -> None: ...
def on_collection(phase: str, info: dict[str, int], /) -> None:
    """For `gc.callbacks`."""

def forget_sites() -> None:
    """Makes each call site ask for the name of its level again."""

def type_version(instance: object, /) -> int:
    """For a Watch. It changes when an attribute of the object's class, or of a base, is set."""

@final
class LineFormat:
    def __new__(cls, description: bytes, /) -> Self: ...

@final
class Watch:
    """Takes dictionaries with the values of some keys (Ellipsis means absent, and as a key the size), lists with their
    members, and objects with their `type_version`."""

    def __new__(
        cls,
        dicts: tuple[tuple[dict[Any, Any], dict[Any, Any]], ...],
        lists: tuple[tuple[list[Any], tuple[Any, ...]], ...],
        objects: tuple[tuple[object, int], ...],
        /,
    ) -> Self: ...
    def holds(self) -> bool:
        """Whether all are still so, by identity."""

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
class Timings:
    """Counts each time in the first bucket whose bound it does not pass, or else in the last."""

    def __new__(cls, bounds_s: tuple[float, ...]) -> Self: ...
    def add(self, seconds: float, /) -> None: ...
    def add_since(self, start_s: float, /) -> None:
        """The time since that reading of `time.monotonic`."""

    def read(self) -> tuple[tuple[int, ...], float]:
        """The count of each bucket, and the sum of the times."""

@final
class Control:
    def __new__(cls, mapping: Mapping, *, create: bool) -> Self: ...
    def close(self) -> None:
        """Admits no more writers."""

    def is_closed(self) -> bool: ...
    def has_ring(self, slot: int, /) -> bool: ...
    def level_epoch(self) -> int:
        """Changes whenever the levels do."""

    def read_levels(self) -> bytes: ...
    def write_levels(self, packed: bytes, epoch: int, /) -> bool:
        """False, with no change, if `epoch` is no longer the current one or another process is writing."""

    def ask_flush(self) -> int:
        """Wakes the hub, and returns the number of this request."""

    def answer_flushes(self, number: int, outcome: int, /) -> None: ...
    def flushes(self) -> tuple[int, int, int]:
        """The numbers of the last request and of the last that was answered, and the outcome of that or a later one."""

    def succeed(self, predecessor: Control, predecessor_id: int, own_id: int, /) -> None:
        """Makes the two hubs partners, which take turns at their files."""

    def partner_id(self) -> int:
        """Of the hub's latest partner, which may have ended. 0 if it has had none."""

    def journal_span(self) -> tuple[int, int]:
        """Bytes of the journal that every sink has had, and bytes committed to it."""

    def release_journal(self, pos: int, /) -> None:
        """Notes that every sink has had the journal's records up to there."""

@disjoint_base
class HubConnection:
    """Raises BlockingIOError for a ring that is not free to reuse, and BrokenPipeError for a closed hub.

    A subclass provides `threshold(name)`, the level of a logger.
    """

    wants: int
    redactor: Any
    clues: tuple[bytes, ...] | None
    def __new__(
        cls, control: Control, claim: Claim, mapping: Mapping, slot: int, drops_when_full: bool, worker: str
    ) -> Self: ...
    @property
    def worker(self) -> str: ...
    def max_record_bytes(self) -> int: ...
    def positions(self) -> tuple[int, int]:
        """Bytes that the hub has written out and released, and bytes published. Wakes the hub."""

    def recent(self, hub: str, pid: int, line_format: bytes, /) -> str:
        """The last few records that are still in the rings of that process."""

@disjoint_base
class Route:
    def connection(self) -> Any:
        """The HubConnection, or None. Calls `_connect` until the route is resolved."""

    def is_resolved(self) -> bool: ...
    def resolve(self, connection: HubConnection | None, /) -> None: ...
    def reset(self) -> None: ...
    def emit(self, connection: HubConnection, record: _RawRecord, may_drop: bool, /) -> int:
        """Returns SENT, DROPPED, TOO_LARGE, or NO_HUB if the connection has ended."""

    def emit_point(self, connection: HubConnection, fields: bytes, /) -> bool:
        """Sends a point with no file, without waking the hub. False if it is too large or the connection has ended."""

    def emit_spilled(
        self, connection: HubConnection, encoded: bytes, segment: Mapping, token: int, may_drop: bool, /
    ) -> int:
        """Copies the record into the spill segment that `token` names, and sends a reference to it, as `emit` does."""

    def forward(self, record: object, from_level: int = ..., flags: int = ..., /) -> bool:
        """False leaves the LogRecord to the caller. `from_level`, which comes with `flags`, replaces the hub's."""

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
    def __new__(cls, control: Control, name: str, *, recent_format: bytes, must_write: bool) -> Self: ...
    def add_output(self, kinds: int, min_level: int, line_format: bytes, file: int, skipped_flags: int = 0, /) -> int:
        """`kinds` has a bit for each kind. `file` numbers the hub's files; with -1, `take` empties the output."""

    def add_journal(self, kinds: int, min_level: int, line_format: bytes, offset: int, /) -> None:
        """After the last `add_output`. `offset` is where the journal starts in the control segment."""

    def set_file(self, output: int, fd: int, max_bytes: int, /) -> None: ...
    def set_period(self, output: int, end_ns: int, clock_from_ns: int, clock_end_ns: int, /) -> None:
        """The drain stops at a record from `end_ns` on, and at any after `set_file` or once the clock is outside."""

    def set_path(self, output: int, path: bytes, /) -> None:
        """Before each batch, the drain checks that this path names the output's file."""

    def set_folder(self, output: int, path: bytes, /) -> None:
        """Where the output saves the files of its points."""

    def status(self, output: int, /) -> tuple[int, int, bool, bool, int | None, bytes]:
        """The last write's errno, the records not written so far, and whether the file must be rotated.

        Then, once only: whether it must be reopened, the time of a record that waits for `set_period`, and the lines
        that it refused.
        """

    def take(self, output: int, /) -> tuple[bytes, int]: ...
    def run(self, limit_s: float = 0.0, /) -> int:
        """Works without the GIL until Python has something to do, or for about `limit_s` unless that is 0.

        Returns the last request that was served.
        """

    def begin_turn(self) -> bool:
        """Keeps a partner from the files until this thread calls `end_turn`. Returns whether there is a partner."""

    def end_turn(self) -> None: ...
    def undo_uncommitted(self) -> None:
        """Cuts the batch that a dead hub did not commit off the files."""

    def start_upkeep(self, control_inode: int, /) -> None:
        """From here on, `run` frees what dead writers leave, and checks that the hub's name leads to this inode."""

    def name_is_gone(self) -> bool:
        """Whether a check has failed since the last call."""

    def leave(self) -> None:
        """Has `run` seal and empty the rings. No request is served until `has_left` is true and `move` is called."""

    def has_left(self) -> bool: ...
    def move(self, control: Control, /) -> None:
        """Goes on with the rings of another control of the same name."""

    def inject(self, encoded: bytes, /) -> bool:
        """Adds what `encode_record` gave to the next batch. False if a file must be rotated first."""

    def losses(self, with_drops: bool, /) -> list[tuple[int, int, int, int]]:
        """For each ring that has any: pid, records dropped, damaged stretches, and the errno of opening it."""

    def unmap(self) -> None:
        """After the last `run`: unmaps the rings. `counts` and `recent` still answer."""

    def request(self, closing: bool, /) -> int: ...
    def counts(self) -> tuple[int, int, int]:
        """Delivered, dropped, cut."""

    def recent(self, pid: int, /) -> str: ...
