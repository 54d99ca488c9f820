"""Every setting. Each is also the environment variable TENSORSERVE_<NAME>.

The manual's tables are made from these descriptions. A default that is computed is put in words
at the description's end, after "Default:".
"""

import difflib
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    Field,
    FilePath,
    SecretStr,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from tensorserve.kernels.arrays import MAX_RANK
from tensorserve.kernels.errors import InvalidValueError
from tensorserve.kernels.runtime.config import MIB, RuntimeConfig, memory_share

PREFIX = "TENSORSERVE_"

_LOOSE_PREFIX = re.compile(r"TENSOR_?SERVE?R?_*(.+)")
_SERVICE_LINK = re.compile(r"(.*_)?(SERVICE_(HOST|PORT(_.+)?)|PORT_\d+_.+)|SERVICE_.+")
"""Kubernetes sets these beside any Service whose name starts with ours."""
_SECRET = re.compile(r"(.*_)?(KEYS?|TOKEN|SECRET|PASSWORD)(_FILE)?")
_NEAR = 0.75


def _split(text: Any) -> Any:
    return text.lower().replace(",", " ").split() if isinstance(text, str) else text


def _origin(text: str) -> str:
    """As a browser writes it: with no final slash, and no port where that is the scheme's own."""
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*?#]+/?", text):
        raise ValueError(f"{text!r} is neither * nor an origin such as https://example.com")
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", text.removesuffix("/"))


def _host(text: str) -> str:
    if not re.fullmatch(r"\*|(\*\.)?[\w.-]+|\[[0-9a-f:.]+\]", text):
        raise ValueError(f"{text!r} is not a name or address with no port, *.DOMAIN or *")
    return text


_CommaSeparated = BeforeValidator(_split)
Origins = Annotated[tuple[Annotated[str, AfterValidator(_origin)], ...], NoDecode, _CommaSeparated]
Hosts = Annotated[tuple[Annotated[str, AfterValidator(_host)], ...], NoDecode, _CommaSeparated]


class ServerConfig(BaseModel):
    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(8000, ge=0, le=65535, description="The port for HTTP.")
    grpc_port: int | None = Field(None, ge=1, le=65535, description="Serve gRPC too, on this port.")
    root_path: str = Field(
        "", pattern=r"^(/[\w.~-]+)*$", description="The prefix under which a proxy serves it."
    )
    workers: int = Field(
        1, ge=1, description="Server processes, each with its own copy of the models."
    )
    model_repository: Path | None = Field(None, description="A folder of models.")
    wait_for_models: bool = Field(
        False, description="Stay unready until that folder exists and holds models."
    )
    model_load_timeout: float = Field(
        600, gt=0, description="Seconds in which a model must load and warm up."
    )
    drain_delay: float = Field(
        0, ge=0, description="Seconds after SIGTERM to stay unready but still accept requests."
    )
    drain_timeout: float = Field(
        25, ge=0, description="Seconds to finish accepted work after that."
    )
    keep_alive_timeout: int = Field(
        620,
        ge=1,
        description="Seconds that an idle connection is kept, also before its first request.",
    )
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        "info", description="`debug`, `info`, `warning` or `error`."
    )
    log_json: bool = Field(False, description="Log one JSON object a line.")
    access_log: bool = Field(False, description="Log every request.")
    otel: bool = Field(
        False, description="Export traces as the `OTEL_*` variables say. Needs the extra `otel`."
    )

    @field_validator("port", "grpc_port", mode="before")
    @classmethod
    def _ignore_service_link(cls, port: Any, info: ValidationInfo) -> Any:
        # Kubernetes sets TENSORSERVE_PORT=tcp://... beside any Service named tensorserve.
        default = cls.model_fields[str(info.field_name)].default
        return default if str(port).startswith("tcp://") else port

    @field_validator("root_path", mode="before")
    @classmethod
    def _with_a_leading_slash_only(cls, path: Any) -> Any:
        return f"/{path.strip('/')}".removesuffix("/") if isinstance(path, str) else path


class AccessConfig(BaseModel):
    api_key: SecretStr | None = Field(
        None, description="Guards all but health, the page, `/docs` and their static files."
    )
    model_control: bool = Field(False, description="Allow the load and unload routes.")
    cors_origins: Origins = Field(
        (),
        description="Other origins whose pages may call the server, with commas between; or `*`.",
    )
    allowed_hosts: Hosts = Field(
        (),
        description="Values of `Host` that are answered, without ports; `*.DOMAIN` and `*` work "
        "too, and loopback names always do. Default: only those when bound to loopback, else any.",
    )
    tls_cert_file: FilePath | None = Field(
        None, description="A certificate chain in PEM. HTTP and gRPC then speak only TLS."
    )
    tls_key_file: FilePath | None = Field(None, description="Its private key, unencrypted.")


class LimitConfig(BaseModel):
    max_requests: int = Field(
        128, ge=1, description="Requests that a worker is receiving, queueing or computing."
    )
    max_long_requests: int = Field(
        16,
        ge=1,
        description="Those of them that are streams, or known to take over 1e10 operations.",
    )
    max_bytes_in_flight: ByteSize = Field(
        default_factory=lambda: memory_share(0.6),
        gt=0,
        description="All requests' bodies, working memory and results. "
        "Default: 60% of the memory limit, divided among the workers.",
    )
    max_body_bytes: ByteSize = Field(
        ByteSize(1024 * MIB), gt=0, description="A request's body, or a gRPC message."
    )
    max_inflated_bytes: ByteSize = Field(
        ByteSize(512 * MIB),
        gt=0,
        description="What gzip, deflate, `.npz` or an audio file expands to.",
    )
    max_json_bytes: ByteSize = Field(
        ByteSize(64 * MIB),
        gt=0,
        description="JSON, each way. Reading and writing it holds up the whole worker.",
    )
    max_nesting: int = Field(72, ge=4, le=200, description="Depth of JSON.")
    max_rank: int = Field(32, ge=1, le=MAX_RANK, description="Axes of a tensor.")
    max_work: float = Field(
        1e14, gt=0, description="Estimated operations for a request, or for one chunk of a stream."
    )
    request_timeout: float = Field(
        900, gt=0, description="Seconds to wait and compute, for a request or one chunk."
    )
    transfer_timeout: float = Field(
        30,
        gt=0,
        description="Seconds that a request's headers may take, and that a body or a response may "
        "stall or lag behind the next setting.",
    )
    min_transfer_rate: ByteSize = Field(ByteSize(16 * 1024), gt=0, description="Bytes a second.")


class RuntimeSettings(BaseSettings, RuntimeConfig):
    """The settings that the Python functions honour too."""

    model_config = SettingsConfigDict(
        env_prefix=PREFIX, env_ignore_empty=True, hide_input_in_errors=True
    )


class Settings(RuntimeSettings, ServerConfig, AccessConfig, LimitConfig):
    def __init__(self, **values: Any) -> None:
        check_environment(os.environ, [name.upper() for name in Settings.model_fields])
        super().__init__(**values)
        self._check_together()

    @model_validator(mode="after")
    def _share_among_workers(self) -> Self:
        if "threads" not in self.model_fields_set:
            self.threads = max(1, self.threads // self.workers)
        if "max_bytes_in_flight" not in self.model_fields_set:
            self.max_bytes_in_flight = ByteSize(self.max_bytes_in_flight // self.workers)
        return self

    def _check_together(self) -> None:
        if self.api_key is not None and not self.api_key.get_secret_value().strip():
            raise _blank_key()
        if (self.tls_cert_file is None) != (self.tls_key_file is None):
            raise InvalidValueError(f"set both {PREFIX}TLS_CERT_FILE and {PREFIX}TLS_KEY_FILE")
        root = self.model_repository
        if root and not root.is_dir() and not self.wait_for_models:
            raise InvalidValueError(f"{PREFIX}MODEL_REPOSITORY: there is no folder {root}")


def _blank_key() -> InvalidValueError:
    return InvalidValueError(
        f"{PREFIX}API_KEY is blank; give it a key, or unset it to serve without one"
    )


def check_environment(variables: Mapping[str, str], names: Collection[str]) -> None:
    """A misspelt setting would leave its default in force without a word, such as no API key."""
    for variable, value in variables.items():
        spelt = variable.upper()
        if spelt == f"{PREFIX}API_KEY" and not value:
            raise _blank_key()
        match = _LOOSE_PREFIX.fullmatch(spelt.strip().replace("-", "_"))
        if not match or (spelt.startswith(PREFIX) and spelt.removeprefix(PREFIX) in names):
            continue
        if _SERVICE_LINK.fullmatch(match[1]) or value.startswith(("tcp://", "udp://")):
            continue
        near = difflib.get_close_matches(match[1], names, 1, _NEAR)
        for name in near or ["API_KEY"] * bool(_SECRET.fullmatch(match[1])):
            raise InvalidValueError(
                f"{variable!r} is not a setting; did you mean {PREFIX}{name}? Rename or unset it"
            )
