"""The settings of a server, and its token."""

import os
import re
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, FilePath, SecretStr, field_validator, model_validator

from opwire.wire.messages import DEFAULT_PORT
from opwire_service.engine.settings import EngineSettings

# Nothing slows a guesser down, so the token has to be too long to guess.
_LEAST_TOKEN_LENGTH = 16


class ServerSettings(EngineSettings):
    host: str = Field("127.0.0.1", description="The address to listen on; 0.0.0.0 for all.")
    port: int = Field(DEFAULT_PORT, ge=0, le=65535, description="The port; 0 picks a free one.")
    tls_cert: FilePath | None = Field(None, description="A PEM certificate chain, to serve HTTPS.")
    tls_key: FilePath | None = Field(None, description="Its private key, unless the chain has it.")
    allow_origin: str = Field(
        "", description="The origins of web pages that may call the server, separated by commas."
    )
    drain: float = Field(
        25, ge=0, description="The most seconds for which work goes on after SIGTERM."
    )
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        "info", description="The least severe records to log."
    )
    # No flag: a command line is visible to every user of the machine.
    token: SecretStr | None = None

    @field_validator("allow_origin")
    @classmethod
    def _check_origins(cls, text: str) -> str:
        origins = [origin.lower().rstrip("/") for origin in text.replace(",", " ").split()]
        for origin in origins:
            if not re.fullmatch(r"https?://[^/*@?#]+", origin):
                raise ValueError(f"{origin!r} is not an origin such as https://example.com")
        return ",".join(re.sub(r"^(https:.*):443$|^(http:.*):80$", r"\1\2", x) for x in origins)

    @model_validator(mode="after")
    def _check_tls(self) -> Self:
        if self.tls_key and not self.tls_cert:
            raise ValueError("--tls-key needs --tls-cert")
        return self

    @property
    def origins(self) -> list[str]:
        return [origin for origin in self.allow_origin.split(",") if origin]

    @property
    def token_file(self) -> Path:
        return self.state_dir / "token"

    def resolve_token(self) -> str:
        """OPWIRE_TOKEN, or else the state directory's token, which is made on first use."""
        if self.token is not None:
            token, source = self.token.get_secret_value().strip(), "OPWIRE_TOKEN"
        else:
            if not self.token_file.exists():
                self._create_token_file()
            token, source = self.token_file.read_text("utf-8-sig").strip(), str(self.token_file)
        if not (token and token.isascii() and token.isprintable()):
            raise ValueError(f"{source} does not hold a token; expected one line of ASCII")
        if len(token) < _LEAST_TOKEN_LENGTH:
            raise ValueError(
                f"the token in {source} has {len(token)} characters; expected at least "
                f"{_LEAST_TOKEN_LENGTH}, as from `openssl rand -hex 32`"
            )
        return token

    def _create_token_file(self) -> None:
        self.state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Private from the start, and linked into place whole: two servers may start together.
        with tempfile.NamedTemporaryFile("w", dir=self.state_dir) as file:
            print(secrets.token_urlsafe(32), file=file, flush=True)
            os.fsync(file.fileno())
            with suppress(FileExistsError):
                self.token_file.hardlink_to(file.name)
