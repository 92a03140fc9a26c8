"""Lets the operating system run a thread only when there is nothing else to run."""

import os
import sys
import threading
from contextlib import suppress

_LOWEST_PRIORITY = 19


def lower_priority(thread: threading.Thread) -> None:
    # Elsewhere, only whole processes have priorities.
    if sys.platform == "linux" and thread.native_id is not None:
        with suppress(OSError):  # a sandbox may forbid it
            os.setpriority(os.PRIO_PROCESS, thread.native_id, _LOWEST_PRIORITY)
