"""gRPC's standard health service, which Kubernetes and load balancers ask."""

import asyncio
from collections.abc import AsyncIterator

import grpc
from grpc.aio import ServicerContext
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthServicer

from tensorserve.dataplane.plane import DataPlane

_WATCH_SECONDS = 0.2


class Health(HealthServicer):  # type: ignore[misc]
    def __init__(self, plane: DataPlane, service: str) -> None:
        self._plane, self._services = plane, {"", service}

    def _status(self, request: HealthCheckRequest) -> HealthCheckResponse:
        known = "NOT_SERVING" if self._plane.why_unready else "SERVING"
        return HealthCheckResponse(
            status=known if request.service in self._services else "SERVICE_UNKNOWN"
        )

    async def Check(
        self, request: HealthCheckRequest, context: ServicerContext
    ) -> HealthCheckResponse:
        if request.service not in self._services:
            await context.abort(grpc.StatusCode.NOT_FOUND, "there is no such service")
        return self._status(request)

    async def Watch(
        self, request: HealthCheckRequest, context: ServicerContext
    ) -> AsyncIterator[HealthCheckResponse]:
        told = None
        while True:
            if (status := self._status(request)) != told:
                yield (told := status)
            await asyncio.sleep(_WATCH_SECONDS)
