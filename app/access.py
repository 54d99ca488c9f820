"""What every transport asks of a caller: the API key, and an id that is safe to repeat."""

import hmac
import random
import re

from pydantic import SecretStr

from tensorserve.errors import UnauthorizedError

_SAFE_ID = re.compile(rb"[\w.:-]{1,128}")


def request_id(given: bytes | None) -> str:
    if given and _SAFE_ID.fullmatch(given):
        return given.decode()
    return f"{random.getrandbits(64):016x}"


def authorize(authorization: bytes, key: SecretStr) -> None:
    scheme, _, token = authorization.partition(b" ")
    matches = hmac.compare_digest(token.strip(), key.get_secret_value().strip().encode())
    if not (matches and scheme.lower() == b"bearer"):
        raise UnauthorizedError("send the API key as `Authorization: Bearer KEY`")
