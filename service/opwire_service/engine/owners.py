"""Watches the process of a client on the server's own host."""

import ctypes
import os
import re
import select
import sys
import weakref

from opwire.wire.processes import process_name

# Its number on x86-64 and Arm alike. conda's Pythons are built without `os.pidfd_open`.
_PIDFD_OPEN = 434
_LIBC = ctypes.CDLL(None)


class Owner:
    def __init__(self, descriptor: int) -> None:
        weakref.finalize(self, os.close, descriptor)
        self._ended = select.poll()
        self._ended.register(descriptor, select.POLLIN)

    @classmethod
    def named(cls, name: str) -> "Owner | None":
        """None for a process that is elsewhere or cannot be watched. It has only its lease."""
        if not (match := re.match(r"([0-9]{1,9}) ", name)) or sys.platform != "linux":
            return None
        pid = int(match[1])
        if (descriptor := _LIBC.syscall(*map(ctypes.c_long, (_PIDFD_OPEN, pid, 0)))) < 0:
            return None
        owner = cls(descriptor)
        # Checked afterwards, since the number could pass to another process in between.
        return owner if process_name(pid) == name else None

    @property
    def has_ended(self) -> bool:
        return bool(self._ended.poll(0))
