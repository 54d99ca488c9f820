"""Every setting. Each is also the environment variable TENSORSERVE_<NAME>."""

from typing import Any, Literal, Self

from pydantic import ByteSize, DirectoryPath, Field, SecretStr, field_validator, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from tensorserve.kernels.arrays import MAX_RANK
from tensorserve.kernels.runtime.config import MIB, RuntimeConfig, memory_share

PREFIX = "TENSORSERVE_"


class RuntimeSettings(BaseSettings, RuntimeConfig):
    """The settings that the Python functions honour too."""

    model_config = SettingsConfigDict(
        env_prefix=PREFIX, env_ignore_empty=True, hide_input_in_errors=True
    )


class Settings(RuntimeSettings):
    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(8000, ge=0, le=65535, description="The port to listen on.")
    model_repository: DirectoryPath | None = Field(None, description="A folder of models.")
    workers: int = Field(1, ge=1, description="Server processes.")
    api_key: SecretStr | None = Field(None, description="Required as `Authorization: Bearer`.")
    model_control: bool = Field(False, description="Allow the load and unload routes.")

    max_requests: int = Field(128, ge=1, description="Most requests in flight in a worker.")
    max_long_requests: int = Field(16, ge=1, description="Most of those that may be long ones.")
    max_bytes_in_flight: ByteSize = Field(
        default_factory=lambda: memory_share(0.6),
        gt=0,
        description="Most memory for requests in flight. Default: 60% of the memory limit, "
        "divided among the workers.",
    )
    max_body_bytes: ByteSize = Field(
        ByteSize(1024 * MIB), gt=0, description="Largest request body."
    )
    max_inflated_bytes: ByteSize = Field(
        ByteSize(512 * MIB),
        gt=0,
        description="Largest size to which gzip, deflate or npz may expand.",
    )
    max_json_bytes: ByteSize = Field(
        ByteSize(64 * MIB), gt=0, description="Largest JSON, each way."
    )
    max_nesting: int = Field(72, ge=4, le=200, description="Deepest nesting of JSON.")
    max_rank: int = Field(32, ge=1, le=MAX_RANK, description="Most axes of a tensor.")
    max_work: float = Field(
        1e14,
        gt=0,
        description="Most estimated floating-point operations for a request or a streamed chunk.",
    )
    request_timeout: float = Field(
        900, gt=0, description="Seconds to wait and compute, for a request or a streamed chunk."
    )
    transfer_timeout: float = Field(
        30,
        gt=0,
        description="Seconds that headers may take, or a body stall or lag behind the next.",
    )
    min_transfer_rate: ByteSize = Field(ByteSize(16 * 1024), gt=0, description="In bytes a second.")

    drain_delay: float = Field(
        0, ge=0, description="Seconds after SIGTERM to stay unready but still accept requests."
    )
    drain_timeout: float = Field(
        25, ge=0, description="Seconds to finish accepted work after that."
    )
    keep_alive_timeout: int = Field(
        620, ge=1, description="Seconds that an idle connection is kept."
    )

    log_level: Literal["debug", "info", "warning", "error"] = Field(
        "info", description="Least level logged."
    )
    log_json: bool = Field(False, description="Log one JSON object a line.")
    access_log: bool = Field(False, description="Log every request.")
    otel: bool = Field(
        False, description="Export traces as the `OTEL_*` variables say. Needs the extra `otel`."
    )

    @field_validator("port", mode="before")
    @classmethod
    def _ignore_service_link(cls, port: Any) -> Any:
        # Kubernetes sets TENSORSERVE_PORT=tcp://... beside any Service named tensorserve.
        return cls.model_fields["port"].default if str(port).startswith("tcp://") else port

    @model_validator(mode="after")
    def _share_among_workers(self) -> Self:
        if "threads" not in self.model_fields_set:
            self.threads = max(1, self.threads // self.workers)
        if "max_bytes_in_flight" not in self.model_fields_set:
            self.max_bytes_in_flight = ByteSize(self.max_bytes_in_flight // self.workers)
        return self
