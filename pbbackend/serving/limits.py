"""A model server's limits, and their defaults. It imports no extra, so the command line can show them without one."""

from dataclasses import dataclass

from pbbackend.errors import BadValue

MAX_BODY_BYTES = 64 << 20
MAX_QUEUE = 256
MAX_CONNECTIONS = 1024
TIMEOUT_S = 60.0


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_body_bytes: int
    max_queue: int
    timeout_s: float
    max_connections: int = MAX_CONNECTIONS

    def __post_init__(self) -> None:
        for name, least, bits in ("max_body_bytes", 1, 62), ("max_queue", 0, 62), ("max_connections", 1, 31):
            if not isinstance(value := getattr(self, name), int) or not least <= value < 1 << bits:
                raise BadValue(f"{name} is {value!r}, but must be a whole number from {least} up")
        if not isinstance(self.timeout_s, int | float) or not self.timeout_s > 0:
            raise BadValue(f"timeout_s is {self.timeout_s!r}, but must be above 0")
