"""Finds the tenancy behind a token, and follows the tenants file as it changes."""

import logging

from opwire_service.engine.engine import Engine
from opwire_service.engine.tenancy import OPERATOR, Tenancy
from opwire_service.tenants import Tenant, TenantsFile, token_hash

log = logging.getLogger("opwire")


class Directory:
    def __init__(self, engine: Engine, operator_token: str) -> None:
        self._engine = engine
        self._file = TenantsFile(engine.settings.state_dir)
        self._operator = {token_hash(operator_token): OPERATOR}
        self._tenants: dict[str, Tenant] = {}
        self._stamp: object = None
        self._complaint = ""
        self._adopt(self._file.read())

    def authenticate(self, token: str) -> Tenancy | None:
        self.refresh()
        # Only hashes are compared, so the time that this takes tells nothing about a token.
        name = self._names.get(token_hash(token))
        if name is None:
            return None
        tenancy = self._engine.tenancy(name)
        if name != OPERATOR:
            tenancy.allow(self._tenants[name].limits)
        return tenancy

    def refresh(self) -> None:
        """Take up changes to the file. While it is away or unreadable, the tenants stay."""
        try:
            if (stamp := self._file.stamp()) != self._stamp:
                self._adopt(self._file.read(missing_ok=False))
                # Only now, so that a read that failed is tried again.
                self._stamp, self._complaint = stamp, ""
                log.info("tenants read", extra={"tenants": len(self._tenants)})
        except (OSError, ValueError) as error:
            never_had_any = isinstance(error, FileNotFoundError) and not self._tenants
            if not never_had_any and str(error) != self._complaint:
                self._complaint = str(error)
                log.error("tenants not read", extra={"reason": self._complaint})

    def _adopt(self, tenants: dict[str, Tenant]) -> None:
        for name, before in self._tenants.items():
            if (tenancy := self._engine.tenancies.get(name)) is None:
                continue
            if name in tenants and tenants[name].token_sha256 == before.token_sha256:
                tenancy.allow(tenants[name].limits)
            else:
                tenancy.close_all("token revoked")
        self._tenants = tenants
        self._names = {x.token_sha256: name for name, x in tenants.items()} | self._operator
