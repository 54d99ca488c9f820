"""The calls that carry no tensors. Each gives the fields of its response."""

from collections.abc import Awaitable, Callable
from typing import Any

from tensorserve.errors import BusyError
from tensorserve.grpc.calls import Rpc
from tensorserve.kernels.errors import NotFoundError
from tensorserve.models.repository.served import ServedModel
from tensorserve.protocol import management

Fields = dict[str, Any]


async def _model(rpc: Rpc, request: Any) -> ServedModel:
    name, version = request.name, request.version or None
    return await management.find_model(rpc.plane, rpc.begin(name), name, version)


async def _server_live(rpc: Rpc, request: Any) -> Fields:
    return {"live": True}


async def _server_ready(rpc: Rpc, request: Any) -> Fields:
    return {"ready": not rpc.plane.why_unready}


async def _model_ready(rpc: Rpc, request: Any) -> Fields:
    try:
        management.ready_model(rpc.plane, request.name, request.version or None)
    except (BusyError, NotFoundError):
        return {"ready": False}
    return {"ready": True}


async def _server_metadata(rpc: Rpc, request: Any) -> Fields:
    return management.SERVER.model_dump()


async def _model_metadata(rpc: Rpc, request: Any) -> Fields:
    return management.model_metadata(rpc.plane, await _model(rpc, request)).model_dump()


async def _model_config(rpc: Rpc, request: Any) -> Fields:
    return {"config": (await _model(rpc, request)).config}


async def _model_statistics(rpc: Rpc, request: Any) -> Fields:
    name = (await _model(rpc, request)).name if request.name else None
    return (await management.statistics(rpc.plane, name, request.version or None)).model_dump()


async def _index(rpc: Rpc, request: Any) -> Fields:
    return {"models": [each.model_dump() for each in management.index(rpc.plane, request.ready)]}


async def _load(rpc: Rpc, request: Any) -> Fields:
    with rpc.begin():
        await management.control(rpc.plane, request.parameters).load(request.model_name)
    return {}


async def _unload(rpc: Rpc, request: Any) -> Fields:
    with rpc.begin():
        await management.control(rpc.plane, request.parameters).unload(request.model_name)
    return {}


PUBLIC = {"ServerLive", "ServerReady"}
CALLS: dict[str, Callable[[Rpc, Any], Awaitable[Fields]]] = {
    "ServerLive": _server_live,
    "ServerReady": _server_ready,
    "ModelReady": _model_ready,
    "ServerMetadata": _server_metadata,
    "ModelMetadata": _model_metadata,
    "ModelConfig": _model_config,
    "ModelStatistics": _model_statistics,
    "RepositoryIndex": _index,
    "RepositoryModelLoad": _load,
    "RepositoryModelUnload": _unload,
}
