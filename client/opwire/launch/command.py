"""Handing this process over to the user's command."""

import os
import signal
import subprocess
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

_STAND_INS = str(Path(__file__).with_name("stand_ins"))
_OLD_MINDSPORE = str(Path(_STAND_INS, "old_mindspore"))


def _including(folder: str, search_path: str | None) -> str:
    folders = search_path.split(os.pathsep) if search_path else []
    return os.pathsep.join(folders if folder in folders else [folder, *folders])


def _environment() -> dict[str, str]:
    return {
        **os.environ,
        "PYTHONPATH": _including(_STAND_INS, os.environ.get("PYTHONPATH")),
        # So `python` and `pytest` are those beside opwire, in an environment that is not active.
        "PATH": _including(sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)),
        # The library of `opwire toolkit` starts this Python beside a C program.
        "OPWIRE_PYTHON": sys.executable,
    }


def launch(command: Sequence[str], settings: Mapping[str, str]) -> NoReturn:
    """Run a program, or this Python if `command` opens with a script or with one of its options."""
    if command[0].endswith(".py") or command[0].startswith("-"):
        command = [sys.executable, *command]
    environment = {**_environment(), **settings}
    # Libraries read a version from the first metadata on the path.
    others = [x for x in environment["PYTHONPATH"].split(os.pathsep) if x != _OLD_MINDSPORE]
    first = [_OLD_MINDSPORE] if environment.get("OPWIRE_MINDSPORE") == "1.8" else []
    environment["PYTHONPATH"] = os.pathsep.join(first + others)
    if sys.platform == "win32":  # its exec returns to the shell at once
        sys.exit(subprocess.call(command, env=environment))  # noqa: S603
    # Python ignores these two, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(command[0], list(command), environment)  # noqa: S606
