"""Every native entry point, with its error paths, and no torch. Run as a program, in a process with no other work.

`leaks` prints what each scenario leaves behind. `once` runs the scenarios briefly and then a real hub, for a sanitizer.
"""

import contextlib
import ctypes
import functools
import gc
import json
import logging
import os
import sys
import threading
from pathlib import Path

import pbbackend as pb
from pbbackend._core import native
from pbbackend.log import _styles
from pbbackend.log._line_format import StyleOptions
from pbbackend.log._packed import PACKED as PACKED_FORMAT
from support import ipc_rig as rig

REPEATS = 400
RING_BYTES = 4096

# Made at run time, so that none is immortal or shared with the interpreter.
TEXT, ACCENTED, SURROGATE, LONG = (part * int("3") for part in ("text", "é", "\ud800", "long" * 300))
NUMBER, HUGE, REAL, THING = int("123456"), int("9" * 30), float("0.25"), object()
FORMAT, PACKED, NAME, PATH = "".join(["%s ", "%s"]), bytes([0x80, 0x80])[:1] * int("2"), "name" * int("2"), "claimed"
CONTEXT, RECORD = {"a": 1}, rig.payload(b"hello")
watched = [TEXT, ACCENTED, SURROGATE, LONG, NUMBER, HUGE, REAL, THING, FORMAT, PACKED, NAME, CONTEXT, RECORD]
RAW = rig.raw_record(PACKED, level=HUGE, name=SURROGATE, fields=PACKED, exception=PACKED)._replace(worker="")
watched += [None, True, False, RAW]


def refused(kind, function, *args, **keywords):
    try:
        function(*args, **keywords)
    except kind:
        return
    raise AssertionError(f"{function} did not raise {kind}")


def keep(*objects):
    watched.extend(objects)
    return objects


class Callbacks:
    """Stands in for the Python half of the log. `faults` makes one of its methods raise, or answer wrongly."""

    faults: dict = {}  # noqa: RUF012

    @classmethod
    def answer(cls, name, value):
        value = cls.faults.get(name, value)
        if value is KeyError:
            raise KeyError(name)
        return value

    @classmethod
    @contextlib.contextmanager
    def faulty(cls, name, value):
        cls.faults[name] = value
        native.levels_changed()
        try:
            yield
        finally:
            cls.faults.clear()


class Unprintable:
    __str__ = None


class Connection(native.HubConnection):
    def threshold(self, name):
        return Callbacks.answer("level", 20)


class Route(native.Route):
    def _connect(self):
        self.resolve(Callbacks.answer("connect", None))

    def _render(self, message, args):
        return Callbacks.answer("render", LONG.encode() if message is LONG else PACKED)

    def _send_large(self, *_):
        return Callbacks.answer("large", True)


class Logger(native.Logger):
    def _pack(self, context):
        return Callbacks.answer("pack", PACKED)

    def _details(self, *_, stacklevel=1, **__):
        return Callbacks.answer("details", (PACKED, PACKED, stacklevel))

    def _fall_back_enabled(self, level):
        return Callbacks.answer("enabled", True)

    def _fall_back(self, *_, **__):
        return Callbacks.answer("fall back", None)

    _by_keyword = _fall_back


class Writer:
    """A route to a ring that drops when full, and that nothing reads."""

    def __init__(self):
        self.owner, self.route = native.Claim(PATH), Route()
        self.owner.take(0)
        self.mapping = rig.mapping(native.WRITER_OVERHEAD + RING_BYTES)
        self.parts = keep(rig.new_control(), native.Claim(PATH), self.mapping)
        self.log = Logger(self.route, NAME)
        keep(self.route, self.log)

    def reconnect(self):
        self.mapping.view()[native.HEADER_BYTES :][: native.RING_HEADER_BYTES] = bytes(native.RING_HEADER_BYTES)
        self.route.resolve(Connection(*self.parts, 0, True, NAME))


def module_and_mapping():
    (digest,) = keep(bytes(native.DIGEST_BYTES))
    while True:
        native.encode_record(RAW, NAME), native.levels_changed(), native.mark_hub_thread(0)
        native.encode_point_file(".png", digest, PACKED)
        rig.mapping(100).view()[0] = 1
        refused(TypeError, native.encode_record, THING, NAME)
        refused(TypeError, native.encode_record, RAW._replace(line=THING), NAME)
        refused(ValueError, native.encode_record, RAW._replace(kind=NUMBER), NAME)
        refused(ValueError, native.encode_point_file, TEXT, digest, PACKED)
        refused(ValueError, native.encode_point_file, ".png", PACKED, PACKED)
        refused(TypeError, native.mark_hub_thread, THING)
        refused(TypeError, native.set_record_class, THING, 1, THING)
        refused(OSError, native.Mapping, -1, NUMBER)
        yield


def claim():
    path, missing = keep(os.fsencode(PATH), b"missing/" + os.fsencode(PATH))
    while True:
        first, second = native.Claim(path), native.Claim(path)
        assert (first.take(NUMBER), second.take(NUMBER), second.is_held(NUMBER)) == (True, False, True)
        first.give_up(NUMBER), first.inode(), first.close(), first.inode()
        for method in first.take, first.give_up, first.is_held:
            refused(TypeError, method, THING)
        refused(OSError, first.take, NUMBER)
        refused(OSError, first.give_up, NUMBER)
        refused(FileNotFoundError, native.Claim, missing)
        refused(TypeError, native.Claim, THING)
        yield


def mutex_and_futex():
    (mapping,) = keep(rig.mapping(1024))
    (busy,) = keep(native.Mutex(mapping, 256, create=True))
    holding = threading.Event()
    threading.Thread(target=lambda: (busy.acquire(), holding.set(), threading.Event().wait()), daemon=True).start()
    holding.wait()
    while True:
        mutex, futex = native.Mutex(mapping, 0, create=True), native.Futex(mapping, 128)
        assert mutex.acquire(timeout_s=REAL)
        refused(RuntimeError, mutex.acquire)
        mutex.release()
        with contextlib.suppress(KeyError), mutex:
            raise KeyError
        with mutex:
            assert not busy.acquire(timeout_s=1e-5)
        refused(RuntimeError, mutex.release)
        refused(RuntimeError, mutex.__exit__)
        refused(TypeError, mutex.acquire, timeout_s=THING)
        ticket = futex.ticket()
        futex.wait(ticket, 0), futex.notify(), futex.wait(ticket, REAL)
        refused(TypeError, futex.wait, THING, REAL)
        refused(ValueError, native.Mutex, mapping, 1, create=False)
        refused(ValueError, native.Futex, mapping, 1152)
        yield


def frames():
    mapping, message, large = keep(rig.mapping(native.RING_HEADER_BYTES + 64), bytearray(24), bytearray(25))
    while True:
        ring = native.Frames(mapping, native.HEADER_BYTES)
        assert [ring.put(message, 1e-6) for _ in range(3)] == [True, True, None]
        mapping.view()[-1] = 1
        ring.get(0)
        refused(OSError, ring.get, 0)
        assert ring.get(1e-6) is None
        refused(ValueError, ring.put, large, 0)
        refused(TypeError, ring.put, message, THING)
        refused(ValueError, native.Frames, mapping, 0)
        yield


def timings():
    (bounds,) = keep((0.5, float(NUMBER)))
    while True:
        made = native.Timings(bounds)
        made.add(bounds[0]), made.add(NUMBER), made.add_since(bounds[1]), made.read()
        refused(TypeError, made.add, THING), refused(TypeError, made.add_since, THING)
        refused(TypeError, native.Timings, (0.5, THING)), refused(ValueError, native.Timings, bounds * 33)
        yield


def control_and_connection():
    sizes = native.CONTROL_BYTES, native.WRITER_OVERHEAD + RING_BYTES
    mapping, ring, claim, large = keep(*map(rig.mapping, sizes), native.Claim(PATH), bytes(20_000))
    (closed,) = keep(rig.new_control())
    while True:
        control = native.Control(mapping, create=True)
        control.write_levels(PACKED, control.level_epoch()), control.write_levels(PACKED, NUMBER), control.read_levels()
        control.is_closed(), control.has_ring(0), closed.close()
        control.ask_flush(), control.answer_flushes(NUMBER, NUMBER), control.flushes()
        control.succeed(closed, NUMBER, NUMBER), control.partner_id(), control.has_ring(NUMBER)
        control.release_journal(NUMBER), control.journal_span()
        made = native.HubConnection(control, claim, ring, 0, False, LONG)
        made.positions(), made.max_record_bytes(), made.worker, control.level_epoch()
        made.recent(NAME, os.getpid(), _styles.TEXT)
        refused(OSError, made.recent, NAME, NUMBER, PACKED)
        refused(OSError, control.write_levels, large, 0)
        refused(TypeError, control.has_ring, THING)
        refused(TypeError, control.succeed, THING, 0, 0)
        refused(ValueError, native.Control, rig.mapping(8), create=False)
        refused(BlockingIOError, native.HubConnection, control, claim, ring, NUMBER, False, NAME)
        refused(BlockingIOError, native.HubConnection, control, claim, mapping, 0, False, NAME)
        refused(BrokenPipeError, native.HubConnection, closed, claim, ring, 0, False, NAME)
        yield


STYLES = [_styles.STYLES[name](StyleOptions(color=True)) for name in ("text", "json", "ecs", "otel")]


def drain():
    (control,) = keep(rig.new_control())
    while True:
        each = rig.new_drain(control)
        for line_format in PACKED_FORMAT, *STYLES:
            each.add_output(rig.EVERY_KIND, 0, line_format, -1)
        with open("drained", "wb") as file:
            each.set_file(each.add_output(rig.EVERY_KIND, 0, _styles.TEXT, 0), file.fileno(), 60)
            assert [each.inject(RECORD), each.inject(PACKED), each.inject(RECORD)] == [True, True, False]
            each.request(False), each.run()
        each.take(0), each.status(5), each.losses(True), each.counts(), each.recent(NUMBER)
        each.add_journal(rig.EVERY_KIND, 0, _styles.TEXT, 0), each.set_path(5, PACKED), each.start_upkeep(0)
        each.begin_turn(), each.undo_uncommitted(), each.end_turn(), each.name_is_gone()
        each.leave(), each.has_left(), each.move(control)
        each.set_period(5, NUMBER, 0, NUMBER), each.inject(RECORD), each.status(5)
        each.set_folder(0, PACKED), each.unmap(), native.time_of_record(1.5, 500.0)
        refused(IndexError, each.set_period, NUMBER, 0, 0, 0)
        refused(TypeError, each.move, THING)
        refused(IndexError, each.set_path, NUMBER, PACKED)
        refused(IndexError, each.set_folder, NUMBER, PACKED)
        refused(ValueError, each.add_output, 0, 0, _styles.TEXT[:-1], -1)
        refused(ValueError, each.add_output, 0, 0, _styles.TEXT, NUMBER)
        refused(IndexError, each.set_file, NUMBER, 0, 0)
        refused(IndexError, each.take, NUMBER)
        refused(IndexError, each.status, THING)
        refused(TypeError, each.inject, TEXT)
        refused(TypeError, native.Drain, THING, NAME, recent_format=b"", must_write=False)
        refused(ValueError, native.Drain, control, NAME, recent_format=PACKED, must_write=False)
        yield


def json_lines():
    line = b'{"time":"t","level":"A","file":"a","line":1,"worker":"w","message":"\\n","fields":{"a":[1.5,{"b":""}]}}\n'
    block, normal, tint = keep(line + line.replace(b"1,", b"true,") + b"{\n[", line.replace(b"1,", b'"1",'), b"1;31")
    options = {"as_json": False, "workers": (b"w",), "fields": (), "text": b"b", "since": b"s", "is_recent": bool}
    options |= {"tint_of": lambda _: tint, "normalise": lambda raw: normal if b"true" in raw else None}
    wrong = {"workers": (TEXT,), "fields": ((),), "is_recent": THING, "tint_of": str, "normalise": str}
    while True:
        assert native.show_lines(block, **options)[1:] == (2, 2)
        assert native.show_lines(block, **options | {"fields": ((b"a", tint),)})[0] == b""
        assert native.text_line(tint, tint, tint, tint, normal, PACKED)
        refused(TypeError, native.text_line, tint)
        for name, value in wrong.items():
            refused(TypeError, native.show_lines, block, **options | {name: value})
        yield


def route():
    writer = Writer()
    large, segment = keep(rig.raw_record(bytes(RING_BYTES)), rig.mapping(1024))
    while True:
        writer.reconnect()
        own, connection, other = writer.route, writer.route.connection(), Route()
        with Callbacks.faulty("level name", KeyError):
            refused(KeyError, own.emit, connection, RAW, True)
            refused(KeyError, own.emit_point, connection, PACKED)
        assert own.emit_point(connection, PACKED)
        assert own.emit_point(connection, PACKED)
        assert not own.emit_point(connection, large.message)
        assert own.emit_spilled(connection, RECORD, segment, NUMBER, True) == native.SENT
        assert {own.emit(connection, RAW, True) for _ in range(50)} == {native.SENT, native.DROPPED}
        assert own.emit(connection, large, True) == native.TOO_LARGE
        assert other.emit(connection, RAW, True) == native.NO_HUB
        other.is_resolved(), other.resolve(connection), other.reset()
        with Callbacks.faulty("connect", KeyError):
            refused(KeyError, other.connection)
            refused(KeyError, other.emit, connection, RAW, True)
        refused(TypeError, other.emit, connection, PACKED, True)
        refused(TypeError, other.emit_point, connection, THING)
        refused(ValueError, other.emit_spilled, connection, PACKED, segment, NUMBER, True)
        refused(ValueError, other.emit_spilled, connection, large.message, segment, NUMBER, True)
        refused(TypeError, other.resolve, THING)
        del connection
        yield


def logger():
    writer = Writer()
    log = writer.log
    while True:
        writer.reconnect()
        for value in TEXT, ACCENTED, SURROGATE, LONG, NUMBER, HUGE, REAL, THING, None, True:
            log.info(FORMAT, value, TEXT), log.error(value), log.debug(FORMAT, value)
        log.warning(FORMAT, TEXT), log.critical(TEXT, extra=THING, stacklevel=99), log.exception(TEXT)
        log.log(NUMBER, FORMAT, TEXT, REAL), log.log(level=NUMBER, msg=TEXT), log.info(msg=TEXT)
        log.isEnabledFor(NUMBER), log.isEnabledFor(level=NUMBER), log.name, log._route
        token = native.context_var.set(CONTEXT)
        log.info(TEXT), Logger(writer.route, NAME).info(TEXT)
        native.context_var.reset(token)
        log.info(TEXT)
        writer.route.reset()
        log.info(FORMAT, TEXT, THING, extra=THING)
        yield


def logger_errors():
    writer = Writer()
    wrong = [
        ("level", THING),
        ("pack", THING),
        ("level name", Unprintable()),
        ("render", THING),
        ("details", (THING,) * 3),
    ]
    while True:
        for name, value in [*wrong, *((name, KeyError) for name, _ in wrong)]:
            writer.reconnect()
            keywords = {"extra": THING} if name == "details" else {}
            with Callbacks.faulty(name, value):
                refused((KeyError, TypeError), Logger(writer.route, NAME).info, FORMAT, THING, TEXT, **keywords)
        with Callbacks.faulty("large", KeyError):
            refused(KeyError, writer.log.error, LONG)
        for name in "connect", "enabled", "fall back":
            writer.route.reset()
            with Callbacks.faulty(name, KeyError):
                refused(KeyError, writer.log.info, TEXT)
        refused(TypeError, writer.log.log, THING, TEXT)
        refused(OverflowError, writer.log.log, HUGE, TEXT)
        refused(TypeError, writer.log.isEnabledFor)
        refused(TypeError, writer.log.isEnabledFor, other=NUMBER)
        refused(TypeError, Logger, THING, NAME)
        yield


def forward():
    writer = Writer()
    make = functools.partial(logging.LogRecord, NAME, pathname=TEXT, lineno=NUMBER, msg=FORMAT, exc_info=None, func="f")
    plain, odd, quiet = make(20, args=(TEXT, REAL)), make(20, args=(THING, LONG)), make(10, args=())
    extra, short, foreign = (make(20, args=()) for _ in range(3))
    extra.more, short.other, foreign.process = THING, vars(short).pop("stack_info"), NUMBER << 20
    reserved = frozenset(vars(plain))
    keep(plain, odd, quiet, extra, short, foreign, vars(plain), vars(short), plain.args)
    while True:
        native.set_record_class(
            logging.LogRecord, len(vars(plain)), reserved, lambda *_: Callbacks.answer("pack", PACKED)
        )
        writer.reconnect()
        for name, value in ("level", KeyError), ("pack", KeyError), ("pack", THING), ("level name", KeyError):
            token = native.context_var.set(dict(CONTEXT))
            with Callbacks.faulty(name, value):
                refused((KeyError, TypeError), writer.route.forward, plain)
            native.context_var.reset(token)
        taken = [writer.route.forward(each) for each in (plain, odd, quiet, extra, short, foreign, THING)]
        assert taken == [True] * 4 + [False] * 3
        writer.route.reset()
        assert not writer.route.forward(plain)
        yield


def watch():
    items, members = keep({NAME: THING}, [THING])
    while True:
        given = ((items, {NAME: THING, TEXT: ..., ...: 1}),), ((members, (THING,)),), ((RAW, native.type_version(RAW)),)
        made = native.Watch(*given)
        items[NUMBER] = items.pop(NAME)
        assert not made.holds()
        items[NAME] = items.pop(NUMBER)
        assert made.holds()
        refused(TypeError, native.Watch, (THING,), (), ())
        refused(TypeError, native.Watch, (), ((THING, THING),), ())
        refused(ValueError, native.LineFormat, PACKED)
        refused(ValueError, native.replacement, logging, NAME, print)
        del given, made
        yield


def installed():
    """With a hub whose format wants each record's origin, and a stream that the caller writes."""
    standard, extra, loose = logging.getLogger(NAME), {TEXT: NUMBER, "real": REAL, "long": LONG}, logging.Logger(NAME)
    keep(standard, extra, loose)
    with open(os.devnull, "w", errors="replace") as stream:
        handler, sink = logging.StreamHandler(stream), pb.ConsoleSink(stream, format="%(threadName)s", level=60)
        handler.setFormatter(logging.Formatter("%(asctime)s %(processName)s %(message)s"))
        with pb.LogHub([sink], ring_bytes=RING_BYTES):
            try:
                while True:
                    pb.install()
                    for logging.root.handlers in [], [handler]:
                        (
                            standard.info(FORMAT, TEXT, REAL),
                            standard.log(25, FORMAT, THING, SURROGATE),
                            standard.debug(TEXT),
                        )
                        standard.info(TEXT, extra=extra, stacklevel=2), logging.info("%s", extra, extra={NAME: THING})
                        standard.info(LONG * 3), standard.error(TEXT, exc_info=KeyError(TEXT)), loose.info(TEXT)
                        pb.get_logger(NAME).info(TEXT, extra=extra), standard.isEnabledFor(NUMBER)
                        refused(KeyError, standard.info, TEXT, extra={"name": NAME})
                    native.forget_sites(), pb.uninstall()
                    yield
            finally:
                logging.root.handlers.clear()


SCENARIOS = [
    module_and_mapping,
    claim,
    mutex_and_futex,
    frames,
    timings,
    control_and_connection,
    drain,
    json_lines,
    route,
    logger,
    logger_errors,
]
SCENARIOS += [forward, watch]


class MallocInfo(ctypes.Structure):
    _fields_ = [(f"field{number}", ctypes.c_int) for number in range(10)]


def measure():
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo
    mallinfo.restype = MallocInfo
    info = mallinfo()
    held = {"objects": sys.getallocatedblocks(), "descriptors": len(os.listdir("/proc/self/fd"))}
    held["mappings"] = Path("/proc/self/maps").read_text().count("\n")
    held["malloc chunks"] = (info.field4 + info.field7) // 32  # Mapped and in use, over the smallest chunk.
    return held | {f"references to {at}: {each!r:.30}": sys.getrefcount(each) for at, each in enumerate(watched)}


def growth(scenario):
    """Only what changes by as much as half a unit a repeat: a leak changes it by a whole one or more."""
    steps, counts = scenario(), []
    for _ in range(2):
        for _ in range(REPEATS):
            next(steps)
        counts.append(measure())
    changes = {name: counts[1].get(name, before) - before for name, before in counts[0].items()}
    return {name: change for name, change in changes.items() if abs(change) >= REPEATS // 2}


def use_a_real_hub():
    class Counter:
        count = 0

        def emit(self, records):
            self.count += len(records)

    def work():
        for number in range(1000):
            log.bind(number=number).info("%d %8.3f %r %s", number, number / 7, 10.0**-number, ACCENTED)
            standard.warning("%s of %d", TEXT, number)
        log.error(LONG * 100, exc_info=KeyError(TEXT))

    log, standard, counter = pb.get_logger(NAME), logging.Logger(NAME), Counter()
    standard.addHandler(pb.Handler())
    sinks = [pb.FileSink("run.log", max_bytes=100_000, keep=1), pb.JsonSink("run.jsonl"), counter]
    with pb.LogHub(sinks, ring_bytes=RING_BYTES, sink_timeout_s=60) as hub:
        if (child := os.fork()) == 0:
            work()
            os._exit(0)
        threads = [threading.Thread(target=work) for _ in range(2)]
        for thread in threads:
            thread.start()
        call = compile("log.info('site %d', number)", "made.py", "eval")
        for number in range(9000):  # More sites than the ring's table holds, and than the cache of them.
            eval(call.replace(), {"log": log, "number": number})
        for thread in threads:
            thread.join()
        assert os.waitpid(child, 0)[1] == 0
        assert hub.flush(timeout_s=60)
    assert counter.count == 3 * 2001 + 9000


def main(mode):
    if mode == "once":  # First, since the function that is put into `logging` below would cost it the native path.
        with contextlib.closing(installed()) as steps:
            next(steps), next(steps)
    level_name = logging.getLevelName
    logging.getLevelName = lambda level: Callbacks.answer("level name", level_name(level))
    Path(PATH).touch()
    if mode == "leaks":
        print(json.dumps({scenario.__name__: growth(scenario) for scenario in SCENARIOS}))
        return
    use_a_real_hub()
    for steps in (scenario() for scenario in SCENARIOS):
        for _ in range(5):
            next(steps)
    print(native.__file__)


if __name__ == "__main__":
    main(sys.argv[1])
