"""The OpenAPI document, made from the operations' declarations."""

import re
from collections.abc import Iterable
from importlib.metadata import version
from typing import Any

from starlette.routing import Route

from tensorserve.codecs.protocol_tensors import DTYPES
from tensorserve.http.exchange import JSON
from tensorserve.http.v1_codec import DTYPE_NAMES, NPY, NPZ, WAV
from tensorserve.kernels.contraction.explanation import PlanParameters
from tensorserve.kernels.operation import Declaration, TensorSpec

Schema = dict[str, Any]

_BINARY = {"schema": {"type": "string", "format": "binary"}}
_SHAPE = {"type": "array", "items": {"type": "integer", "minimum": 0}}
_SCALARS = [{"type": "number"}, {"type": "boolean"}, {"type": "string"}]


def _reference(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def _object(properties: Schema, required: Iterable[str]) -> Schema:
    return {"type": "object", "properties": properties, "required": list(required)}


_COMPONENTS: Schema = {
    "Data": {
        "description": 'Flat or nested values. "NaN", "Infinity" and "-Infinity" are strings.',
        "anyOf": [{"type": "array", "items": {"anyOf": [*_SCALARS, {"type": "array"}]}}, *_SCALARS],
    },
    "TensorObject": _object(
        {"dtype": {"enum": list(DTYPE_NAMES)}, "shape": _SHAPE, "data": _reference("Data")},
        ["data"],
    )
    | {"additionalProperties": False},
    "Tensor": {"anyOf": [_reference("TensorObject"), _reference("Data")]},
    "Error": _object(
        {"error": {"type": "string"}, "field": {"type": ["string", "null"]}}, ["error"]
    ),
}
_ERRORS = {
    status: {"description": text, "content": {JSON: {"schema": _reference("Error")}}}
    for status, text in {
        "400": "Unreadable body; any invalid request on /v2",
        "401": "No or wrong API key",
        "403": "The route is switched off",
        "404": "No such model",
        "408": "The upload was too slow",
        "413": "Over a limit; the message names the setting",
        "422": "An invalid value on /v1",
        "503": "Full, loading or draining",
        "504": "The deadline passed",
    }.items()
}
_PROTOCOL_TENSOR = {
    "name": {"type": "string"},
    "datatype": {"enum": list(DTYPES)},
    "shape": _SHAPE,
    "data": _reference("Data"),
    "parameters": {"type": "object"},
}
_INFER_BODY = {
    "schema": _object(
        {
            "id": {"type": "string"},
            "parameters": {"type": "object"},
            "inputs": {
                "type": "array",
                "items": _object(_PROTOCOL_TENSOR, ["name", "datatype", "shape"]),
            },
            "outputs": {"type": "array", "items": _object({"name": {"type": "string"}}, ["name"])},
        },
        ["inputs"],
    ),
    "example": {
        "inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 1, 1, 2], "data": [1, 2]}],
        "parameters": {"kernel_size": "1,1,2"},
    },
}


def _tensor_schema(spec: TensorSpec) -> Schema:
    tensor = _reference("Tensor")
    grouped = {
        "list": {"type": "array", "items": tensor},
        "dict": {"type": "object", "additionalProperties": tensor},
    }
    return (grouped[spec.group] if spec.group else tensor) | {"description": spec.description}


def _path_parameters(path: str, model: str) -> list[Schema]:
    examples = {"name": model, "version": "1"}
    return [
        {
            "name": name,
            "in": "path",
            "required": True,
            "schema": {"type": "string"},
            "example": examples[name],
        }
        for name in re.findall(r"{(\w+)}", path)
    ]


def _describe(path: str, model: str, operation: Declaration[Any]) -> Schema:
    parameters = operation.parameters.model_json_schema()
    request = _object(
        {spec.name: _tensor_schema(spec) for spec in operation.inputs} | parameters["properties"],
        [
            *(spec.name for spec in operation.inputs if spec.required),
            *parameters.get("required", []),
        ],
    )
    body: Schema = {
        "schema": request | {"additionalProperties": False},
        "example": operation.example,
    }
    outputs = {
        spec.name: _reference("TensorObject") | {"description": spec.description}
        for spec in operation.outputs
    }
    response = _object(
        outputs | {name: {"type": ["integer", "null"]} for name in operation.reports}, outputs
    )
    given = {JSON: body, NPY: _BINARY, NPZ: _BINARY} | (
        {"audio/*": _BINARY} if operation.inputs[0].audio else {}
    )
    made = {JSON: {"schema": response}, NPY: _BINARY, NPZ: _BINARY}
    if any(spec.audio for spec in operation.outputs):
        made[WAV] = _BINARY
    # Without their defaults, which Swagger UI would send alongside the body's values.
    query = [
        {
            "name": name,
            "in": "query",
            "explode": False,
            "description": "With a binary body.",
            "schema": {key: value for key, value in schema.items() if key != "default"},
        }
        for name, schema in parameters["properties"].items()
    ]
    return {
        "tags": ["v1"],
        "summary": operation.summary,
        "parameters": _path_parameters(path, model) + query,
        "requestBody": {"required": True, "content": given},
        "responses": {"200": {"description": "The result", "content": made}, **_ERRORS},
    }


def document(
    operations: Iterable[tuple[str, str, Declaration[Any]]], routes: Iterable[Route]
) -> Schema:
    """`operations` gives each path with an example model; `routes` are listed with less detail."""
    paths: Schema = {
        path: {"post": _describe(path, model, operation)} for path, model, operation in operations
    }
    plan_example = {"equation": "ab,bc,cd->ad", "shapes": [[64, 4], [4, 64], [64, 8]]}
    bodies = {
        "infer": _INFER_BODY,
        "plan": {"schema": PlanParameters.model_json_schema(), "example": plan_example},
    }
    for route in routes:
        if route.path in paths or "{task}" in route.path:
            continue
        entry: Schema = {
            "tags": [route.path.split("/")[1]],
            "parameters": _path_parameters(route.path, "avg_pool3d"),
            "responses": {"200": {"description": "Success"}, **_ERRORS},
        }
        if body := bodies.get(route.path.rpartition("/")[2]):
            entry["requestBody"] = {"required": True, "content": {JSON: body}}
        paths[route.path] = {"post" if "POST" in (route.methods or ()) else "get": entry}
    return {
        "openapi": "3.1.0",
        "info": {"title": "tensorserve", "version": version("tensorserve")},
        "paths": paths,
        "components": {
            "schemas": _COMPONENTS,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{}, {"key": []}],
    }
