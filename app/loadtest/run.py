"""One load test, from the first contact to the last answer."""

import signal
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import gevent
from gevent.event import Event
from locust.env import Environment
from rich.console import Console
from rich.progress import Progress

from tensorserve.kernels.errors import TensorserveError
from tensorserve.loadtest.model import ModelUser, read_inputs
from tensorserve.loadtest.tally import RIGHT, Tally
from tensorserve.loadtest.users import (
    CheckingUser,
    FailedRequestError,
    Request,
    User,
    configured,
    swarm,
)

_PROGRESS_SECONDS = 0.25


def for_server(user: type[User], url: str, key: str) -> type[User]:
    """Once the server has been found to answer."""
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    user = configured(user, host=url.rstrip("/"), default_headers=headers)
    try:
        user(Environment()).send("GET", Request("/v2", b"", {}))
    except FailedRequestError as error:
        hint = "; set TENSORSERVE_API_KEY" if error.outcome == "401" else ""
        raise TensorserveError(f"{url}: {error}{hint}") from None
    return user


def model_user(
    url: str,
    key: str,
    model: str,
    version: str | None,
    file: Path | None,
    parameters: Mapping[str, Any],
) -> tuple[type[CheckingUser], list[str]]:
    """Also give the outputs whose values cannot be checked."""
    path = f"/v2/models/{quote(model, safe='')}"
    path += f"/versions/{quote(version, safe='')}" if version else ""
    user = for_server(ModelUser, url, key)
    scout = user(Environment())
    inputs = [read_inputs(file)] if file else scout.made_up_inputs(path)
    try:
        cases = [scout.try_alone(path, each, parameters) for each in inputs]
    except FailedRequestError as error:
        hint = "" if file else "; the inputs were made up, and --input FILE.npz gives your own"
        raise TensorserveError(f"{model} failed without load: {error}{hint}") from None
    unsteady = sorted({name for case in cases for name in case.unsteady})
    return configured(user, model=model, cases=cases), unsteady


def run(user: type[CheckingUser], users: int, seconds: float) -> tuple[Tally, float]:
    """Also give the seconds that it took. Ctrl-C ends it early, and a second one at once."""
    interrupted, start = Event(), time.perf_counter()
    handler = gevent.signal_handler(signal.SIGINT, interrupted.set)
    with Progress(console=Console(stderr=True)) as progress, swarm(user, users) as tally:
        bar = progress.add_task("Starting", total=seconds)
        while (left := start + seconds - time.perf_counter()) > 0 and not interrupted.is_set():
            interrupted.wait(min(left, _PROGRESS_SECONDS))
            right, sent = tally.outcomes[RIGHT], tally.outcomes.total()
            progress.update(
                bar,
                completed=time.perf_counter() - start,
                description=f"{right:,} right, {sent - right:,} errors",
            )
        handler.cancel()
        signal.signal(signal.SIGINT, signal.default_int_handler)
    return tally, time.perf_counter() - start
