"""What passes between the parent, the driver and the nodes. It is msgpack, with the bytes of an arena beside it."""

from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple, Self

from pbbackend._util.platform_info import cpu_model, version_of
from pbbackend._util.raised import Raised
from pbbackend.config import Config
from pbbackend.errors import Error, RunError, StubDied, StubError, StubTimeout
from pbbackend.ipc import Arena, codec

MAX_TASKS_PER_STUB = 8
SUM = "train_and_sum"  # The method for an assignment whose updates are summed.

_KINDS: dict[str, type[StubError]] = {kind.__name__: kind for kind in (StubError, StubDied, StubTimeout)}


def dumps(value: object) -> bytes:
    packed = codec.Packed(value)
    blocks = bytearray(packed.block_bytes)
    packed.write_blocks(memoryview(blocks))
    return b"".join([len(blocks).to_bytes(8, "little"), blocks, packed.message])


def loads(data: bytes) -> Any:
    end = 8 + int.from_bytes(data[:8], "little")
    return codec.unpack(memoryview(data)[end:], memoryview(bytearray(memoryview(data)[8:end])))


class Failure(NamedTuple):
    """An error of ours, as data."""

    kind: str
    message: str
    details: dict[str, Any]

    @classmethod
    def of(cls, error: Error) -> Self:
        details = {name: getattr(error, name) for name in Raised._fields} if isinstance(error, StubError) else {}
        return cls(type(error).__name__, str(error), details)

    def with_user_paths(self, root: str) -> Self:
        """Turns the paths of a node's copies, which are under `root`, back into the user's own."""
        details = {
            name: each.replace(root, "") if isinstance(each, str) else each for name, each in self.details.items()
        }
        return self._replace(message=self.message.replace(root, ""), details=details)

    def as_error(self) -> Error:
        return _KINDS[self.kind](self.message, **self.details) if self.kind in _KINDS else RunError(self.message)


INITIAL = -1, 0  # The model as built goes to a node as a version does, under this index and number.


class Request(NamedTuple):
    """A call to a Runner, on its way to a node."""

    slot_index: int  # Which of the node's slots it uses. It also matches the response to the request.
    method: str
    packed: bytes
    version: tuple[int, int] | None  # The index of the arena that holds the weights, and their version.
    needs_initial: bool
    outline: tuple[bytes, int, bytes] | None  # The layout of its slot, without the values.
    timeout_s: float | None


class RequestBatch(NamedTuple):
    requests: list[Request]
    versions: list[tuple[int, int]]  # Those that the node has not been sent before.


class Response(NamedTuple):
    slot_index: int
    seconds: float
    result: bytes | None
    files: dict[str, bytes]  # What it wrote for the run's folder.
    failure: Failure | None


class ResponseBatch(NamedTuple):
    """`records` is all that the node logged before `until_s` and has not sent yet, including all from these calls."""

    responses: list[Response]
    records: bytes
    until_s: float
    is_out_of_restarts: bool  # Every stub has used up its restarts.
    is_last: bool  # The node has stopped.


class Platform(NamedTuple):
    pbbackend: str
    torch: str
    cpu: str

    @classmethod
    def here(cls) -> Self:
        return cls(version_of("pbbackend"), version_of("torch"), cpu_model())


class Settings(NamedTuple):
    """What the driver needs of the config."""

    address: str | None
    local_folder: str | None  # The home and temporary folder of Ray, if the run starts one itself.
    wait_s: float
    stubs: int | None
    threads: int
    device: str
    per_round: int
    level: str
    out: Path

    @classmethod
    def of(cls, config: Config, *, out: Path, local_folder: str | None) -> Self:
        runtime = config.runtime
        return cls(
            address=runtime.address,
            local_folder=local_folder,
            wait_s=runtime.wait_s,
            stubs=runtime.stubs,
            threads=runtime.threads,
            device=runtime.device,
            per_round=config.clients.per_round,
            level=config.log.level,
            out=out,
        )


Outcome = tuple[bytes | None, Failure | None]  # A Runner's packed result, or why there is none.


class Call(NamedTuple):
    """A call to a Runner, while the driver has it. The arenas are the parent's."""

    method: str
    packed: bytes
    version: tuple[int, Arena] | None
    slot: Arena | None
    timeout_s: float | None
    outcome: Future[Outcome]

    def set_outcome(self, result: bytes | None, failure: Failure | None) -> None:
        """Does nothing if the outcome is already set."""
        if not self.outcome.done():
            self.outcome.set_result((result, failure))
