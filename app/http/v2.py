"""The routes of the Open Inference Protocol, with Triton's extensions."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from importlib.metadata import version
from typing import Any

from starlette.requests import Request
from starlette.routing import Route

from tensorserve.codecs.protocol_tensors import DATATYPES
from tensorserve.errors import BusyError, SwitchedOffError
from tensorserve.http.body import receive_small_json
from tensorserve.http.exchange import SCOPE_KEY, Reply, route
from tensorserve.http.v2_codec import V2Inference
from tensorserve.kernels.arrays import FLOAT32
from tensorserve.kernels.errors import InvalidValueError, excerpt
from tensorserve.kernels.operation import TensorSpec
from tensorserve.models.repository.catalog import Repository
from tensorserve.models.repository.served import ServedModel
from tensorserve.service import Service

_EXTENSIONS = [
    "binary_tensor_data",
    "model_configuration",
    "model_repository",
    "parameters",
    "statistics",
]


def _service(request: Request) -> Service:
    service: Service = request.scope[SCOPE_KEY].service
    return service


async def _model(request: Request) -> ServedModel:
    path = request.path_params
    return await _service(request).model(path["name"], path.get("version"))


async def infer(request: Request) -> Reply:
    return await V2Inference(request, await _model(request)).answer()


async def live(request: Request) -> Reply:
    return Reply.json({"live": True})


async def ready(request: Request) -> Reply:
    service = _service(request)
    if service.ready:
        return Reply.json({"ready": True})
    cause = (
        "draining"
        if service.draining
        else "a model failed to load"
        if service.loaded.is_set()
        else "loading"
    )
    reply = Reply.json({"ready": False, "error": f"not ready: {cause}", "field": None}, 503)
    reply.headers["retry-after"] = "1"
    return reply


async def server_metadata(request: Request) -> Reply:
    return Reply.json(
        {"name": "tensorserve", "version": version("tensorserve"), "extensions": _EXTENSIONS}
    )


async def model_ready(request: Request) -> Reply:
    service = _service(request)
    if service.draining or not service.loaded.is_set():
        raise BusyError("the server is loading or draining")
    return Reply.json({"name": (await _model(request)).name, "ready": True})


def _signature(model: ServedModel) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    def describe(spec: TensorSpec) -> dict[str, Any]:
        # Metadata has room for one datatype, and the built-in operations take several.
        dtype = spec.dtype if spec.dtype is not None and not spec.any_float else FLOAT32
        return {"name": spec.name, "datatype": DATATYPES[dtype], "shape": list(spec.shape)}

    operation = model.default_operation
    reported = [{"name": name, "datatype": "INT64", "shape": [1]} for name in operation.reports]
    return list(map(describe, operation.named_inputs.values())), [
        *map(describe, operation.outputs),
        *reported,
    ]


async def model_metadata(request: Request) -> Reply:
    model = await _model(request)
    inputs, outputs = _signature(model)
    versions = list(_service(request).repository.served()[model.name].versions)
    return Reply.json(
        {
            "name": model.name,
            "versions": versions,
            "platform": model.platform,
            "inputs": inputs,
            "outputs": outputs,
        }
    )


async def model_config(request: Request) -> Reply:
    model = await _model(request)
    specs = model.default_operation.named_inputs
    inputs, outputs = (
        [
            {
                "name": tensor["name"],
                "data_type": "TYPE_" + tensor["datatype"].replace("BYTES", "STRING"),
                "dims": tensor["shape"][bool(model.max_batch_size) :],
            }
            for tensor in tensors
        ]
        for tensors in _signature(model)
    )
    config = {
        "name": model.name,
        "platform": model.platform,
        "backend": "onnxruntime",
        "max_batch_size": model.max_batch_size,
        "input": [tensor | {"optional": not specs[tensor["name"]].required} for tensor in inputs],
        "output": outputs,
    }
    return Reply.json(config | ({"dynamic_batching": {}} if model.max_batch_size else {}))


async def statistics(request: Request) -> Reply:
    service, path = _service(request), request.path_params
    if "name" in path:
        await _model(request)
    found = []
    for name, entry in service.repository.served().items():
        for number in entry.versions:
            if path.get("name", name) != name or path.get("version", number) != number:
                continue
            totals = service.metrics.totals[name, number]
            counted_as = {
                "success": "success",
                "fail": "fail",
                "queue": "success",
                "compute_infer": "success",
            }
            found.append(
                {
                    "name": name,
                    "version": number,
                    "last_inference": totals["last_inference"],
                    "inference_count": totals["rows"],
                    "execution_count": max(0, totals["success"] - totals["shared_runs"]),
                    "inference_stats": {
                        part: {"count": totals[count], "ns": totals[f"{part}_ns"]}
                        for part, count in counted_as.items()
                    },
                }
            )
    return Reply.json({"model_stats": found})


async def index(request: Request) -> Reply:
    only_ready = (await receive_small_json(request)).get("ready")
    rows = []
    for name, entry in _service(request).repository.index().items():
        rows += [
            {"name": name, "version": number, "state": "READY", "reason": ""}
            for number in entry.versions
        ]
        if not entry.versions and not only_ready:
            rows.append(
                {"name": name, "version": "", "state": "UNAVAILABLE", "reason": entry.reason}
            )
    return Reply.json(rows)


async def control(change: Callable[[Repository, str], None], request: Request) -> Reply:
    service = _service(request)
    if service.replicated:
        raise SwitchedOffError(
            "with several workers or replicas, a load or unload would reach only one; "
            "change the repository and restart the servers in turn"
        )
    if not service.settings.model_control:
        raise SwitchedOffError("loading and unloading are off; set TENSORSERVE_MODEL_CONTROL=true")
    parameters = (await receive_small_json(request)).get("parameters") or {}
    if not isinstance(parameters, dict):
        raise InvalidValueError("`parameters` must be an object", "parameters")
    for name in parameters.keys() - {"unload_dependents"}:
        raise InvalidValueError(
            f"the parameter {excerpt(name)} is not supported; models come only from the repository"
        )
    await service.loaded.wait()
    await asyncio.to_thread(change, service.repository, request.path_params["name"])
    return Reply.json({})


def _model_routes(
    method: str, suffix: str, handler: Callable[[Request], Awaitable[Reply]]
) -> list[Route]:
    return [
        route(method, f"/v2/models/{{name}}{part}{suffix}", handler)
        for part in ("", "/versions/{version}")
    ]


INFER_ROUTES = _model_routes("POST", "/infer", infer)
ROUTES = [
    route("GET", "/v2/health/live", live),
    route("GET", "/v2/health/ready", ready),
    route("GET", "/v2", server_metadata),
    route("GET", "/v2/models/stats", statistics),
    *_model_routes("GET", "", model_metadata),
    *_model_routes("GET", "/ready", model_ready),
    *_model_routes("GET", "/config", model_config),
    *_model_routes("GET", "/stats", statistics),
    route("POST", "/v2/repository/index", index),
    route("POST", "/v2/repository/models/{name}/load", partial(control, Repository.load)),
    route("POST", "/v2/repository/models/{name}/unload", partial(control, Repository.unload)),
]
