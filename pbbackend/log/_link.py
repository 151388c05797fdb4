"""A process's attachment to one hub: the ring that it alone writes."""

import contextlib
import os
from typing import Self

from pbbackend._core import native
from pbbackend.errors import HubError, IpcError
from pbbackend.ipc import shm
from pbbackend.log import _wire
from pbbackend.log._control import Control

_FIRST_SLOT_BYTE = shm.OWNER_BYTE + 1


class HubGone(HubError):
    """The hub has closed or died."""


class Link(native.Link):
    """The ring is free for another writer once this object is collected or its process ends."""

    control: Control
    pid: int
    worker: str
    point_site = b""  # Kept here by _points.py.

    @classmethod
    def open(cls, control: Control, worker: str) -> Self:
        if control.native.is_closed() or not control.has_owner():
            raise HubGone(f"the hub {control.name} has closed or died")
        for slot in range(native.MAX_SLOTS):
            if not control.claim.take(_FIRST_SLOT_BYTE + slot):
                continue
            if (self := cls._take_slot(control, slot)) is not None:
                self.control, self.pid, self.worker = control, os.getpid(), worker[: _wire.MAX_NAME_CHARACTERS]
                return self
            control.claim.give_up(_FIRST_SLOT_BYTE + slot)
        raise HubError(f"the hub {control.name} already has {native.MAX_SLOTS:,} writers")

    @classmethod
    def _take_slot(cls, control: Control, slot: int) -> Self | None:
        name = f"{control.name}.{slot}"
        is_new = not control.native.has_ring(slot)
        if is_new:
            shm.unlink(name)  # Left by a writer that died while making it.
            mapping = shm.create(name, "writer", native.WRITER_OVERHEAD + control.manifest.ring_bytes)
        else:
            try:
                mapping = shm.open_existing(name, "writer")
            except IpcError:
                return None
        try:
            return cls(control.native, control.claim, mapping, slot, control.manifest.drops)
        except BlockingIOError:
            return None
        except OSError as error:
            if is_new:
                shm.unlink(name)
            if isinstance(error, BrokenPipeError):
                raise HubGone(f"the hub {control.name} has closed") from None
            raise HubError(f"cannot join the hub {control.name}: {error.strerror}") from None

    @property
    def max_payload_bytes(self) -> int:
        return self.control.manifest.ring_bytes // 2 - 8

    def spill(self, time_ns: int, payload: bytes) -> tuple[str, bytes] | None:
        """Puts a large record into a segment of its own. Returns its name and the frame that points to it."""
        token = int.from_bytes(os.urandom(8))
        name = f"{self.control.name}.s{token:016x}"
        with contextlib.suppress(IpcError):
            mapping = shm.create(name, "spill", len(payload) + 7)
            shm.body(mapping)[: len(payload)] = payload
            checksum = native.checksum(mapping, len(payload))
            # The padding makes a ring full after a few of these, which bounds what they take from /dev/shm.
            padded_to = self.control.manifest.ring_bytes // 4
            return name, _wire.spill_frame(time_ns, token, len(payload), checksum, padded_to=padded_to)
        return None
