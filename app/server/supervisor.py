"""The process that keeps several workers alive and in step. It answers no request itself."""

import asyncio
import logging
import multiprocessing
import socket
import tempfile
from contextlib import suppress
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from tensorserve.dataplane.figures import Figures, added
from tensorserve.dataplane.rollouts import Rollouts, WorkerGoneError
from tensorserve.dataplane.snapshots import Snapshots
from tensorserve.kernels.errors import ModelError, TensorserveError
from tensorserve.kernels.runtime.choice import survey
from tensorserve.server.channel import Channel, Remote
from tensorserve.server.signals import reload_on_hangup, stop_event
from tensorserve.server.worker import Assignment, work_for_supervisor
from tensorserve.settings import Settings

logger = logging.getLogger("tensorserve")

_HEARTBEAT_SECONDS = 1
_HUNG_SECONDS = 60
_SCRAPE_SECONDS = 2
"""A worker that is busy for longer is counted with its last figures."""
_RETRY_SECONDS = 2
_EXIT_SECONDS = 10
"""After the drain, before a worker is killed."""


class _Child:
    def __init__(self, process: BaseProcess, channel: Channel, life: "asyncio.Task[None]") -> None:
        self.process, self.life = process, life
        self.remote: Any = Remote(channel)
        self.figures = Figures()

    async def refresh(self, patience: float) -> None:
        self.figures = await asyncio.wait_for(self.remote.own_figures(), patience)

    async def watch(self) -> None:
        """Until it has died, or has hung and been killed."""
        with suppress(WorkerGoneError, TimeoutError):
            while not (await asyncio.wait([self.life], timeout=_HEARTBEAT_SECONDS))[0]:
                await self.refresh(_HUNG_SECONDS)
        await asyncio.to_thread(self.process.join, 1)
        self.process.kill()
        await self.life


class _Supervisor:
    def __init__(self, settings: Settings, listeners: list[socket.socket], snapshots: Path) -> None:
        self._settings, self._listeners, self._snapshots = settings, listeners, snapshots
        self._devices = survey(settings)
        self._rollouts = Rollouts(settings, Snapshots(snapshots))
        self._children: set[_Child] = set()
        self._figures_of_the_dead = Figures()

    async def run(self) -> None:
        stopping = stop_event()
        children = [await self._start(number) for number in range(1, self._settings.workers + 1)]
        self._rollouts.workers += [child.remote for child in children]
        serving = asyncio.create_task(self._serve(children))
        serving.add_done_callback(lambda _: stopping.set())
        await stopping.wait()
        serving.cancel()
        try:
            with suppress(asyncio.CancelledError):
                await serving
        finally:
            await self._stop_children()

    async def _serve(self, children: list[_Child]) -> None:
        reloads = asyncio.create_task(reload_on_hangup(self._rollouts.reload))
        try:
            await asyncio.gather(*(child.remote.listen() for child in children))
        except WorkerGoneError:
            raise TensorserveError("a worker could not start; the log says why") from None
        lives = [self._keep_alive(number, child) for number, child in enumerate(children, 1)]
        await asyncio.gather(reloads, self._rollouts.start(), *lives)

    async def _start(self, number: int) -> _Child:
        ours, theirs = socket.socketpair()
        placement = self._devices.placement(self._settings, number - 1, self._settings.workers)
        settings = self._settings.model_copy(update=placement)
        process = multiprocessing.get_context("spawn").Process(
            target=work_for_supervisor,
            args=(settings, self._listeners, Assignment(number, theirs, self._snapshots)),
        )
        process.start()
        theirs.close()
        channel, rollouts = await Channel.open(ours), self._rollouts
        methods = {"load": rollouts.load, "unload": rollouts.unload, "figures": self._figures}
        child = _Child(process, channel, asyncio.create_task(channel.serve(methods)))  # type: ignore[arg-type]
        self._children.add(child)
        return child

    async def _keep_alive(self, number: int, child: _Child) -> None:
        joining = None
        while True:
            await child.watch()
            logger.error("Worker %d ended with the status %s", number, child.process.exitcode)
            self._bury(child)
            if joining and not (joining.done() and joining.result()):
                joining.cancel()
                await asyncio.sleep(_RETRY_SECONDS)
            child = await self._start(number)
            joining = asyncio.create_task(self._join(number, child))

    async def _join(self, number: int, child: _Child) -> bool:
        """A replacement takes no connection until it serves what its siblings do."""
        try:
            await self._rollouts.join(child.remote)
            await child.remote.listen()
        except (ModelError, WorkerGoneError) as error:
            logger.error("Worker %d could not join: %s", number, str(error) or "it died")
            child.process.kill()
            return False
        return True

    def _bury(self, child: _Child) -> None:
        self._children.remove(child)
        with suppress(ValueError):
            self._rollouts.workers.remove(child.remote)
        child.figures.gauges.clear()
        self._figures_of_the_dead = added([self._figures_of_the_dead, child.figures])

    async def _figures(self) -> Figures:
        serving = [each for each in self._children if each.remote in self._rollouts.workers]
        refreshes = [child.refresh(_SCRAPE_SECONDS) for child in serving]
        await asyncio.gather(*refreshes, return_exceptions=True)
        return added([self._figures_of_the_dead, *(child.figures for child in self._children)])

    async def _stop_children(self) -> None:
        for listener in self._listeners:
            listener.close()
        for child in self._children:
            child.process.terminate()
        patience = self._settings.drain_delay + self._settings.drain_timeout + _EXIT_SECONDS
        if lives := [child.life for child in self._children]:
            await asyncio.wait(lives, timeout=patience)
        for child in self._children:
            child.process.join(1)
            child.process.kill()


def supervise(settings: Settings, listeners: list[socket.socket]) -> None:
    with tempfile.TemporaryDirectory(prefix="tensorserve-models-") as snapshots:
        asyncio.run(_Supervisor(settings, listeners, Path(snapshots)).run())
