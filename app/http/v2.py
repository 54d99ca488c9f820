"""The routes of the Open Inference Protocol, with Triton's extensions."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, TypeVar

from fastapi import Depends
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message
from pydantic import BaseModel, ConfigDict
from starlette.requests import Request
from starlette.responses import JSONResponse

from tensorserve.http.exchange import CurrentExchange
from tensorserve.http.generate_codecs import TritonGenerateCodec
from tensorserve.http.json_route import json_router
from tensorserve.http.tensor_route import tensor_route
from tensorserve.http.v2_codec import V2Codec
from tensorserve.models.repository.served import ServedModel
from tensorserve.protocol import management, schema

Handler = TypeVar("Handler", bound=Callable[..., Any])

MODEL_PATHS = "/v2/models/{name}", "/v2/models/{name}/versions/{version}"
TENSOR_ROUTES = [tensor_route(f"{path}/infer", V2Codec) for path in MODEL_PATHS]

router = json_router("v2")
# Their requests are long, so they need not be among the routes that are tried first.
router.routes += [
    tensor_route(f"{path}/{name}", partial(TritonGenerateCodec, streams=streams))
    for path in MODEL_PATHS
    for name, streams in {"generate": False, "generate_stream": True}.items()
]


class Live(BaseModel):
    live: bool


class Ready(BaseModel):
    ready: bool


class ModelReady(Ready):
    name: str


class Configuration(BaseModel):
    """Triton's ModelConfig, with every field that is in effect."""

    model_config = ConfigDict(extra="allow")

    name: str
    platform: str
    max_batch_size: int
    input: list[dict[str, Any]]
    output: list[dict[str, Any]]


class Done(BaseModel):
    pass


async def _named_model(exchange: CurrentExchange, request: Request) -> ServedModel:
    name, version = request.path_params["name"], request.path_params.get("version")
    return await management.find_model(exchange.plane, exchange.begin(name), name, version)


NamedModel = Annotated[ServedModel, Depends(_named_model)]


def _model_route(suffix: str, summary: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        for path in MODEL_PATHS:
            router.get(path + suffix, summary=summary)(handler)
        return handler

    return register


@router.get("/v2/health/live", summary="Whether the server answers")
async def live() -> Live:
    return Live(live=True)


@router.get("/v2/health/ready", summary="Whether it wants requests", response_model=Ready)
async def ready(exchange: CurrentExchange) -> Ready | JSONResponse:
    if cause := exchange.plane.why_unready:
        refusal = {"ready": False, "error": f"not ready: {cause}", "field": None}
        return JSONResponse(refusal, 503, {"retry-after": "1"})
    return Ready(ready=True)


@router.get("/v2", summary="The server's version and extensions")
async def server_metadata() -> schema.ServerMetadata:
    return management.SERVER


@router.get("/v2/models/stats", summary="Every model's statistics")
async def all_statistics(exchange: CurrentExchange) -> schema.Statistics:
    return await management.statistics(exchange.plane)


@_model_route("", "A model's versions, inputs and outputs")
async def model_metadata(exchange: CurrentExchange, model: NamedModel) -> schema.ModelMetadata:
    return management.model_metadata(exchange.plane, model)


@_model_route("/ready", "Whether a model is being served")
async def model_ready(exchange: CurrentExchange, request: Request) -> ModelReady:
    path = request.path_params
    model = management.ready_model(exchange.plane, path["name"], path.get("version"))
    return ModelReady(name=model.name, ready=True)


@_model_route("/config", "A model's configuration")
async def model_config(model: NamedModel) -> Configuration:
    return Configuration(**_as_json(model.config))


@_model_route("/stats", "A model's statistics")
async def statistics(
    exchange: CurrentExchange, request: Request, model: NamedModel
) -> schema.Statistics:
    return await management.statistics(
        exchange.plane, model.name, request.path_params.get("version")
    )


@router.post("/v2/repository/index", summary="Every model and its state")
async def index(
    exchange: CurrentExchange, body: schema.IndexRequest | None = None
) -> list[schema.IndexEntry]:
    return management.index(exchange.plane, bool(body and body.ready))


@router.post("/v2/repository/models/{name}/load", summary="Load or reload a model")
async def load(
    exchange: CurrentExchange, name: str, body: schema.ControlRequest | None = None
) -> Done:
    await management.control(exchange.plane, (body and body.parameters) or {}).load(name)
    return Done()


@router.post("/v2/repository/models/{name}/unload", summary="Stop serving a model")
async def unload(
    exchange: CurrentExchange, name: str, body: schema.ControlRequest | None = None
) -> Done:
    await management.control(exchange.plane, (body and body.parameters) or {}).unload(name)
    return Done()


def _as_json(message: Message) -> dict[str, Any]:
    """As Triton writes it: with defaults, and 64-bit integers as numbers. protobuf quotes those."""

    def convert(field: Any, value: Any) -> Any:
        if field.type == FieldDescriptor.TYPE_ENUM:
            return field.enum_type.values_by_number[value].name
        return _as_json(value) if field.message_type else value

    document: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.message_type and field.message_type.GetOptions().map_entry:
            kind = field.message_type.fields_by_name["value"]
            document[field.name] = {str(key): convert(kind, each) for key, each in value.items()}
        elif field.is_repeated:
            document[field.name] = [convert(field, each) for each in value]
        elif not field.has_presence or message.HasField(field.name):
            document[field.name] = convert(field, value)
    return document
