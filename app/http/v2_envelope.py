"""All of a /v2 request but its id and its tensors' data. Clients repeat it, so it is remembered."""

import marshal
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from tensorserve.codecs.json_document import plain
from tensorserve.codecs.protocol_tensors import DTYPES
from tensorserve.codecs.shapes import declared_shape
from tensorserve.kernels.arrays import DType, Shape
from tensorserve.kernels.errors import InvalidValueError, excerpt

_REQUEST_KEYS = {"parameters", "inputs", "outputs", "model_name", "model_version"}
_JSON_NAMES = {
    dict: "an object",
    list: "a list",
    str: "a string",
    bool: "true or false",
    int: "an integer",
}
_REMEMBERED_BYTES = 4096


class Input(NamedTuple):
    name: str
    dtype: DType
    shape: Shape
    binary_size: int | None


class Envelope(NamedTuple):
    inputs: tuple[Input, ...]
    outputs: Mapping[str, bool]
    """Those asked for by name, and whether each is to be binary."""
    binary_by_default: bool
    timeout_microseconds: int
    parameters: Mapping[str, Any]
    """Without the protocol's own."""


def open_envelope(document: dict[str, Any]) -> tuple[Envelope, str, list[Any]]:
    """Take a parsed request apart into its envelope, its id, and each input's `data` or None."""
    request_id = ""
    if "id" in document:
        request_id = _member(document, "id", str, "").encode(errors="replace").decode()
        del document["id"]
    entries = _member(document, "inputs", list)
    data = [entry.pop("data", None) if type(entry) is dict else None for entry in entries]
    try:
        # Unlike JSON text or a tuple, this key keeps apart 1, 1.0 and true, and infinity and null.
        key = marshal.dumps(document, 2)
    except ValueError:  # It holds a long list, still in the parser's form.
        key = None
    short = key if key and len(key) <= _REMEMBERED_BYTES else None
    return _remembered(short) if short else _read(document), request_id, data


@lru_cache(maxsize=256)
def _remembered(key: bytes) -> Envelope:
    return _read(marshal.loads(key))


def _read(document: dict[str, Any]) -> Envelope:
    for key in document.keys() - _REQUEST_KEYS:
        raise InvalidValueError(
            f"unknown key {excerpt(key)}; parameters go in `parameters`", key[:80]
        )
    parameters = plain(_member(document, "parameters", dict, {}))
    binary = _member(parameters, "binary_data_output", bool, False)
    microseconds = _member(parameters, "timeout", int, 0)
    for name in [*parameters]:
        if name == "priority" or name.startswith(("sequence_", "triton_")):
            if parameters.pop(name):
                raise InvalidValueError(
                    f"the parameter {excerpt(name)} is not supported", name[:80]
                )
        elif name in ("binary_data_output", "timeout"):
            del parameters[name]
    outputs = {
        name: _member(entry["parameters"], "binary_data", bool, binary)
        for name, entry in _tensor_entries(document, "outputs", "binary_data").items()
    }
    inputs = _tensor_entries(document, "inputs", "binary_data_size")
    return Envelope(tuple(map(_input, inputs.values())), outputs, binary, microseconds, parameters)


def _input(entry: dict[str, Any]) -> Input:
    shown, parameters = entry["name"][:80], entry["parameters"]
    dtype = DTYPES.get(_member(entry, "datatype", str))
    if dtype is None:
        raise InvalidValueError(
            f"the datatype of {shown} must be one of: {', '.join(DTYPES)}", shown
        )
    shape = declared_shape(plain(entry.get("shape")), shown)
    size = _member(parameters, "binary_data_size", int) if parameters else None
    return Input(entry["name"], dtype, shape, size)


def _member(container: dict[str, Any], key: str, kind: type, default: Any = None) -> Any:
    """A member of the protocol's envelope. Without a default it is required."""
    value = container.get(key)
    if value is None and default is not None:
        return default
    if type(value) is not kind:
        raise InvalidValueError(f"`{key}` must be {_JSON_NAMES[kind]}", key)
    return value


def _tensor_entries(document: dict[str, Any], key: str, option: str) -> dict[str, Any]:
    """Inputs or outputs by name. Of their parameters, only `option` is supported."""
    entries = {}
    for entry in _member(document, key, list, []):
        if type(entry) is not dict:
            raise InvalidValueError(f"each of `{key}` must be an object", key)
        name = _member(entry, "name", str)
        if name in entries:
            raise InvalidValueError(f"`{key}` has {excerpt(name)} twice", name[:80])
        entry["parameters"] = _member(entry, "parameters", dict, {})
        for other in entry["parameters"].keys() - {option}:
            raise InvalidValueError(
                f"the parameter {excerpt(other)} of {excerpt(name)} is not supported", other[:80]
            )
        entries[name] = entry
    return entries
