"""The tenants file: who may use a server, by the hash of their token, and within what limits."""

import errno
import fcntl
import hashlib
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from opwire.files.atomic import replacing, sync
from opwire_service.engine.tenancy import OPERATOR, Limits

# A name is also a folder's, on file systems that may not tell cases apart.
_NAME = r"^[a-z0-9][a-z0-9._@-]{0,63}\Z"
# In place of the first digit of a hash: revoked, on a disk too full to write the file anew.
_STRUCK_OUT = "-"
_Positive = Annotated[int, msgspec.Meta(gt=0)]


class Tenant(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    token_sha256: str
    quota: _Positive | None = None
    disk_quota: _Positive | None = None
    contexts: _Positive = Limits().contexts

    @property
    def limits(self) -> Limits:
        return Limits(self.quota, self.disk_quota, self.contexts)


class _Document(msgspec.Struct):
    format: Literal[1]
    tenants: dict[Annotated[str, msgspec.Meta(pattern=_NAME)], Tenant]


def token_hash(token: str) -> str:
    """A token has 256 random bits, so its hash needs no salt and no stretching."""
    return hashlib.sha256(token.encode()).hexdigest()


class TenantsFile:
    def __init__(self, state_dir: Path) -> None:
        self.path = state_dir / "tenants.json"

    def stamp(self) -> object:
        """A value that differs once the file has changed."""
        status = self.path.stat()
        return status.st_ino, status.st_mtime_ns, status.st_ctime_ns, status.st_size

    def read(self, *, missing_ok: bool = True) -> dict[str, Tenant]:
        try:
            tenants = msgspec.json.decode(self.path.read_text("utf-8-sig"), type=_Document).tenants
        except FileNotFoundError:
            if missing_ok:
                return {}
            raise
        except ValueError as error:
            raise ValueError(f"{self.path} is not valid: {error}") from None
        if OPERATOR in tenants:
            raise ValueError(f"{self.path} names a tenant {OPERATOR!r}, which is reserved")
        return {k: x for k, x in tenants.items() if not x.token_sha256.startswith(_STRUCK_OUT)}

    def add(self, name: str, **limits: int) -> str:
        """Add a tenant and return its token, of which only the hash is kept."""
        if not re.match(_NAME, name) or name == OPERATOR:
            raise ValueError(
                f"{name!r} cannot name a tenant; expected up to 64 lower-case letters, digits "
                f"and ._@-, other than {OPERATOR!r}"
            )
        token = secrets.token_urlsafe(32)
        with self._editing() as tenants:
            if name in tenants:
                raise ValueError(f"{name} is a tenant already; revoke it first for a new token")
            tenants[name] = Tenant(token_hash(token), **limits)
        return token

    def change(self, name: str, **limits: int) -> None:
        with self._editing(name) as tenants:
            tenants[name] = msgspec.structs.replace(tenants[name], **limits)

    def revoke(self, name: str) -> None:
        with self._locked(name) as tenants:
            revoked = tenants.pop(name)
            try:
                self._write(tenants)
            except OSError as error:
                # The tenant that is to go may be the one that filled the disk.
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                self._strike_out(revoked)

    def _strike_out(self, tenant: Tenant) -> None:
        """One byte, changed where it lies: that needs no room, and cannot be half written."""
        with self.path.open("r+b", buffering=0) as file:
            quoted = re.escape(f'"{tenant.token_sha256}"'.encode())
            for found in re.finditer(quoted, file.read()):
                os.pwrite(file.fileno(), _STRUCK_OUT.encode(), found.start() + 1)
            os.fsync(file.fileno())

    @contextmanager
    def _editing(self, required: str | None = None) -> Iterator[dict[str, Tenant]]:
        with self._locked(required) as tenants:
            yield tenants
            self._write(tenants)

    @contextmanager
    def _locked(self, required: str | None) -> Iterator[dict[str, Tenant]]:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self.path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            tenants = self.read()
            if required is not None and required not in tenants:
                hint = (
                    "see `opwire token list`" if self.path.exists() else f"{self.path} is missing"
                )
                raise ValueError(f"there is no tenant named {required!r}; {hint}")
            yield tenants

    def _write(self, tenants: dict[str, Tenant]) -> None:
        with replacing(self.path) as draft:
            draft.write_bytes(msgspec.json.format(msgspec.json.encode(_Document(1, tenants))))
        sync(self.path.resolve().parent)  # or a power cut could bring a revoked token back
