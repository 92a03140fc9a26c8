"""The settings of an engine, whether it is served or embedded."""

from pathlib import Path

from pydantic import ByteSize, Field, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from opwire.wire.state import default_state_dir
from opwire_kernels.device_names import DEVICE_NAME


class EngineSettings(BaseSettings):
    """Each field is read from the `OPWIRE_*` variable of its name unless it is given."""

    model_config = SettingsConfigDict(env_prefix="OPWIRE_", env_ignore_empty=True)

    device: str = Field(
        "cpu",
        pattern=DEVICE_NAME,
        description="cpu, cuda:N for a GPU, or reference for the plain NumPy kernels alone.",
    )
    memory_limit: ByteSize | None = Field(
        None,
        gt=0,
        description="The most memory for tensors, as in 8GiB. By default 3/4 of what is there, "
        "or 9/10 of what is free on a GPU.",
    )
    state_dir: Path = Field(
        default_factory=default_state_dir,
        description="Where the token, the tenants and the published tensors are kept.",
    )
    disk_quota: ByteSize = Field(
        ByteSize(64 * 2**30), gt=0, description="The most that each tenant may publish."
    )
    work_limit: float = Field(
        1e14, gt=0, description="The most multiply-adds, roughly, in one operator."
    )
    max_lease: float = Field(
        24 * 3600, gt=0, le=10**7, description="The longest lease that a client may ask for."
    )
    lease: float = Field(
        600, gt=0, le=10**7, description="Seconds for which a silent client keeps its tensors."
    )
    keep_uploads: float = Field(
        3600,
        ge=0,
        le=10**7,
        description="Seconds for which uploads stay in spare memory, so that their tenant need "
        "not send them again. 0 turns this off.",
    )

    @field_validator("state_dir")
    @classmethod
    def _expand_home(cls, path: Path) -> Path:
        return path.expanduser()
