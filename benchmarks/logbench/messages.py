"""What is logged. Every contender gets the same values, in a loop compiled from the call that its users would write."""

import itertools
import random
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, cast

LOGGER_NAME = "bench"
FILE, FUNCTION, LINE = "/srv/app/trainer.py", "train", 42  # Where each compiled call says that it is.
PLACE = f"{FILE.rpartition('/')[2]}:{LINE}"

# Each variable prints at one width, so a writer's lines are all of one length and can be checked as an array.
FIRST_STEP = 10_000_000
MAX_RECORDS = 9 * FIRST_STEP
PERIOD = 1000
CYCLES: dict[str, Sequence[Any]] = {
    "loss": [random.Random(seed).uniform(0, 9) for seed in range(PERIOD)],
    "user": ["".join(random.Random(seed).choices("abcdefghij", k=6)) for seed in range(PERIOD)],
    "seconds": [(10 * number + 1 + number % 9) / 1000 for number in range(PERIOD)],
}

Values = Iterable[tuple[Any, ...]]
Loop = Callable[[Any, Values], None]
# How a logger takes its arguments: as `logging` does, with `{}` in the template, or only as finished text.
Style = Literal["percent", "braces", "text"]


def worker_name(number: int) -> str:
    return f"w{number:03d}"


@dataclass(frozen=True)
class Message:
    """`arguments` and the values of `extra` are names: "step", or a key of CYCLES or of `constants`."""

    key: str
    label: str
    template: str = "step %d loss %.4f"
    arguments: tuple[str, ...] = ("step", "loss")
    fstring: str | None = None  # Source that makes the same text, and stands in the call in place of the two above.
    bound: dict[str, int] = field(default_factory=dict)  # Fields that are given once, with the logger.
    extra: dict[str, str] = field(default_factory=dict)  # Fields that are given with each call.
    constants: dict[str, Any] = field(default_factory=dict)

    @property
    def variables(self) -> list[str]:
        """What changes from call to call. The step is counted even if it is not logged."""
        return ["step", *(name for name in CYCLES if name in (*self.arguments, *self.extra.values()))]

    @property
    def is_numbered(self) -> bool:
        return "step" in self.arguments

    @property
    def has_named_arguments(self) -> bool:
        return _is_one_mapping([self.constants.get(name) for name in self.arguments])

    def values(self, done: int, count: int) -> Iterator[tuple[Any, ...]]:
        """The variables of a writer's next `count` records, after `done` earlier ones."""
        cycles = (itertools.islice(itertools.cycle(CYCLES[name]), done % PERIOD, None) for name in self.variables[1:])
        return zip(range(FIRST_STEP + done, FIRST_STEP + done + count), *cycles, strict=False)

    def content(self, values: tuple[Any, ...]) -> tuple[str, dict[str, Any]]:
        """A record's text and fields."""
        named = self.constants | dict(zip(self.variables, values, strict=True))
        arguments = [named[name] for name in self.arguments]
        return render(self.template, arguments), self.bound | {key: named[name] for key, name in self.extra.items()}

    def compile(self, statement: str) -> Loop:
        """A loop over the values that does `statement`, which may use `log` and this message's names."""
        head = f"def {FUNCTION}(log, values):\n for {', '.join(self.variables)}, in values:\n"
        names = dict(self.constants)
        exec(compile("\n" * (LINE - 3) + f"{head}  {statement}", FILE, "exec"), names)
        return cast(Loop, names[FUNCTION])

    def call(self, style: Style = "percent", method: str = "info") -> str:
        """The source of the log call."""
        template = self._in_braces() if style == "braces" else self.template if style == "percent" else None
        if self.fstring or template is None:
            parts = [self.formatting()]
            if style == "braces" and not self.fstring:  # Or braces in the text would be taken for places.
                parts.insert(0, "'{}'")
        else:
            parts = [repr(template), *self.arguments]
        if self.extra:
            fields = ", ".join(f"{key!r}: {name}" for key, name in self.extra.items())
            parts.append(f"extra={{{fields}}}" if style == "percent" else f"**{{{fields}}}")
        return f"log.{method}({', '.join(parts)})"

    def formatting(self) -> str:
        """The source of an expression that makes the text."""
        if self.fstring or not self.arguments:
            return self.fstring or repr(self.template)
        if self.has_named_arguments:
            return f"{self.template!r} % {self.arguments[0]}"
        return f"{self.template!r} % ({', '.join(self.arguments)},)"

    def _in_braces(self) -> str | None:
        """None unless every library with such templates would make the same text of it."""
        texts = re.split(r"%(s|d|\.\d+f)", self.template)
        texts, conversions = texts[::2], texts[1::2]
        if re.search(r"[%{}]", "".join(texts)) or len(conversions) != len(self.arguments):
            return None
        samples = self.constants | dict(zip(self.variables, next(self.values(0, 1)), strict=True))
        template = texts[0]
        for name, conversion, text in zip(self.arguments, conversions, texts[1:], strict=True):
            if type(samples[name]) is not {"s": str, "d": int, "f": float}[conversion[-1]]:
                return None
            template += ("{}" if len(conversion) == 1 else f"{{:{conversion}}}") + text
        return template


def _is_one_mapping(arguments: Sequence[Any]) -> bool:
    return len(arguments) == 1 and isinstance(arguments[0], dict) and bool(arguments[0])


def render(template: str, arguments: Sequence[Any]) -> str:
    """By the rules of `logging`."""
    if not arguments:
        return template
    return str(template % (arguments[0] if _is_one_mapping(arguments) else tuple(arguments)))


MESSAGES = {
    message.key: message
    for message in (
        Message("args", "% arguments"),
        Message("constant", "a constant", "the step has finished", ()),
        Message("fstring", "an f-string", fstring='f"step {step} loss {loss:.4f}"'),
        Message("bound", "bound fields", bound={"client": 3, "round": 12}),
        Message("extra", "extra=", extra={"request": "step", "user": "user", "seconds": "seconds"}),
        Message(
            "4kb",
            "4 KB",
            "step %d loss %.4f %s",
            ("step", "loss", "filler"),
            constants={"filler": "abcdefghijklmnop" * 256},
        ),
    )
}
ARGS = MESSAGES["args"]
