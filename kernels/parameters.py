"""The base of every operation's parameter model."""

import secrets
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Annotated, Any, Self, cast

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from tensorserve.kernels.errors import InvalidTypeError, InvalidValueError, excerpt

_SMALL_ARRAY = 4096


def plain(value: Any) -> Any:
    """Turn NumPy's scalars and small arrays into the Python values that strict types accept."""
    if isinstance(value, np.generic | np.ndarray) and value.size <= _SMALL_ARRAY:
        return value.tolist()
    return value


Integer = Annotated[int, BeforeValidator(plain)]
Boolean = Annotated[bool, BeforeValidator(plain)]
Seed = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(plain)]


def seed_or_drawn(seed: int | None) -> int:
    # Small enough for any client to read it exactly and send it back.
    return secrets.randbits(31) if seed is None else seed


class Parameters(BaseModel):
    """Strict parameters: `true`, `2.0` and `"2"` are not integers, and unknown names are errors."""

    model_config = ConfigDict(strict=True, extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def check(cls, values: Mapping[str, Any]) -> Self:
        key = _identity(values)
        return cls._validate(values) if key is None else cast(Self, _remembered(cls, key))

    @classmethod
    def _validate(cls, values: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as failure:
            error = failure.errors(include_url=False, include_input=False)[0]
            raise explain_error(error, cls.model_fields) from None


def explain_error(error: Mapping[str, Any], known: Iterable[str]) -> InvalidValueError:
    """One of Pydantic's errors, as ours."""
    cause = error.get("ctx", {}).get("error")
    if isinstance(cause, InvalidValueError):
        return cause
    field = str(error["loc"][0])[:80] if error["loc"] else None
    if error["type"] == "extra_forbidden":
        names = ", ".join(known) or "none"
        return InvalidValueError(
            f"unknown parameter {excerpt(field)}; the parameters are: {names}", field
        )
    kind = InvalidTypeError if error["type"].endswith("_type") else InvalidValueError
    return kind(f"{field or 'a parameter name'}: {cause or error['msg']}", field)


_Identity = tuple[tuple[Any, ...], ...]
_SCALARS = {int, bool, str, type(None)}
_INTEGERS = {int}


def _identity(values: Mapping[str, Any]) -> _Identity | None:
    """A cache key, where all are scalars or a few integers.

    It includes their types, since True == 1 and 2.0 == 2.
    """
    items, types = list(values.values()), tuple(map(type, values.values()))
    for index, kind in () if _SCALARS.issuperset(types) else enumerate(types):
        if kind in _SCALARS:
            continue
        item = items[index]
        if kind not in (list, tuple) or len(item) > 3 or not _INTEGERS.issuperset(map(type, item)):
            return None
        items[index] = tuple(item)
    return tuple(values), tuple(items), types


@lru_cache(maxsize=256)
def _remembered(model: type[Parameters], key: _Identity) -> Parameters:
    return model._validate(
        {name: list(item) if kind is list else item for name, item, kind in zip(*key, strict=True)}
    )
