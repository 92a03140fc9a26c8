"""`opwire toolkit`: lays out a folder as ASCEND_TOOLKIT_HOME is, and compiles its library."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from opwire.aclnn.toolkit import sources

_LIBRARY = "libascendcl.so"
# One library has every function, so a program may link any of these, in any order.
_OTHER_NAMES = ("nnopbase", "opapi", "opapi_math", "opapi_nn", "acl_op_compiler")
# Only a folder that has this is written over.
_MARK = ".opwire-toolkit"


class ToolkitError(Exception):
    """The toolkit could not be made. The message says why."""


def install(folder: Path) -> None:
    """Make the toolkit, or bring it up to date. A failed compilation leaves `folder` as it was."""
    if sys.platform != "linux":
        raise ToolkitError("the toolkit is for Linux, as the vendor's is")
    folder = folder.resolve()
    if not (folder / _MARK).exists():
        for name in ("include", "lib64", "set_env.sh"):
            if (folder / name).exists():
                raise ToolkitError(
                    f"{folder} has {name} already, and opwire did not put it there; "
                    "name a new folder"
                )
    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch)
        include = shutil.copytree(sources.SHIM / "include", draft / "include")
        for name, text in sources.headers().items():
            (include / name).parent.mkdir(exist_ok=True)
            (include / name).write_text(text, "utf-8")
        (draft / "functions.c").write_text(sources.functions(), "utf-8")
        _compile(draft, folder / "lib64" / _LIBRARY)
        _move_in(draft, folder)


def _compile(draft: Path, destination: Path) -> None:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    command: list[str | Path] = [
        *compiler,
        *("-std=gnu11", "-O1", "-shared", "-fPIC", "-pthread"),
        *shlex.split(os.environ.get("CFLAGS", "")),
        f'-DOPW_FINGERPRINT="{sources.fingerprint()}"',
        *("-I", sources.SHIM, "-I", draft / "include"),
        *sorted(sources.SHIM.glob("*.c")),
        draft / "functions.c",
        # Programs record this name, so with a whole path they need no LD_LIBRARY_PATH.
        *("-Xlinker", "-soname", "-Xlinker", destination),
        # A thread that ends calls into the library, even after dlclose.
        *("-Wl,-z,nodelete", "-lm", "-o", draft / _LIBRARY),
    ]
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=False)  # noqa: S603
    except OSError as error:
        raise ToolkitError(
            f"cannot run {compiler[0]}: {error.strerror}; install a C compiler, or name one in CC"
        ) from None
    if done.returncode:
        raise ToolkitError(f"{compiler[0]} failed:\n{done.stderr}")


def _move_in(draft: Path, folder: Path) -> None:
    libraries = folder / "lib64"
    libraries.mkdir(parents=True, exist_ok=True)
    (folder / _MARK).touch()
    shutil.copytree(draft / "include", folder / "include", dirs_exist_ok=True)
    # A program that is running keeps the file that it loaded.
    Path(shutil.copy(draft / _LIBRARY, libraries / f".{_LIBRARY}")).replace(libraries / _LIBRARY)
    for name in _OTHER_NAMES:
        (link := libraries / f"lib{name}.so").unlink(missing_ok=True)
        link.symlink_to(_LIBRARY)
    (folder / "set_env.sh").write_text(
        f"export ASCEND_TOOLKIT_HOME={shlex.quote(str(folder))}\n"
        'export ASCEND_HOME_PATH="$ASCEND_TOOLKIT_HOME"\n'
        'export LD_LIBRARY_PATH="$ASCEND_HOME_PATH/lib64${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"\n',
        "utf-8",
    )
