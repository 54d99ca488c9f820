"""Running the application under uvicorn, in a process that tensorserve owns."""

import asyncio
import gc
import os
import signal
import tempfile
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from tensorserve.http.application import create_app
from tensorserve.http.connection import Connection
from tensorserve.kernels.runtime import Runtime, configure, get_runtime
from tensorserve.kernels.runtime.choice import choose_device
from tensorserve.logs import configure_logging
from tensorserve.metrics import SHARED_FOLDER_VARIABLE
from tensorserve.models.repository.catalog import holds_onnx_models
from tensorserve.service import Service
from tensorserve.settings import Settings

_STOP_SIGNALS = signal.SIGTERM, signal.SIGINT
_FLUSH_SECONDS = 3
"""After the drain, for the last responses to leave."""


def serve(settings: Settings) -> None:
    """Workers read their settings from the environment, so it must hold these."""
    configure_logging(settings)
    if settings.device == "cuda":
        choose_device(settings)
    # uvicorn raises the signal again once it has stopped, which would make the exit a failure.
    signal.signal(signal.SIGTERM, lambda *_: None)
    with ExitStack() as stack:
        if settings.workers > 1:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="tensorserve-metrics-"))
            os.environ[SHARED_FOLDER_VARIABLE] = folder
        uvicorn.run(
            f"{__name__}:worker_app",
            factory=True,
            host=settings.host,
            port=settings.port,
            workers=settings.workers,
            lifespan="on",
            http=f"{Connection.__module__}:{Connection.__name__}",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=settings.keep_alive_timeout,
            timeout_graceful_shutdown=_FLUSH_SECONDS,
            timeout_worker_healthcheck=30,
        )


def worker_app() -> ASGIApp:
    settings = Settings()
    configure_logging(settings)
    # The operations are faster on their own tiles, so only users' models get this pool.
    global_pool = settings.model_control or holds_onnx_models(settings.model_repository)
    configure(lambda: Runtime(settings, global_pool))
    get_runtime()
    Connection.patience = settings.transfer_timeout
    app = create_app(settings, _drain_on_signal)
    # What is loaded by now lives for good, so the collector need not keep walking it.
    gc.freeze()
    return app


@asynccontextmanager
async def _drain_on_signal(service: Service) -> AsyncIterator[None]:
    """uvicorn would close the port at once. It hears of the signal only after the drain."""
    loop = asyncio.get_running_loop()
    stop_uvicorn: Any = signal.getsignal(signal.SIGTERM)
    signalled = asyncio.Event()

    async def drain() -> None:
        await signalled.wait()
        await service.drain()
        stop_uvicorn(signal.SIGTERM, None)

    def on_signal(number: int, frame: object) -> None:
        if number == signal.SIGINT and signalled.is_set():
            os._exit(128 + number)
        loop.call_soon_threadsafe(signalled.set)

    for number in _STOP_SIGNALS:
        signal.signal(number, on_signal)
    task = asyncio.create_task(drain())
    yield
    task.cancel()
