"""The ASGI application: one stack of middleware over one router."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from functools import cache

from fastapi import FastAPI
from fastapi_offline import FastAPIOffline
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Lifespan

from tensorserve.dataplane.plane import DataPlane
from tensorserve.http import guards, openapi, pages, v1, v2
from tensorserve.http.failures import ErrorReplies
from tensorserve.http.middleware import AccessLog, Exchanges, PathPrefix
from tensorserve.kernels.errors import ModelError
from tensorserve.kernels.runtime import Runtime
from tensorserve.settings import Settings

_EXPOSED_HEADERS = [
    "Inference-Header-Content-Length",
    "Retry-After",
    "Server-Timing",
    "Tensorserve-Seed",
    "X-Request-Id",
]


def _middleware(plane: DataPlane) -> Iterator[Middleware]:
    """The outermost first."""
    settings = plane.settings
    if settings.root_path:
        yield Middleware(PathPrefix, settings.root_path)
    yield Middleware(Exchanges, plane)
    if settings.access_log:
        yield Middleware(AccessLog)
    if settings.cors_origins:
        yield Middleware(
            CORSMiddleware,
            allow_origins=settings.cors_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=_EXPOSED_HEADERS,
        )
    yield Middleware(ErrorReplies)
    if settings.allowed_hosts or guards.is_loopback(settings.host):
        yield Middleware(guards.KnownHost, settings.allowed_hosts)
    yield Middleware(guards.OwnOrigin, settings.cors_origins)
    if settings.api_key:
        yield Middleware(guards.ApiKey, settings.api_key)


def _stack(router: ASGIApp, plane: DataPlane) -> ASGIApp:
    for layer, arguments, options in reversed(list(_middleware(plane))):
        router = layer(router, *arguments, **options)
    return router


def application(plane: DataPlane, lifespan: Lifespan[FastAPI] | None = None) -> FastAPI:
    """HTTP for a data plane that someone else runs."""
    otel = plane.settings.otel
    app = FastAPIOffline(
        title="tensorserve",
        docs_url=None,
        redoc_url=None,
        static_url="/docs-static",
        # Routes are tried in order, so those that carry the load come first.
        routes=[
            *v2.TENSOR_ROUTES,
            *v1.TENSOR_ROUTES,
            *v2.router.routes,
            *v1.router.routes,
            *pages.router.routes,
        ],
        lifespan=lifespan,
        telemetry={"tracing": otel, "metrics": False, "logs": False, "auto_configure": otel},
    )
    app.mount("/static", pages.PageFiles())
    # FastAPI would add five layers for errors that are ours to answer, and slow every call.
    app.middleware_stack = _stack(app.router, plane)
    app.openapi = cache(lambda: openapi.document(app.routes))  # type: ignore[method-assign]
    return app


def create_app(settings: Settings, replicated: bool = False) -> FastAPI:
    """An application with a data plane of its own, for any ASGI server.

    A replica gets requests as soon as it has started and is never asked whether it is ready, so
    it starts only once its models have loaded.
    """
    plane = DataPlane(settings, Runtime(settings), replicated=replicated)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with plane.running():
            if replicated:
                await plane.store.started.wait()
                if plane.store.broken:
                    raise ModelError(
                        f"cannot load {plane.store.broken}; the replica's log says why"
                    )
            yield

    return application(plane, lifespan)
