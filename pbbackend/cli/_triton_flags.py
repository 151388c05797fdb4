"""`tritonserver`'s flags: its way to write a switch, and the refusal of those that `pbbackend serve` does not have."""

import re
from typing import Any

import typer

from pbbackend.cli._help import Command
from pbbackend.errors import ConfigError

_TRUE, _FALSE = ("true", "on", "1"), ("false", "off", "0")
# These turn off something that does not exist here, so with a false value they ask for what we do.
_ALWAYS_OFF = re.compile(
    r"--(allow-(sagemaker|vertex-ai|[cg]pu-metrics)|grpc-use-ssl(-mutual)?|reuse-(http|grpc)-port|model-namespacing)"
)
_OTHERS = re.compile(
    r"--(id|enable-peer-access|min-supported-compute-capability|repository-poll-secs|repoagent-directory|host-policy"
    r"|(backend|buffer-manager|cache|cuda|grpc|http|metrics|model-load|pinned|rate|response-cache|sagemaker|trace"
    r"|vertex-ai)-[\w-]+)"
)


def switch(flag: str, text: str | None) -> bool | None:
    if text is not None and text.lower() not in _TRUE + _FALSE:
        raise typer.BadParameter(f"{text!r} is neither true nor false", param_hint=flag)
    return None if text is None else text.lower() in _TRUE


class ServeCommand(Command):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Names every flag that a launch script must drop, and not only the first."""
        ours = {flag for each in self.get_params(ctx) for flag in each.opts}
        kept, refused, words = [], [], iter(args)
        for word in words:
            flag, has_value, value = word.partition("=")
            if _ALWAYS_OFF.fullmatch(flag):
                if (value if has_value else next(words, "")).lower() not in _FALSE:
                    refused.append(flag)
            elif flag not in ours and _OTHERS.fullmatch(flag):
                refused.append(flag)
            else:
                kept.append(word)
        if refused:
            flags = ", ".join(dict.fromkeys(refused))
            raise ConfigError(
                f"{flags}: not supported here, unlike in tritonserver. `pbbackend serve --help` lists what is"
            )
        return super().parse_args(ctx, kept)
