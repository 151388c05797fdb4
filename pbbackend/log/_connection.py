"""A process's connection to one hub: the ring that it alone writes."""

from typing import Self

from pbbackend._core import native
from pbbackend.errors import HubError, IpcError
from pbbackend.ipc import shm
from pbbackend.log import _succession
from pbbackend.log._control import Control
from pbbackend.log._redaction import Redactor

FIRST_SLOT_BYTE = shm.OWNER_BYTE + 1


class HubGone(HubError):
    """The hub has closed or died."""


class HubConnection(native.HubConnection):
    """The ring is free for another writer once this object is collected or its process ends."""

    control: Control

    @classmethod
    def open(cls, control: Control, worker: str) -> Self:
        if not control.is_live():
            raise HubGone(f"the hub {control.name} has closed or died")
        for slot in range(native.MAX_SLOTS):
            if not control.claim.take(FIRST_SLOT_BYTE + slot):
                continue
            if (self := cls._take_slot(control, slot, worker)) is not None:
                self.control, self.wants = control, control.manifest.wants
                if control.manifest.redact:
                    self.redactor = Redactor(control.manifest.redact)
                    self.clues = self.redactor.clues
                _succession.remember(control)
                return self
            control.claim.give_up(FIRST_SLOT_BYTE + slot)
        raise HubError(f"the hub {control.name} already has {native.MAX_SLOTS:,} writers")

    @classmethod
    def _take_slot(cls, control: Control, slot: int, worker: str) -> Self | None:
        name = f"{control.name}.{slot}"
        is_new = not control.native.has_ring(slot)
        if is_new:
            try:
                shm.unlink(name)  # Left by a writer that died while making it.
            except PermissionError:
                return None
            mapping = shm.create(name, "writer", native.WRITER_OVERHEAD + control.manifest.ring_bytes)
        else:
            try:
                mapping = shm.open_existing(name, "writer")
            except IpcError:
                return None
        try:
            return cls(control.native, control.claim, mapping, slot, control.manifest.drops_when_full, worker)
        except BlockingIOError:
            return None
        except OSError as error:
            if is_new:
                shm.unlink(name)
            if isinstance(error, BrokenPipeError):
                raise HubGone(f"the hub {control.name} has closed") from None
            raise HubError(f"cannot join the hub {control.name}: {error.strerror}") from None

    def threshold(self, name: str) -> int:
        """The level below which a logger's records are not sent. The native log call caches it until levels change."""
        return self.control.levels.threshold(name)
