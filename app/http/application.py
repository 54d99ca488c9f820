"""The ASGI application."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

from fastapi import FastAPI
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.staticfiles import StaticFiles

from tensorserve.http import openapi, v1, v2
from tensorserve.http.exchange import SCOPE_KEY, Reply, route
from tensorserve.http.gateway import Gateway
from tensorserve.kernels.operation import Declaration
from tensorserve.models.decoding import step_model
from tensorserve.models.repository.catalog import BUILT_IN, VOICE
from tensorserve.models.waveflow.declarations import declarations
from tensorserve.models.waveflow.model import BUNDLED_VOICE, newest_version
from tensorserve.models.waveflow.storage import read_config
from tensorserve.service import Service
from tensorserve.settings import Settings

WEB = Path(__file__).parent.parent / "web"
_PAGE_POLICY = (
    "default-src 'self'; img-src 'self' data:; media-src 'self' blob:; frame-ancestors 'none'"
)

Hook = Callable[[Service], AbstractAsyncContextManager[object]]


async def page(request: Request) -> Reply:
    headers = {"content-security-policy": _PAGE_POLICY}
    return Reply([(WEB / "index.html").read_bytes()], "text/html; charset=utf-8", headers)


async def metrics(request: Request) -> Reply:
    service: Service = request.scope[SCOPE_KEY].service
    service.sample_metrics()
    return Reply([await asyncio.to_thread(service.metrics.render)], CONTENT_TYPE_PLAIN_0_0_4)


def _documented_operations() -> Iterator[tuple[str, str, Declaration[Any]]]:
    """Nothing here comes from the repository, since the document needs no API key."""
    for name, model in BUILT_IN.items():
        yield f"/v1/{name}", name, model.default_operation
    for task in declarations(read_config(newest_version(BUNDLED_VOICE))):
        yield f"/v1/models/{{name}}/{task.name}", VOICE, task
    yield "/v1/models/{name}/decode", "gru", step_model.DECODE


async def _leave_to_gateway(request: Request, error: Exception) -> NoReturn:
    raise error


def create_app(settings: Settings, hook: Hook = nullcontext, replicated: bool = False) -> FastAPI:
    """`hook` is entered for as long as the application runs."""
    service = Service(settings, replicated or settings.workers > 1)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        tasks = [asyncio.create_task(each) for each in (service.load(), service.keep_house())]
        async with hook(service):
            yield
        for task in tasks:
            task.cancel()

    # Routes are tried in order, so those that carry the load come first.
    routes = [*v2.INFER_ROUTES, *v1.ROUTES, *v2.ROUTES, route("GET", "/metrics", metrics)]
    app = FastAPIOffline(
        title="tensorserve",
        redoc_url=None,
        static_url="/docs-static",
        routes=[*routes, route("GET", "/", page)],
        lifespan=lifespan,
        exception_handlers={HTTPException: _leave_to_gateway},
        swagger_ui_parameters={"validatorUrl": None},
        telemetry={
            "tracing": settings.otel,
            "metrics": False,
            "logs": False,
            "auto_configure": settings.otel,
        },
    )
    app.mount("/static", StaticFiles(directory=WEB, follow_symlink=True))
    # Tracing names its spans in the router, so with it every request has to pass there.
    direct = [each for each in routes if each.methods == {"POST"} and not settings.otel]
    app.add_middleware(Gateway, service, direct)
    app.openapi = cache(lambda: openapi.document(_documented_operations(), routes))  # type: ignore[method-assign]
    return app
