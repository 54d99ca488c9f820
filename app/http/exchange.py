"""What the middleware and the routes know of one request while it is being answered."""

from typing import Annotated

from fastapi import Depends
from starlette.requests import Request

from tensorserve.dataplane.inference import Inference
from tensorserve.dataplane.plane import DataPlane
from tensorserve.errors import Failure
from tensorserve.protocol.codec import INVALID_STATUS

SCOPE_KEY = "tensorserve"
JSON = "application/json"


class Exchange:
    inference: Inference | None = None
    failure: Failure | None = None
    status = 0
    """0 until the response has begun."""

    def __init__(
        self, plane: DataPlane, path: str, headers: dict[bytes, bytes], request_id: str
    ) -> None:
        """`path` is without the prefix that a proxy may serve it under."""
        self.plane, self.path, self.headers, self.request_id = plane, path, headers, request_id

    @property
    def invalid_status(self) -> int:
        return INVALID_STATUS if self.path.startswith("/v2") else 422

    def header(self, name: bytes) -> str:
        return self.headers.get(name, b"").decode("latin-1")

    def begin(self, model_name: str = "") -> Inference:
        self.inference = Inference(self.plane, self.request_id, model_name, self.invalid_status)
        return self.inference


async def _exchange(request: Request) -> Exchange:
    exchange: Exchange = request.scope[SCOPE_KEY]
    return exchange


CurrentExchange = Annotated[Exchange, Depends(_exchange)]
