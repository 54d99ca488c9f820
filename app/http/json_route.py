"""FastAPI's routes, with their bodies read under the server's limits."""

from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import APIRouter
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.asyncexitstack import AsyncExitStackMiddleware
from fastapi.routing import APIRoute
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message

from tensorserve.errors import UnreadableError
from tensorserve.http.body import receive_body
from tensorserve.http.exchange import JSON, SCOPE_KEY, Exchange
from tensorserve.kernels.errors import TensorserveError
from tensorserve.kernels.parameters import explain_error

_MAX_BYTES = 2**19


class Error(BaseModel):
    error: str = Field(description="What is wrong, and how to mend it.")
    field: str | None = None


ERRORS: dict[int | str, dict[str, Any]] = {
    status: {"description": text, "model": Error}
    for status, text in {
        400: "Unreadable body; any invalid request on /v2",
        401: "No or wrong API key",
        403: "The route is switched off, or the page or host is not allowed",
        404: "No such model",
        408: "The upload was too slow",
        413: "Over a limit; the message names the setting",
        422: "An invalid value on /v1",
        500: "A fault of the server, a model or a device",
        503: "Full, loading or draining",
        504: "The deadline passed",
    }.items()
}


class _JsonRoute(APIRoute):
    """Clients label these bodies in any way or not at all, so the label is not looked at."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.app = AsyncExitStackMiddleware(self.app)

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_within_limits(request: Request) -> Response:
            if request.method != "POST":
                return await handle(request)
            exchange: Exchange = request.scope[SCOPE_KEY]
            with exchange.begin() as inference:
                body = await receive_body(exchange, inference, request.receive, all_json=True)
                if len(body) > _MAX_BYTES:
                    raise UnreadableError(f"this route takes at most {_MAX_BYTES} bytes")

                async def receive() -> Message:
                    return {"type": "http.request", "body": bytes(body)}

                scope = {**request.scope, "headers": [(b"content-type", JSON.encode())]}
                try:
                    return await handle(Request(scope, receive))
                except RequestValidationError as failure:
                    raise self._explain(failure.errors()[0]) from None
                except HTTPException as failure:
                    raise UnreadableError("the body is not valid JSON") from failure

        return handle_within_limits

    def _explain(self, error: Any) -> TensorserveError:
        if error["type"] == "json_invalid":
            return UnreadableError(f"the body is not valid JSON ({error['ctx']['error']})")
        if len(error["loc"]) == 1 and error["type"] != "value_error":
            return UnreadableError("the body must be one JSON object")
        assert self.body_field
        known = getattr(self.body_field.field_info.annotation, "model_fields", ())
        return explain_error(error | {"loc": error["loc"][1:]}, known)


def json_router(tag: str) -> APIRouter:
    return APIRouter(route_class=_JsonRoute, tags=[tag], responses=ERRORS)
