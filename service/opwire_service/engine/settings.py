"""The settings of an engine, whether it is served or embedded."""

from typing import Literal

from pydantic import ByteSize, Field
from pydantic_settings import BaseSettings, SettingsConfigDict

from opwire_kernels.host import usable_memory


class EngineSettings(BaseSettings):
    """Each field is read from the `OPWIRE_*` variable of its name unless it is given."""

    model_config = SettingsConfigDict(env_prefix="OPWIRE_", env_ignore_empty=True)

    device: Literal["cpu", "reference"] = Field(
        "cpu", description="The kernels to run: the tuned ones, or the plain NumPy ones alone."
    )
    memory_limit: ByteSize = Field(
        default_factory=lambda: ByteSize(usable_memory() * 3 // 4),
        gt=0,
        description="The most memory for tensors, as in 8GiB. By default 3/4 of what is there.",
    )
    lease: float = Field(
        600, gt=0, le=10**7, description="Seconds for which a silent client keeps its tensors."
    )
