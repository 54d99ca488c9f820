"""Loading and unloading models, in all workers or in none.

Every worker first loads a model without serving it. Only if all succeed do all hold that model's
new requests, and then swap. No caller can therefore see a new version and afterwards the old one.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Protocol, TypeVar

from tensorserve.dataplane.snapshots import Snapshots
from tensorserve.dataplane.store import Outcome, failed_load
from tensorserve.kernels.errors import InvalidValueError, ModelError, NotFoundError, excerpt
from tensorserve.models.repository.catalog import BUILT_IN, RESERVED, model_folders, visible
from tensorserve.models.repository.layout import GRAPH
from tensorserve.models.repository.loading import used_models
from tensorserve.settings import Settings

logger = logging.getLogger("tensorserve")
T = TypeVar("T")

_UNLOADED = Outcome(reason="unloaded")
_REMOVED = Outcome(reason="its folder is gone")
_PATIENCE_SECONDS = 3
"""At the start, how long one model may keep the next from beginning to load."""
_POLL_SECONDS = 1


class WorkerGoneError(Exception):
    """A worker died before it answered."""


class Worker(Protocol):
    """A `ModelStore`, here or in another process."""

    async def prepare(self, name: str, folder: Path, findings: dict[str, object]) -> Outcome: ...
    async def discard(self, name: str) -> None: ...
    async def hold(self, names: list[str]) -> None: ...
    async def commit(self, name: str, outcome: Outcome) -> None: ...
    async def finish_start(self) -> None: ...


async def _ask(workers: Iterable[Worker], call: Callable[[Worker], Awaitable[T]]) -> list[T]:
    """The answers of those that live. A dead one's replacement catches up when it joins."""
    answers: list[T] = []

    async def ask(worker: Worker) -> None:
        with suppress(WorkerGoneError):
            answers.append(await call(worker))

    await asyncio.gather(*map(ask, workers))
    return answers


class Rollouts:
    def __init__(self, settings: Settings, snapshots: Snapshots | None = None) -> None:
        """`snapshots` is for workers that may be replaced after the repository has changed."""
        self._settings, self._snapshots = settings, snapshots
        self.workers: list[Worker] = []
        self._outcomes: dict[str, Outcome] = {}
        self._sources: dict[str, Path] = {}
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._started = asyncio.Event()

    async def start(self) -> None:
        """Load every model. One that fails or never ends holds up no other."""
        try:
            await self._load_all()
        except Exception as error:
            logger.error("Cannot read the model repository: %s", error)
            await self._commit("repository", failed_load("repository", error), self.workers)
        self._started.set()
        await _ask(self.workers, lambda worker: worker.finish_start())

    async def _load_all(self) -> None:
        root = self._settings.model_repository
        if root and self._settings.wait_for_models:
            await _wait_for_files(root)
        folders = self._folders()
        await _ask(self.workers, lambda worker: worker.hold(list(folders)))
        for stray in [path for path in visible(root) if path.suffix == ".onnx" and path.is_file()]:
            reason = f"a model must lie in a version folder: REPOSITORY/NAME/1/{GRAPH}"
            alone = not any(path.is_dir() for path in visible(root))
            await self._commit(stray.name, Outcome((), {}, reason, alone), self.workers)
        loads: dict[str, asyncio.Task[None]] = {}

        async def load(name: str, after: list[asyncio.Task[None]]) -> None:
            if after:
                await asyncio.wait(after)
            await self._load(name, folders[name], at_start=True)

        async with asyncio.TaskGroup() as group:
            for name, used in (await asyncio.to_thread(_used_first, folders, folders)).items():
                loads[name] = group.create_task(
                    load(name, [loads[each] for each in used & loads.keys()])
                )
                if not (await asyncio.wait([loads[name]], timeout=_PATIENCE_SECONDS))[0]:
                    logger.info("Still loading %r", name)

    async def join(self, worker: Worker) -> None:
        """Bring a new worker to what the others serve, whatever the repository holds by now."""
        await self._started.wait()
        self.workers.append(worker)
        # A model whose first load is under way has only its lock as yet.
        for name in [*self._outcomes | self._locks]:
            async with self._locks[name]:
                if (outcome := self._outcomes.get(name)) is None:
                    continue
                if outcome.versions:
                    own = await worker.prepare(name, self._sources[name], outcome.findings)
                    if missing := _missing(outcome.versions, own):
                        raise ModelError(f"cannot load {name!r} as the others did: {missing}")
                await worker.commit(name, outcome)
        await worker.finish_start()

    async def load(self, name: str) -> None:
        """Load or reload, after any missing models that it calls. A failure changes nothing."""
        folder, folders = self._folder(name), model_folders(self._settings.model_repository)
        for used in await asyncio.to_thread(_used_first, [name], folders):
            if used not in (name, *RESERVED) and not self._outcomes.get(used, _UNLOADED).versions:
                await self._load(used, folders[used], at_start=False)
        if failure := await self._load(name, folder, at_start=False):
            raise ModelError(failure)

    async def unload(self, name: str) -> None:
        if name not in self._outcomes:
            self._folder(name)
        async with self._locks[name]:
            await self._commit(name, _UNLOADED, list(self.workers))

    async def reload(self) -> None:
        """Follow the repository: load each model that was not unloaded, and drop what has gone."""
        await self._started.wait()
        folders = self._folders()
        for name in [name for name in self._outcomes if name not in folders]:
            async with self._locks[name]:
                await self._commit(name, _REMOVED, list(self.workers))
        for name in await asyncio.to_thread(_used_first, folders, folders):
            if self._outcomes.get(name) != _UNLOADED:
                await self._load(name, folders[name], at_start=False)
        logger.info("Reloaded the repository")

    def _folders(self) -> dict[str, Path]:
        folders = model_folders(self._settings.model_repository)
        for name in RESERVED & folders.keys():
            logger.error("Ignoring the folder %r: it has the name of a built-in operation", name)
            del folders[name]
        return folders

    def _folder(self, name: str) -> Path:
        folder = model_folders(self._settings.model_repository).get(name)
        if name in RESERVED or (name in BUILT_IN and not folder):
            raise InvalidValueError(f"{name} is the name of a built-in operation")
        if not folder:
            raise NotFoundError(f"the repository has no model {excerpt(name)}")
        return folder

    async def _load(self, name: str, folder: Path, at_start: bool) -> str:
        """Give the reason if the load failed."""
        async with self._locks[name]:
            workers, serving = list(self.workers), self._outcomes.get(name, Outcome()).versions
            try:
                if self._snapshots:
                    folder = await asyncio.to_thread(self._snapshots.take, folder)
                outcome = await _prepare(name, folder, workers, cautious=not at_start)
            except Exception as error:
                outcome = failed_load(name, error)
            # A broken version that nobody would be sent to need not stop the others.
            newest = max([*outcome.versions, *outcome.failed], key=int, default="")
            failure = outcome.reason or _missing(
                {newest, *serving} & outcome.failed.keys(), outcome
            )
            if at_start or not failure or (outcome.versions and not serving):
                await self._commit(name, outcome, workers, folder)
            else:
                logger.error("Cannot load %r, so nothing changes: %s", name, failure)
                await _ask(workers, lambda worker: worker.discard(name))
                await self._forget(folder)
            return failure

    async def _commit(
        self, name: str, outcome: Outcome, workers: list[Worker], source: Path | None = None
    ) -> None:
        await _ask(workers, lambda worker: worker.hold([name]))
        await _ask(workers, lambda worker: worker.commit(name, outcome))
        self._outcomes[name], replaced = outcome, self._sources.pop(name, None)
        if source:
            self._sources[name] = source
        await self._forget(replaced)
        if outcome.versions:
            logger.info("Loaded %r, versions %s", name, ", ".join(outcome.versions))
        else:
            level = logging.ERROR if outcome.blocks_readiness else logging.WARNING
            logger.log(level, "%r is unavailable: %s", name, outcome.reason)

    async def _forget(self, source: Path | None) -> None:
        if self._snapshots and source:
            await asyncio.to_thread(self._snapshots.remove, source)


def _used_first(names: Iterable[str], folders: Mapping[str, Path]) -> dict[str, set[str]]:
    """Each of these and of the models that they call, after those that it calls, and with them.

    A cycle is cut anywhere, and left for the loads to refuse.
    """
    ordered: dict[str, set[str]] = {}

    def visit(name: str, callers: frozenset[str]) -> None:
        if name in folders and name not in ordered and name not in callers:
            used = used_models(folders[name])
            for each in sorted(used):
                visit(each, callers | {name})
            ordered[name] = used

    for name in names:
        visit(name, frozenset())
    return ordered


def _missing(versions: Collection[str], outcome: Outcome) -> str:
    absent = sorted(set(versions) - set(outcome.versions))
    return "; ".join(outcome.failed.get(version, outcome.reason) for version in absent)


async def _prepare(name: str, folder: Path, workers: list[Worker], cautious: bool) -> Outcome:
    """What all workers can serve. If `cautious`, one goes first, in case the model kills it."""
    outcomes: list[Outcome] = []
    for group in (workers[:1], workers[1:]) if cautious else (workers,):
        outcomes += await _ask(group, lambda worker: worker.prepare(name, folder, {}))
        if not outcomes:
            return Outcome(reason="a worker died while it was loading", blocks_readiness=True)
        if refusal := next((each for each in outcomes if not each.versions), None):
            return refusal
    failed = {version: why for each in outcomes for version, why in each.failed.items()}
    versions = tuple(version for version in outcomes[0].versions if version not in failed)
    reason = "" if versions else "; ".join(failed.values())
    return Outcome(versions, failed, reason, not versions, outcomes[0].findings)


async def _wait_for_files(root: Path) -> None:
    """Until the repository holds something, and has stopped growing."""

    def sizes() -> dict[Path, int]:
        with suppress(FileNotFoundError):
            files = (path for each in visible(root) for path in (each, *each.rglob("*")))
            return {path: path.stat().st_size for path in files if path.is_file()}
        return {}

    logger.info("Waiting for models in %s", root)
    before = None
    while (now := await asyncio.to_thread(sizes)) != before or not now:
        before = now
        await asyncio.sleep(_POLL_SECONDS)
