"""The protocol's messages, with Triton's extensions.

They check requests, type the replies and make the OpenAPI document. gRPC's messages have the same
names and fields.
"""

from typing import Annotated, Any, Literal, NotRequired

from pydantic import BaseModel, ConfigDict, Field, WithJsonSchema
from typing_extensions import TypedDict

from tensorserve.codecs.protocol_tensors import DTYPES

Datatype = Annotated[str, WithJsonSchema({"enum": list(DTYPES)})]
Data = Annotated[
    Any, Field(description='Flat or nested values. "NaN", "Infinity" and "-Infinity" are strings.')
]
Sizes = Annotated[
    Any, WithJsonSchema({"type": "array", "items": {"type": "integer", "minimum": 0}})
]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")


class InputParameters(_Strict):
    binary_data_size: int | None = Field(None, description="Replaces `data`.")


class RequestInput(_Strict):
    name: str
    datatype: Datatype
    shape: Sizes
    parameters: InputParameters | None = None
    data: Data = None


class OutputParameters(_Strict):
    binary_data: bool | None = None
    classification: int | None = Field(
        None, ge=0, description="Give this many of the highest as `value:index:label`."
    )


class RequestOutput(_Strict):
    name: str
    parameters: OutputParameters | None = None


class RequestParameters(_Strict):
    """The operation's own parameters stand beside these."""

    binary_data_output: bool | None = None
    timeout: int | None = Field(None, lt=2**64, description="The deadline, in microseconds.")
    priority: int | None = Field(None, ge=0, description="1 is the highest; 0 is the default.")


class InferRequest(_Strict):
    model_config = ConfigDict(extra="forbid")

    id: str | None = None
    model_name: str | None = Field(None, description="Ignored.")
    model_version: str | int | None = Field(None, description="Ignored.")
    parameters: RequestParameters | None = None
    inputs: list[RequestInput]
    outputs: list[RequestOutput] | None = None


class ResponseOutput(TypedDict):
    name: str
    datatype: Datatype
    shape: tuple[int, ...]
    parameters: NotRequired[dict[str, int]]
    data: NotRequired[Data]


class InferResponse(TypedDict):
    model_name: str
    model_version: str
    id: NotRequired[str]
    parameters: NotRequired[dict[str, int]]
    outputs: list[ResponseOutput]


class ServerMetadata(BaseModel):
    name: str
    version: str
    extensions: list[str]


class TensorMetadata(BaseModel):
    name: str
    datatype: Datatype
    shape: list[int] = Field(description="-1 is a variable dimension.")


class ModelMetadata(BaseModel):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


class Duration(BaseModel):
    count: int = 0
    ns: int = 0


class InferStatistics(BaseModel):
    success: Duration
    fail: Duration
    queue: Duration
    compute_input: Duration
    compute_infer: Duration
    compute_output: Duration
    cache_hit: Duration = Duration()
    cache_miss: Duration = Duration()


class BatchStatistics(BaseModel):
    batch_size: int
    compute_input: Duration
    compute_infer: Duration
    compute_output: Duration


class ModelStatistics(BaseModel):
    name: str
    version: str
    last_inference: int = Field(description="In milliseconds since 1970.")
    inference_count: int = Field(description="Rows.")
    execution_count: int = Field(description="Runs.")
    inference_stats: InferStatistics
    batch_stats: list[BatchStatistics]


class Statistics(BaseModel):
    model_stats: list[ModelStatistics]


class IndexRequest(BaseModel):
    ready: bool | None = Field(None, description="List only what is being served.")


class IndexEntry(BaseModel):
    name: str
    version: str = ""
    state: Literal["READY", "LOADING", "UNAVAILABLE"]
    reason: str = ""


class ControlRequest(BaseModel):
    parameters: dict[str, Any] | None = None
