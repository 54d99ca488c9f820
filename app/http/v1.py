"""The routes of /v1."""

import asyncio
import json
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.routing import Route

from tensorserve.codecs.json_document import plain
from tensorserve.http.body import receive_small_json
from tensorserve.http.exchange import SCOPE_KEY, Reply, route
from tensorserve.http.v1_codec import V1Inference
from tensorserve.kernels.contraction.explanation import PlanParameters, explain
from tensorserve.kernels.errors import NotFoundError, excerpt
from tensorserve.kernels.runtime import get_runtime
from tensorserve.models.repository.catalog import BUILT_IN
from tensorserve.models.repository.served import ServedModel


async def run_built_in(model: ServedModel, request: Request) -> Reply:
    return await V1Inference(request, model, model.default_operation).answer()


async def run_task(request: Request) -> Reply:
    path = request.path_params
    model = await request.scope[SCOPE_KEY].service.model(path["name"], path.get("version"))
    if path["task"] not in model.operations:
        raise NotFoundError(
            f"the model {excerpt(model.name)} cannot {excerpt(path['task'])}; "
            f"it can: {', '.join(model.operations)}"
        )
    return await V1Inference(request, model, model.operations[path["task"]]).answer()


async def plan_einsum(request: Request) -> Reply:
    parameters = PlanParameters.check(plain(await receive_small_json(request)))
    # Not orjson, which stops at 64 bits: the cost of an absurd contraction does not.
    return Reply([json.dumps(await asyncio.to_thread(explain, parameters)).encode()])


async def list_models(request: Request) -> Reply:
    service = request.scope[SCOPE_KEY].service
    await service.loaded.wait()
    models: list[dict[str, Any]] = []
    for name, entry in service.repository.served().items():
        latest = next(reversed(entry.versions.values()), None)
        models.append(
            {
                "name": name,
                "versions": list(entry.versions),
                "platform": latest.platform if latest else None,
                "tasks": list(latest.operations) if latest else [],
                "reason": entry.reason,
            }
        )
    device = get_runtime().device
    return Reply.json({"device": device.name, "device_reason": device.reason, "models": models})


ROUTES: list[Route] = [
    *(
        route("POST", f"/v1/{name}", partial(run_built_in, model))
        for name, model in BUILT_IN.items()
    ),
    route("POST", "/v1/models/{name}/{task}", run_task),
    route("POST", "/v1/models/{name}/versions/{version}/{task}", run_task),
    route("POST", "/v1/einsum/plan", plan_einsum),
    route("GET", "/v1/models", list_models),
]
