"""What every call passes through: its id, the API key, its status and the log."""

import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import grpc
from grpc.aio import ServicerContext

from tensorserve.access import authorize, request_id
from tensorserve.dataplane.inference import Inference
from tensorserve.dataplane.plane import DataPlane
from tensorserve.errors import Failure, describe_failure, release_frames
from tensorserve.protocol.codec import INVALID_STATUS

T = TypeVar("T")

_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    408: grpc.StatusCode.DEADLINE_EXCEEDED,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    499: grpc.StatusCode.CANCELLED,
    500: grpc.StatusCode.INTERNAL,
    503: grpc.StatusCode.UNAVAILABLE,
    504: grpc.StatusCode.DEADLINE_EXCEEDED,
}
_MOST_DETAIL = 1500
"""Characters. The status travels in a header, of which clients accept 8 KiB."""


class Rpc:
    """One call, or one message of a stream."""

    inference: Inference | None = None

    def __init__(self, plane: DataPlane, method: str, context: ServicerContext) -> None:
        self.plane, self.method, self.context = plane, method, context
        self._metadata = dict(context.invocation_metadata() or ())
        self.request_id = request_id(
            self._metadata.get("x-request-id", "").encode(errors="replace")
        )
        self._start = time.monotonic()

    def authorize(self) -> None:
        if key := self.plane.settings.api_key:
            authorize(self._metadata.get("authorization", "").encode(errors="replace"), key)

    def begin(self, model_name: str = "") -> Inference:
        self.inference = Inference(self.plane, self.request_id, model_name, INVALID_STATUS)
        if (seconds := self.context.time_remaining()) is not None:
            self.inference.shorten_deadline(seconds)
        return self.inference

    def fail(self, error: Exception) -> Failure:
        failure = describe_failure(error, self.request_id, INVALID_STATUS)
        if not (self.inference and self.inference.failure):
            self.plane.record_failure(failure, error, self.request_id)
        self.log(failure)
        release_frames(error)
        return failure

    def log(self, failure: Failure | None = None) -> None:
        if self.plane.settings.access_log:
            status = failure.status if failure else 200
            fields = {"request_id": self.request_id, "method": "gRPC", "path": self.method}
            model = self.inference.model if self.inference else None
            self.plane.log_access({**fields, "status": status}, self._start, model, failure)


def guarded(
    plane: DataPlane, method: str, handle: Callable[[Rpc, Any], Awaitable[T]], public: bool = False
) -> Callable[[Any, ServicerContext], Awaitable[T]]:
    async def call(request: Any, context: ServicerContext) -> T:
        rpc = Rpc(plane, method, context)
        try:
            if not public:
                rpc.authorize()
            response = await handle(rpc, request)
        except Exception as error:
            failure = rpc.fail(error)
        else:
            rpc.log()
            return response
        await context.abort(_CODES[failure.status], failure.message[:_MOST_DETAIL])
        raise AssertionError("abort always raises")

    return call
