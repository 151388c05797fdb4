"""A model server's limits, and their defaults. It imports no extra, so the command line can show them without one."""

from dataclasses import dataclass

from pbbackend.errors import BadValue

MAX_BODY_BYTES = 64 << 20
MAX_QUEUE = 256
TIMEOUT_S = 60.0


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_body_bytes: int
    max_queue: int
    timeout_s: float

    def __post_init__(self) -> None:
        for name, value, least in ("max_body_bytes", self.max_body_bytes, 1), ("max_queue", self.max_queue, 0):
            if not isinstance(value, int) or not least <= value < 1 << 62:
                raise BadValue(f"{name} is {value!r}, but must be a whole number from {least} up")
        if not isinstance(self.timeout_s, int | float) or not self.timeout_s > 0:
            raise BadValue(f"timeout_s is {self.timeout_s!r}, but must be above 0")
