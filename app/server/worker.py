"""One process that answers requests, alone or under a supervisor."""

import asyncio
import gc
import logging
import os
import shutil
import signal
import socket
import sys
import threading
from pathlib import Path
from typing import NamedTuple, cast

from tensorserve.dataplane.plane import DataPlane, Supervisor
from tensorserve.dataplane.store import LOADER_THREAD
from tensorserve.grpc.server import start_server
from tensorserve.http.application import application
from tensorserve.kernels.errors import TensorserveError
from tensorserve.kernels.runtime import Runtime
from tensorserve.logs import configure_logging
from tensorserve.models.repository.catalog import holds_onnx_models
from tensorserve.server.channel import Channel, Remote
from tensorserve.server.signals import reload_on_hangup, stop_event
from tensorserve.server.uvicorn_internals import FLUSH_SECONDS, HttpServer, run
from tensorserve.settings import Settings

logger = logging.getLogger("tensorserve")


class Assignment(NamedTuple):
    number: int
    """From 1."""
    channel: socket.socket
    snapshots: Path


def work_for_supervisor(
    settings: Settings, listeners: list[socket.socket], assignment: Assignment
) -> None:
    # A terminal sends these to the whole group, and it is the supervisor that acts on them.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    configure_logging(settings, assignment.number)
    try:
        work(settings, listeners, assignment)
    except (TensorserveError, OSError) as error:
        logger.error("%s", error)
        sys.exit(1)


def work(
    settings: Settings, listeners: list[socket.socket], assignment: Assignment | None = None
) -> None:
    # The operations are faster on their own tiles, so only users' models get this pool.
    global_pool = (
        settings.model_control
        or settings.wait_for_models
        or holds_onnx_models(settings.model_repository)
    )
    run(_serve(settings, Runtime(settings, global_pool), listeners, assignment))


async def _serve(
    settings: Settings,
    runtime: Runtime,
    listeners: list[socket.socket],
    assignment: Assignment | None,
) -> None:
    stopping, may_listen = stop_event(interruptible=not assignment), asyncio.Event()
    channel = await Channel.open(assignment.channel) if assignment else None
    plane = DataPlane(settings, runtime, cast(Supervisor, Remote(channel)) if channel else None)
    http = HttpServer(application(plane), settings)
    # What is loaded by now lives for good, so the collector need not keep walking it.
    gc.freeze()
    async with plane.running():
        if channel:
            orders = asyncio.create_task(_obey(channel, plane, may_listen))
            orders.add_done_callback(lambda _: stopping.set())
        else:
            orders = asyncio.create_task(reload_on_hangup(plane.rollouts.reload))
            may_listen.set()
        await _first_of(may_listen, stopping)
        if not stopping.is_set():
            await _answer_until(stopping, plane, http, listeners)
    if assignment and orders.done():
        logger.error("The supervisor has gone")
        shutil.rmtree(assignment.snapshots, ignore_errors=True)
    if plane.admission.tickets or any(each.name == LOADER_THREAD for each in threading.enumerate()):
        # Nothing can stop one long node, and Python would wait for it or crash on it.
        logger.warning("Leaving work that has not stopped")
        os._exit(0)


async def _answer_until(
    stopping: asyncio.Event, plane: DataPlane, http: HttpServer, listeners: list[socket.socket]
) -> None:
    grpc_server = await start_server(plane) if plane.settings.grpc_port else None
    serving = asyncio.create_task(http.serve(listeners))
    serving.add_done_callback(lambda _: stopping.set())
    await stopping.wait()
    # The ports stay open meanwhile, so that probes and late requests get an answer.
    await plane.drain()
    http.should_exit = True
    await asyncio.gather(serving, *([grpc_server.stop(FLUSH_SECONDS)] if grpc_server else []))


async def _obey(channel: Channel, plane: DataPlane, may_listen: asyncio.Event) -> None:
    async def listen() -> None:
        may_listen.set()

    store = plane.store
    steps = store.prepare, store.discard, store.hold, store.commit, store.finish_start
    await channel.serve({each.__name__: each for each in (*steps, plane.own_figures, listen)})


async def _first_of(*events: asyncio.Event) -> None:
    waits = [asyncio.create_task(each.wait()) for each in events]
    await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
