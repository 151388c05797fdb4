"""A sink's `style`, `format`, `datefmt` and `utc`: checked when the sink is made, and described when a hub opens."""

from pbbackend.errors import BadType, BadValue
from pbbackend.log._control import WANTS_TRACE
from pbbackend.log._conversions import syntax_of
from pbbackend.log._line_format import StyleOptions
from pbbackend.log._outputs import Outputs
from pbbackend.log._percent_format import CompiledFormat, Escapes, compile_format
from pbbackend.log._styles import STYLES, Style


class SinkFormat:
    def __init__(self, style: Style | None, format: str | None, datefmt: str | None, utc: bool | None) -> None:
        if utc is not None and not isinstance(utc, bool):
            raise BadType(f"utc is {utc!r}, but must be True or False")
        if format is None:
            _check_style(style, datefmt, utc)
        elif not isinstance(format, str):
            raise BadType(f'format must be text, such as "%(levelname)s %(message)s", not {type(format).__name__}')
        elif style is not None:
            raise BadValue(f"give style={style!r} or format=, not both: a format's %, {{ or $ syntax is recognised")
        elif format in STYLES:
            raise BadValue(f"format={format!r} has no placeholder: did you mean style={format!r}?")
        self.utc = format is None if utc is None else utc
        self.is_free_text = format is not None  # Then nothing in the lines says where a record ends.
        self.has_json_strings = style not in (None, "text")
        self._style, self._format, self._datefmt = style or "text", format, datefmt
        if format is not None:
            self._compile(format, "surrogates")

    def _compile(self, format: str, escapes: Escapes) -> CompiledFormat:
        return compile_format(format, self._datefmt, utc=self.utc, syntax=syntax_of(format), escapes=escapes)

    def describe(self, outputs: Outputs, *, on_terminal: bool = False, color: bool = False) -> bytes:
        """The line format. Asks `outputs` for what it needs of the writers."""
        if self._format is not None:
            compiled = self._compile(self._format, "controls" if on_terminal else "surrogates")
            outputs.want(compiled.wants)
            return compiled.description
        if self._style in ("ecs", "otel"):
            outputs.want(WANTS_TRACE)
        return STYLES[self._style](StyleOptions(self.utc, color, outputs.hub_fields))


def _check_style(style: Style | None, datefmt: str | None, utc: bool | None) -> None:
    if style is not None and style not in tuple(STYLES):
        raise BadValue(f"{style!r} is not a style: use {', '.join(STYLES)}, or give a format of your own as format=")
    if datefmt is not None:
        raise BadValue("datefmt is for the %(asctime)s of a format, so it needs format= too")
    if style == "otel" and utc is False:
        raise BadValue('utc=False does not go with style="otel", whose times are numbers')
