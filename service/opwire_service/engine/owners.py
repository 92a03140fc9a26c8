"""Watches the process of a client on the server's own host."""

import os
import re
import select
import weakref

from opwire.wire.processes import process_name


class Owner:
    def __init__(self, pid: int) -> None:
        descriptor = os.pidfd_open(pid)
        weakref.finalize(self, os.close, descriptor)
        self._ended = select.poll()
        self._ended.register(descriptor, select.POLLIN)

    @classmethod
    def named(cls, name: str) -> "Owner | None":
        """None for a process that is elsewhere or cannot be watched. It has only its lease."""
        if not (match := re.match(r"([0-9]{1,9}) ", name)) or not hasattr(os, "pidfd_open"):
            return None
        try:
            owner = cls(pid := int(match[1]))
        except OSError:
            return None
        # Checked afterwards, since the number could pass to another process in between.
        return owner if process_name(pid) == name else None

    @property
    def has_ended(self) -> bool:
        return bool(self._ended.poll(0))
