"""The settings of a server, and its token."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from pydantic import Field, SecretStr, field_validator

from opwire.runtime.local_token import default_state_dir
from opwire.wire.messages import DEFAULT_PORT
from opwire_service.engine.settings import EngineSettings


class ServerSettings(EngineSettings):
    host: str = Field("127.0.0.1", description="The address to listen on; 0.0.0.0 for all.")
    port: int = Field(DEFAULT_PORT, ge=0, le=65535, description="The port; 0 picks a free one.")
    state_dir: Path = Field(
        default_factory=default_state_dir, description="Where the server keeps its token."
    )
    # No flag: a command line is visible to every user of the machine.
    token: SecretStr | None = None

    @field_validator("state_dir")
    @classmethod
    def _expand_home(cls, path: Path) -> Path:
        return path.expanduser()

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
        return token

    def _create_token_file(self) -> None:
        self.state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Private from the start, and linked into place whole: two servers may start together.
        with tempfile.NamedTemporaryFile("w", dir=self.state_dir) as file:
            print(secrets.token_urlsafe(32), file=file, flush=True)
            os.fsync(file.fileno())
            with suppress(FileExistsError):
                self.token_file.hardlink_to(file.name)
