"""Middleware that decides who may call."""

import ipaddress
import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Collection
from functools import lru_cache

from pydantic import SecretStr
from starlette.types import ASGIApp, Receive, Scope, Send

from tensorserve.access import authorize
from tensorserve.errors import ForbiddenError
from tensorserve.http.exchange import SCOPE_KEY, Exchange
from tensorserve.kernels.errors import excerpt

_HEALTH = ("/v2/health/live", "/v2/health/ready")
_PUBLIC = re.compile("|".join([*_HEALTH, r"/?|/docs|/openapi\.json|/(static|docs-static)/[\w.-]+"]))


class _Guard(ABC):
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if scope["type"] == "http":
            self.check(scope[SCOPE_KEY], scope)
        return self.app(scope, receive, send)

    @abstractmethod
    def check(self, exchange: Exchange, scope: Scope) -> None: ...


class ApiKey(_Guard):
    def __init__(self, app: ASGIApp, key: SecretStr) -> None:
        super().__init__(app)
        self._key = key

    def check(self, exchange: Exchange, scope: Scope) -> None:
        if not _PUBLIC.fullmatch(exchange.path):
            authorize(exchange.headers.get(b"authorization", b""), self._key)


@lru_cache(maxsize=16)
def is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name.strip("[]")).is_loopback
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")


class KnownHost(_Guard):
    """A site that points its own name at this machine would otherwise count as our origin."""

    def __init__(self, app: ASGIApp, allowed: Collection[str]) -> None:
        super().__init__(app)
        self._allowed = allowed
        self._accepted = b""
        """The last one, which is nearly always the next one too."""

    def check(self, exchange: Exchange, scope: Scope) -> None:
        given = exchange.headers.get(b"host", b"")
        if given == self._accepted or not given or exchange.path in _HEALTH:
            return
        name = re.sub(r"\.?(:\d*)?$", "", given[:300].decode("latin-1").lower())
        domains = tuple(each[1:] for each in self._allowed if each.startswith("*"))
        if is_loopback(name) or name in self._allowed or name.endswith(domains):
            self._accepted = given
        # Under Ray the address is not ours to choose, so the connection has to tell.
        elif self._allowed or is_loopback((scope.get("server") or [""])[0]):
            raise ForbiddenError(
                f"the host {excerpt(name)} is not served; add it to TENSORSERVE_ALLOWED_HOSTS"
            )


class OwnOrigin(_Guard):
    """A browser lets any page send a POST here, and only hides the answer from it."""

    def __init__(self, app: ASGIApp, allowed: Collection[str]) -> None:
        super().__init__(app)
        self._allowed = allowed

    def check(self, exchange: Exchange, scope: Scope) -> None:
        if b"origin" not in exchange.headers or scope["method"] in ("GET", "HEAD"):
            return
        origin = exchange.header(b"origin").lower()
        if (
            origin not in self._allowed
            and "*" not in self._allowed
            and not _is_own(origin, exchange)
        ):
            raise ForbiddenError(
                f"pages of {excerpt(origin)} may not call this server; "
                "add that origin to TENSORSERVE_CORS_ORIGINS"
            )


def _is_own(origin: str, exchange: Exchange) -> bool:
    if site := exchange.header(b"sec-fetch-site"):
        return site in ("same-origin", "none")
    # Browsers leave that header out on plain HTTP, where a proxy may have rewritten Host. Another
    # origin cannot add a header of its own without a preflight, which is refused.
    if b"tensorserve-page" in exchange.headers:
        return True
    hosts = exchange.header(b"host"), exchange.header(b"x-forwarded-host")
    return origin.partition("://")[2] in [host.lower() for host in hosts if host]
