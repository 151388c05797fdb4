"""Seeded random programs of `logging` calls and reconfigurations, each run with pb.install() and without pbbackend.

Run it as a program, with any Python that has pbbackend, and the first and last seed. It prints what it found as JSON.
"""

import collections
import contextlib
import io
import json
import logging
import logging.config
import os
import random
import re
import sys
import threading
import time
import traceback
import warnings
from unittest import mock

import pbbackend as pb

STEPS = 150
NAMES = ["root", "a", "a.b", "a.b.c", "a.d", "e", "e.f"]
LEVELS = [5, 10, 20, 25, 30, 40, 50]
PLAIN = {*vars(logging.makeLogRecord({})), "message", "asctime"}
FORMATS = [
    None,
    logging.BASIC_FORMAT,
    "%(asctime)s %(levelname)-8s %(name).3s %(filename)s:%(lineno)d %(funcName)s %(message)s",
    "%(threadName)s %(processName)s %(module)s %(levelno)03d %% %(message)r",
    "%(user)s %(message)s",
]


class Shown:
    def __repr__(self):
        return "<shown é>"


class Unprintable:
    def __repr__(self):
        raise ValueError("no text")


class Loud(str):
    def __str__(self):
        return self.upper()


MESSAGES = [
    *[("step %d of %s", 1, "run")] * 10,
    ("plain 100%",),
    ("two\nlines \x1b é \U0001f600",),
    ("lone \ud800",),
    ("%d and %.2f and %s", 3, 0.125, "text"),
    ("%s %r %5s|%-5s|", None, True, 1 << 70, 2.5),
    ("%s and %r", Shown(), [1, "x"]),
    ("%(key)s", {"key": "value"}),
    ("%(key)s", collections.UserDict(key="value")),
    ("%s", {}),
    ("%s", (1, 2)),
    ("%s", Loud("quiet")),
    (Loud("loud %s"), 1),
    (Shown(),),
    ({"event": 1},),
    ("%d", "not a number"),
    ("too few %s %s", 1),
    ("%s", Unprintable()),
]
KEYWORDS = [
    *[{}] * 20,
    {"extra": {"user": "ann", "count": -3, "share": 0.5, "flag": True, "nothing": None}},
    {"extra": {"user": ["a", {"b": 1}], "k" * 40: "é" * 900}},
    {"extra": collections.OrderedDict(user=1)},
    {"extra": {}},
    {"extra": None, "exc_info": None, "stack_info": False},
    {"extra": {"name": "taken"}},
    {"stacklevel": 2},
    {"stacklevel": 3, "extra": {"user": 1}},
    {"exc_info": ValueError("given")},
    {"exc_info": True},
    {"unknown": 1},
]


class Keeper(logging.Handler):
    def __init__(self, kept, level=logging.NOTSET):
        super().__init__(level)
        self.kept = kept

    def emit(self, record):
        try:
            message = record.getMessage()
        except Exception:
            message = "could not be formatted"
        fields = {name: value for name, value in vars(record).items() if name not in PLAIN}
        error = logging.Formatter().formatException(record.exc_info) if record.exc_info and record.exc_info[0] else None
        error = record.exc_text or error
        place = record.pathname, record.lineno, record.funcName
        self.kept.append([record.name, record.levelno, record.levelname, *place, message, fields, error])


class Renaming(logging.Logger):
    def makeRecord(self, name, *rest, **keywords):
        return super().makeRecord(name.upper(), *rest, **keywords)


class Choosy(logging.Logger):
    def isEnabledFor(self, level):
        return level != logging.WARNING


class Harmless(logging.Logger):
    def notice(self, message):
        self.log(25, message)


def stamp(record):
    record.stamped = True
    return record.levelno != logging.ERROR


def stamped_record(*args, **keywords):
    record = logging.LogRecord(*args, **keywords)
    record.factory = "mine"
    return record


class Program:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.seen = []  # Results, exceptions, and what handlers of our own got.
        self.streams = []
        self.handlers = []
        self.undo = []

    def pick(self, options):
        return self.random.choice(options)

    def logger(self):
        return logging.getLogger(self.pick(NAMES))

    def stream(self):
        self.streams.append(io.StringIO())
        return self.streams[-1]

    def handler(self):
        kind = self.pick(["null", "keeper", *["stream"] * 4])
        if kind == "stream":
            handler = logging.StreamHandler(self.stream())
            handler.setFormatter(self.formatter())
        else:
            handler = logging.NullHandler() if kind == "null" else Keeper(self.seen, self.pick([0, 30, 40, 50]))
        self.handlers.append(handler)
        return handler

    def formatter(self):
        text, style = self.pick([*((each, "%") for each in FORMATS), ("{levelname:>9} {message}", "{"), ("$name", "$")])
        return text and logging.Formatter(text, self.pick([None, "%Y %z"]), style)

    def call(self):
        logger, message, keywords = self.logger(), self.pick(MESSAGES), dict(self.pick(KEYWORDS))
        method = self.pick(["debug", "info", "info", "warning", "error", "critical", "fatal", "exception", "log"])
        arguments = (self.pick([*LEVELS, "INFO"]), *message) if method == "log" else message
        way = self.pick(["logger"] * 5 + ["adapter", "module", "thread"])
        if way == "adapter" and method != "fatal":
            logger = logging.LoggerAdapter(logger, self.pick([None, {"user": "bob"}]))
        elif way == "module" and logging.root.handlers:
            logger = logging

        def attempt():
            try:
                getattr(logger, method)(*arguments, **keywords)
            except (KeyError, TypeError) as error:
                self.seen.append(repr(error))

        if way == "thread":
            thread = threading.Thread(target=attempt, name=self.pick(["one", "two"]))
            thread.start(), thread.join()
        else:
            attempt()

    def ask(self):
        logger = self.logger()
        self.seen.append([logger.isEnabledFor(self.pick(LEVELS)), logger.getEffectiveLevel(), len(logger.handlers)])

    def warn(self):
        logging.captureWarnings(True)
        warnings.simplefilter("always")
        warnings.warn("careful", stacklevel=1)

    def note(self, record):
        self.seen.append(record.levelname)

    def for_a_while(self, patch):
        patch.start()
        self.undo.append(patch.stop)

    def change_logger(self):
        logger = self.logger()
        self.pick(
            [
                *[lambda: logger.setLevel(self.pick([0, *LEVELS[:5]]))] * 4,
                *[lambda: logger.addHandler(self.handler())] * 2,
                lambda: logger.handlers.append(self.handler()),
                lambda: logger.handlers and logger.removeHandler(self.pick(logger.handlers)),
                lambda: logger.handlers and logger.handlers.__setitem__(0, self.handler()),
                lambda: setattr(logger, "handlers", []),
                lambda: logger.handlers.clear(),
                lambda: setattr(logger, "propagate", self.random.random() < 0.7 or logger is logging.root),
                lambda: setattr(logger, "disabled", self.random.random() < 0.2),
                lambda: (logger.addFilter(stamp), self.undo.append(logger.filters.clear)),
                lambda: self.for_a_while(mock.patch.object(logger, "filters", [stamp])),
                lambda: self.for_a_while(mock.patch.object(logger, "handle", side_effect=self.note)),
                lambda: self.for_a_while(mock.patch.object(logger, "findCaller", return_value=("f", 1, "g", None))),
            ]
        )()

    def change_handler(self):
        handler = self.pick(self.handlers or [self.handler()])
        formatter = handler.formatter or logging.Formatter()
        self.pick(
            [
                lambda: handler.setLevel(self.pick([0, *LEVELS])),
                lambda: setattr(handler, "level", self.pick([0, *LEVELS])),
                lambda: handler.setFormatter(self.formatter()),
                lambda: (handler.filters.append(stamp), self.undo.append(handler.filters.clear)),
                lambda: hasattr(handler, "stream") and handler.setStream(self.stream()),
                lambda: setattr(handler, "terminator", self.pick(["\n", "|"])),
                lambda: setattr(formatter, "datefmt", self.pick([None, "%Y!"])),
                lambda: setattr(formatter, "converter", lambda _: time.gmtime(0)),
                lambda: self.for_a_while(mock.patch.object(handler, "handle", side_effect=self.note)),
            ]
        )()

    def change_everything(self):
        def wrap(owner, name):
            inner = getattr(owner, name)

            def wrapper(*args, **keywords):
                self.seen.append(name)
                return inner(*args, **keywords)

            self.for_a_while(mock.patch.object(owner, name, wrapper))

        self.pick(
            [
                lambda: logging.disable(self.pick([0, 0, 0, 10, 30])),
                lambda: logging.addLevelName(self.pick([20, 25]), self.pick(["NOTICE", "FINE"])),
                lambda: logging.setLoggerClass(self.pick([logging.Logger, Renaming, Choosy, Harmless])),
                lambda: setattr(threading.current_thread(), "name", self.pick(["MainThread", "renamed"])),
                lambda: self.basic_config(),
                lambda: self.dict_config(),
                lambda: (
                    logging.setLogRecordFactory(stamped_record),
                    self.undo.append(lambda: logging.setLogRecordFactory(logging.LogRecord)),
                ),
                lambda: wrap(logging.Logger, self.pick(["callHandlers", "makeRecord", "handle", "info"])),
                lambda: wrap(logging.StreamHandler, "emit"),
                lambda: self.for_a_while(mock.patch.object(logging, "_srcfile", None)),
                lambda: self.for_a_while(mock.patch.object(logging, "logThreads", False)),
                lambda: self.for_a_while(mock.patch.object(logging.Formatter, "default_msec_format", "%s.%03d!")),
            ]
        )()

    def basic_config(self):
        settings = {"level": self.pick([None, 10, 20]), "force": self.random.random() < 0.5}
        logging.basicConfig(stream=self.stream(), format=self.pick(FORMATS[1:]), **settings)

    def dict_config(self):
        logging.config.dictConfig(
            {
                "version": 1,
                "disable_existing_loggers": self.random.random() < 0.2,
                "formatters": {"f": {"format": self.pick(FORMATS[1:])}},
                "handlers": {"h": {"class": "logging.StreamHandler", "stream": self.stream(), "formatter": "f"}},
                "root": {"level": self.pick(["DEBUG", "INFO"]), "handlers": self.pick([[], ["h"]])},
                "loggers": {self.pick(NAMES[1:]): {"level": "DEBUG", "propagate": self.random.random() < 0.7}},
            }
        )

    def undo_last(self):
        if self.undo:
            self.undo.pop()()

    def run(self):
        steps = [self.call] * 30 + [self.change_logger] * 4 + [self.undo_last] * 10 + [self.change_handler] * 2
        steps += [self.ask, self.warn, self.change_everything, self.change_everything]
        with contextlib.redirect_stderr(io.StringIO()) as errors:
            for _ in range(STEPS):
                self.pick(steps)()
        texts = [re.sub(r"\d\d:\d\d:\d\d[,.]\d{3}", "TIME", stream.getvalue()) for stream in self.streams]
        return {"seen": self.seen, "streams": texts, "errors": errors.getvalue().count("--- Logging error ---")}


def run(seed, is_installed):
    """Without pbbackend, the hub's place is taken by a handler on a logger above the root."""
    kept, made = [], [0]

    def count_records(frame, event, _):
        made[0] += (
            event == "call" and frame.f_code is logging.LogRecord.__init__.__code__ and bool(frame.f_locals["name"])
        )

    if is_installed:
        pb.install()
    else:
        logging.root.setLevel(logging.INFO)
        logging.root.parent = logging.Logger("above")
        logging.root.parent.addHandler(Keeper(kept))
    sys.settrace(count_records)
    outcome = Program(seed).run()
    sys.settrace(None)
    return outcome | {"hub": kept, "made": made[0]}


def in_child(*arguments):
    reader, writer = os.pipe()
    if not (pid := os.fork()):
        try:
            with open(writer, "w") as pipe:
                json.dump(run(*arguments), pipe)
        except BaseException:
            traceback.print_exc(file=sys.__stderr__)
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        outcome = json.load(pipe)
    os.waitpid(pid, 0)
    return outcome


def as_kept(record):
    message = "could not be formatted" if "(could not be formatted" in record.message else record.message
    place = record.file, record.line, record.function
    return [record.logger, record.level, record.level_name, *place, message, record.fields, record.exception]


def first_difference(ours, expected):
    for part in "hub", "streams", "seen":
        for one, other in zip([*ours[part], None], [*expected[part], None], strict=False):
            if one != other:
                return {"part": part, "ours": one, "expected": other}
    return None if ours["errors"] == expected["errors"] else {"part": "errors"}


def main(first_seed, last_seed):
    class Sink(list):
        emit = list.extend

    warnings.filterwarnings("ignore", "This process .* is multi-threaded")
    differences, totals = {}, collections.Counter()
    with pb.LogHub([sink := Sink()]) as hub:
        for seed in range(first_seed, last_seed + 1):
            expected, ours = (in_child(seed, is_installed) for is_installed in (False, True))
            assert hub.flush()
            ours["hub"], sink[:] = json.loads(json.dumps(list(map(as_kept, sink)))), []
            if difference := first_difference(ours, expected):
                differences[seed] = difference
            totals.update(records=len(ours["hub"]), made_by_us=ours["made"], made_without_us=expected["made"])
    print(json.dumps({"differences": differences, **totals}))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
