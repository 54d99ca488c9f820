"""The routes of /v1."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import Annotated

from fastapi import Body
from pydantic import BaseModel, Field
from starlette.types import Scope

from tensorserve.dataplane.inference import Inference
from tensorserve.http.exchange import CurrentExchange, Exchange
from tensorserve.http.generate_codecs import V1GenerateCodec
from tensorserve.http.json_route import json_router
from tensorserve.http.tensor_route import tensor_route
from tensorserve.http.v1_codec import V1Codec
from tensorserve.kernels.contraction.explanation import (
    EinsumPlan,
    PlanParameters,
    explain,
)
from tensorserve.models.generation.declaration import GENERATE
from tensorserve.models.repository.catalog import BUILT_IN, Entry
from tensorserve.models.repository.served import ServedModel


def _task_codec(exchange: Exchange, inference: Inference, scope: Scope) -> V1Codec:
    generates = scope["path_params"]["task"] == GENERATE.name
    return (V1GenerateCodec if generates else V1Codec)(exchange, inference, scope)


MODEL_PATHS = "/v1/models/{name}", "/v1/models/{name}/versions/{version}"
TENSOR_ROUTES = [
    *(tensor_route(f"/v1/{name}", V1Codec, model) for name, model in BUILT_IN.items()),
    *(tensor_route(f"{path}/{{task}}", _task_codec) for path in MODEL_PATHS),
]
_PLAN_EXAMPLE = {"equation": "ab,bc,cd->ad", "shapes": [[64, 4], [4, 64], [64, 8]]}
_LISTING_PATIENCE_SECONDS = 20

router = json_router("v1")


class ListedModel(BaseModel):
    name: str
    versions: list[str]
    platform: str | None
    tasks: list[str]
    reason: str = Field(description="Why it, or one of its versions or tasks, is not served.")


class Listing(BaseModel):
    device: str
    device_reason: str
    models: list[ListedModel]


@router.post("/v1/einsum/plan", summary="Give a contraction's order and cost")
async def plan_einsum(
    exchange: CurrentExchange,
    parameters: Annotated[
        PlanParameters, Body(openapi_examples={"chain": {"value": _PLAN_EXAMPLE}})
    ],
) -> EinsumPlan:
    assert exchange.inference
    planning = partial(explain, parameters, exchange.plane.runtime)
    return await exchange.inference.compute(parameters.work, planning)


def _refusals(model: ServedModel | None) -> list[str]:
    return [f"it cannot {task}: {why}" for task, why in (model.refusals if model else {}).items()]


@router.get("/v1/models", summary="List the models and the device")
async def list_models(exchange: CurrentExchange) -> Listing:
    store, device = exchange.plane.store, exchange.plane.runtime.device
    if not store.started.is_set():
        with exchange.begin(), suppress(TimeoutError):
            await asyncio.wait_for(store.started.wait(), _LISTING_PATIENCE_SECONDS)
    entries = dict.fromkeys(sorted(store.held), Entry(reason="loading")) | store.catalog.entries
    models = [
        ListedModel(
            name=name,
            versions=list(entry.versions),
            platform=latest.platform if (latest := store.peek(name)) else None,
            tasks=list(latest.operations) if latest else [],
            reason=entry.reason or "; ".join([*entry.failed.values(), *_refusals(latest)]),
        )
        for name, entry in entries.items()
    ]
    return Listing(device=device.name, device_reason=device.reason, models=models)
