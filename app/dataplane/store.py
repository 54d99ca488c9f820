"""One worker's models, and its part in changing them. `rollouts` gives the orders."""

import asyncio
import logging
import threading
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tensorserve.dataplane.lanes import run_as_request
from tensorserve.kernels.cancellation import Cancellation
from tensorserve.kernels.errors import TensorserveError
from tensorserve.kernels.runtime import Runtime
from tensorserve.models.repository.catalog import RESERVED, Catalog, Entry
from tensorserve.models.repository.kind import ForeignModelError
from tensorserve.models.repository.loading import load_versions
from tensorserve.models.repository.served import ServedModel

logger = logging.getLogger("tensorserve")

LOADER_THREAD = "tensorserve-load"


class Outcome(NamedTuple):
    """An entry without its models, which can travel between processes."""

    versions: tuple[str, ...] = ()
    failed: dict[str, str] = {}  # noqa: RUF012
    reason: str = ""
    blocks_readiness: bool = False
    findings: dict[str, object] = {}  # noqa: RUF012


def failed_load(name: str, error: Exception) -> Outcome:
    if not isinstance(error, TensorserveError | OSError | MemoryError):
        logger.error("Loading %r raised", name, exc_info=error)
    # An OSError's text would show callers this machine's paths.
    plain = f"cannot load it: {getattr(error, 'strerror', None) or type(error).__name__}"
    reason = str(error) if isinstance(error, TensorserveError) else plain
    return Outcome(reason=reason, blocks_readiness=not isinstance(error, ForeignModelError))


class ModelStore:
    def __init__(self, runtime: Runtime, load_timeout: float) -> None:
        self._runtime, self._load_timeout = runtime, load_timeout
        self.catalog = Catalog()
        self.started = asyncio.Event()
        """Set once every model that was there at the start has loaded or failed."""
        self.held: set[str] = set()
        """Models whose requests wait."""
        self.memory_was_freed = False
        self._knows_names = False
        self._prepared: dict[str, dict[str, ServedModel]] = {}
        self._waiting: set[asyncio.Future[None]] = set()

    @property
    def broken(self) -> list[str]:
        return [name for name, entry in self.catalog.entries.items() if entry.blocks_readiness]

    def is_settled(self, name: str) -> bool:
        return (self._knows_names and name not in self.held) or name in RESERVED

    def peek(self, name: str) -> ServedModel | None:
        entry = self.catalog.entries.get(name)
        return self.catalog.get(name) if entry and entry.versions else None

    def next_change(self) -> "asyncio.Future[None]":
        self._waiting.add(change := asyncio.get_running_loop().create_future())
        change.add_done_callback(self._waiting.discard)
        return change

    def _changed(self) -> None:
        for change in self._waiting:
            if not change.done():
                change.set_result(None)

    async def prepare(self, name: str, folder: Path, findings: dict[str, object]) -> Outcome:
        """Load and warm a model, but do not serve it yet."""
        cancellation, result = Cancellation(), Future[dict[str, ServedModel]]()
        failed: dict[str, str] = {}

        def load() -> None:
            result.set_running_or_notify_cancel()
            try:
                loading = partial(
                    load_versions, name, folder, self._runtime, self.catalog.get, findings
                )
                versions = run_as_request(loading, cancellation)
                failed.update(versions.failed)
                result.set_result(versions.served)
            except Exception as error:
                result.set_exception(error)

        # Not an executor's thread, which the process would wait for even if it never ended.
        threading.Thread(target=load, name=LOADER_THREAD, daemon=True).start()
        try:
            served = await asyncio.wait_for(asyncio.wrap_future(result), self._load_timeout)
        except TimeoutError:
            limit = f"TENSORSERVE_MODEL_LOAD_TIMEOUT, {self._load_timeout:g} s"
            return Outcome(reason=f"it did not load and warm up in {limit}", blocks_readiness=True)
        except Exception as error:
            return failed_load(name, error)
        finally:
            if not result.done():
                cancellation.cancel()
        self._prepared[name] = served
        return Outcome(
            tuple(served),
            failed,
            findings={version: model.findings for version, model in served.items()},
        )

    async def discard(self, name: str) -> None:
        self._prepared.pop(name, None)
        self.memory_was_freed = True

    async def hold(self, names: list[str]) -> None:
        self._knows_names = True
        self.held.update(names)
        self._changed()

    async def commit(self, name: str, outcome: Outcome) -> None:
        """Serve what was prepared, as far as `outcome` names it."""
        prepared = self._prepared.pop(name, {})
        versions = {version: prepared[version] for version in outcome.versions}
        self.catalog.entries[name] = Entry(
            versions, outcome.failed, outcome.reason, outcome.blocks_readiness
        )
        self.held.discard(name)
        self.memory_was_freed = True
        self._changed()

    async def finish_start(self) -> None:
        await self.hold([])
        self.started.set()
        logger.info("Not ready: a model failed to load" if self.broken else "Ready")
