"""A user of one model, over /v2's binary form. The right answer is the one given without load."""

import random
import zipfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import orjson
from locust import task

from tensorserve.codecs.dtypes import BFLOAT16
from tensorserve.codecs.protocol_tensors import DATATYPES, DTYPES, read_binary, write_binary
from tensorserve.kernels.arrays import Array, DType
from tensorserve.kernels.errors import InvalidValueError
from tensorserve.loadtest.users import CheckingUser, Request, Tensors, is_close

_HEADER_LENGTH = "Inference-Header-Content-Length"
_MADE_UP_REQUESTS = 4
"""Several, so that another caller's answer is likely to be a wrong one."""
_MADE_UP_LENGTH = 64
"""Of a variable axis but the first. Convolutions and poolings need more than a few."""
_LONE_ANSWERS = 3
_TOLERANCE = 1e-3
"""Of an output's largest value. Merged requests may be rounded otherwise than lone ones."""


class Case(NamedTuple):
    request: Request
    expected: Tensors
    unsteady: frozenset[str]
    """Outputs that differ even between lone requests, as random ones do."""


class ModelUser(CheckingUser):
    model: str
    cases: Sequence[Case]

    def read(self, response: Any) -> Tensors:
        content, start = memoryview(response.content), int(response.headers[_HEADER_LENGTH])
        outputs = {}
        for each in orjson.loads(content[:start])["outputs"]:
            name, end = each["name"], start + each["parameters"]["binary_data_size"]
            dtype, shape = DTYPES[each["datatype"]], tuple(each["shape"])
            outputs[name], start = read_binary(content[start:end], dtype, shape, name), end
        return outputs

    @task
    def infer(self) -> None:
        case = random.choice(self.cases)
        self.ask(self.model, case.request, partial(_fits, case))

    def made_up_inputs(self, path: str) -> list[Tensors]:
        metadata, config = (
            self.send("GET", Request(each, b"", {})).json() for each in (path, f"{path}/config")
        )
        optional = {each["name"] for each in config.get("input", ()) if each.get("optional")}
        needed = [each for each in metadata["inputs"] if each["name"] not in optional]
        generator = np.random.default_rng(0)
        return [
            {each["name"]: _made_up(each, generator) for each in needed}
            for _ in range(_MADE_UP_REQUESTS)
        ]

    def try_alone(self, path: str, inputs: Tensors, parameters: Mapping[str, Any]) -> Case:
        request = _request(f"{path}/infer", inputs, parameters)
        first, *others = (self.read(self.send("POST", request)) for _ in range(_LONE_ANSWERS))
        unsteady = {name for other in others for name in first if not _same(other, first, name)}
        return Case(request, first, frozenset(unsteady))


def read_inputs(file: Path) -> Tensors:
    if not zipfile.is_zipfile(file):
        raise InvalidValueError(
            f"{file} is not a .npz file; write it with np.savez(FILE, NAME=...)"
        )
    try:
        with np.load(file) as archive:
            inputs = {name: np.asarray(archive[name]) for name in archive}
    except (ValueError, zipfile.BadZipFile) as error:
        raise InvalidValueError(f"cannot read {file}: {error}") from None
    for name, each in inputs.items():
        if each.dtype.kind in "US":
            inputs[name] = (np.char.decode(each) if each.dtype.kind == "S" else each).astype(object)
        elif (native := each.dtype.newbyteorder("=")) in DATATYPES:
            inputs[name] = each.astype(native)
        else:
            raise InvalidValueError(f"{name} in {file} is {each.dtype}, which /v2 cannot carry")
    return inputs


def _is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or dtype == BFLOAT16


def _made_up(spec: Mapping[str, Any], generator: np.random.Generator) -> Array:
    """An integer may be an index, a mask or a size, and 1 suits them all."""
    dtype = DTYPES[spec["datatype"]]
    shape = [
        size if size >= 0 else _MADE_UP_LENGTH if axis else 1
        for axis, size in enumerate(spec["shape"])
    ]
    if _is_float(dtype):
        return generator.random(shape).astype(dtype)
    return np.full(shape, "1" if dtype.hasobject else 1, dtype)


def _request(path: str, inputs: Tensors, parameters: Mapping[str, Any]) -> Request:
    contents = {name: write_binary(each) for name, each in inputs.items()}
    described = [
        {
            "name": name,
            "datatype": DATATYPES[each.dtype],
            "shape": each.shape,
            "parameters": {"binary_data_size": len(contents[name])},
        }
        for name, each in inputs.items()
    ]
    head = orjson.dumps(
        {"inputs": described, "parameters": {**parameters, "binary_data_output": True}}
    )
    headers = {"Content-Type": "application/octet-stream", _HEADER_LENGTH: str(len(head))}
    return Request(path, b"".join([head, *contents.values()]), headers)


def _same(answer: Tensors, reference: Tensors, name: str) -> bool:
    got, expected = answer[name], reference[name]
    if got.dtype != expected.dtype:
        return False
    if np.array_equal(got, expected):
        return True
    if not _is_float(got.dtype):
        return False
    share = max(_TOLERANCE, 8 * float(ml_dtypes.finfo(got.dtype).eps))  # type: ignore[no-untyped-call]
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    largest = np.abs(expected).max(initial=0, where=np.isfinite(expected))
    return is_close(got, expected, share * largest)


def _fits(case: Case, answer: Tensors) -> bool:
    return answer.keys() == case.expected.keys() and all(
        _same(answer, case.expected, name) for name in answer.keys() - case.unsteady
    )
