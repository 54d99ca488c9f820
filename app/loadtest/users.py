"""A Locust user who checks each answer, and a swarm of them."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar, cast

import gevent.ssl
import numpy as np
from locust import FastHttpUser
from locust.env import Environment

from tensorserve.kernels.arrays import Array
from tensorserve.kernels.errors import TensorserveError
from tensorserve.loadtest.tally import UNANSWERED, WRONG, Tally

Tensors = dict[str, Array]
User = TypeVar("User", bound="CheckingUser")

_PATIENCE_SECONDS = 120
_USERS_STARTED_A_SECOND = 100


class Request(NamedTuple):
    path: str
    body: bytes
    headers: dict[str, str]


class FailedRequestError(TensorserveError):
    def __init__(self, outcome: str, why: str) -> None:
        super().__init__(why)
        self.outcome = outcome


class CheckingUser(FastHttpUser):
    abstract = True
    network_timeout = connection_timeout = _PATIENCE_SECONDS
    # Locust would accept any certificate, and so hand the API key to anyone on the way.
    insecure = False
    ssl_context_factory = staticmethod(lambda **_: gevent.ssl.create_default_context())
    tally: Tally

    def read(self, response: Any) -> Tensors:
        raise NotImplementedError

    def send(self, method: str, request: Request) -> Any:
        client: Any = self.client
        response = client.request(
            method, request.path, data=request.body, headers=request.headers, allow_redirects=False
        )
        if not response.status_code:
            raise FailedRequestError(UNANSWERED, f"no answer: {response.error}")
        try:
            content = response.content or b""
        except Exception as error:
            raise FailedRequestError(UNANSWERED, f"the answer broke off: {error!r}") from None
        if (status := response.status_code) != 200:
            raise FailedRequestError(str(status), f"status {status}: {ascii(content[:400])[2:-1]}")
        return response

    def ask(
        self, operation: str, request: Request, is_right: Callable[[Tensors], bool]
    ) -> Tensors | None:
        """Count the outcome, and give the answer if it is right."""
        start = time.perf_counter()
        try:
            response = self.send("POST", request)
        except FailedRequestError as error:
            self.tally.count_error(operation, error.outcome, str(error))
            return None
        seconds = time.perf_counter() - start
        try:
            if is_right(answer := self.read(response)):
                self.tally.count_right(operation, seconds)
                return answer
            why = "the answer is not the expected one"
        except Exception as error:
            why = f"the answer cannot be read: {error!r}"
        self.tally.count_error(operation, WRONG, why)
        return None


def is_close(got: Array, expected: Array, tolerance: float) -> bool:
    return got.shape == expected.shape and np.allclose(got, expected, 0, tolerance, equal_nan=True)


def configured(user: type[User], **attributes: Any) -> type[User]:
    """Locust makes its users itself, from a class."""
    return cast(type[User], type(user.__name__, (user,), attributes))


@contextmanager
def swarm(user: type[CheckingUser], count: int) -> Iterator[Tally]:
    """The users run while the caller waits on gevent, and at the end finish what they began."""
    tally = Tally()
    environment = Environment(
        user_classes=[configured(user, tally=tally)], stop_timeout=3 * _PATIENCE_SECONDS
    )
    runner = environment.create_local_runner()
    runner.start(count, spawn_rate=_USERS_STARTED_A_SECOND)
    try:
        yield tally
    finally:
        runner.quit()
