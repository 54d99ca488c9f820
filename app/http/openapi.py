"""The OpenAPI document: FastAPI's for its own routes, and ours for those with tensors."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from fastapi.openapi.utils import get_openapi
from pydantic import TypeAdapter
from starlette.routing import BaseRoute

from tensorserve.codecs.dtypes import DTYPES_BY_NAME
from tensorserve.http import v1, v2
from tensorserve.http.exchange import JSON
from tensorserve.http.json_route import ERRORS
from tensorserve.http.reply import EVENTS
from tensorserve.http.v1_codec import NPY, NPZ, WAV
from tensorserve.kernels.operation import Declaration, TensorSpec
from tensorserve.models.generation.declaration import EXAMPLE_TEXT_MODEL, GENERATE
from tensorserve.models.repository.catalog import BUILT_IN
from tensorserve.models.repository.kinds import documented_tasks
from tensorserve.protocol import management, schema

Schema = dict[str, Any]

_BINARY = {"schema": {"type": "string", "format": "binary"}}
_SHAPE = {"type": "array", "items": {"type": "integer", "minimum": 0}}
_SCALARS = [{"type": "number"}, {"type": "boolean"}, {"type": "string"}]
_STRING: Schema = {"type": "string"}
_FINISH_REASON: Schema = {"enum": ["stop", "length"]}
_EVENTS = {
    "schema": _STRING
    | {"description": "Each event is a reply for one piece. The last has the finish_reason."}
}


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
        {"dtype": {"enum": list(DTYPES_BY_NAME)}, "shape": _SHAPE, "data": _reference("Data")},
        ["data"],
    )
    | {"additionalProperties": False},
    "Tensor": {"anyOf": [_reference("TensorObject"), _reference("Data")]},
}
_EXAMPLE_MODEL = "avg_pool3d"
_INFER_EXAMPLE = {
    "inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 1, 1, 2], "data": [1, 2]}],
    "parameters": {"kernel_size": "1,1,2"},
}


def _post(
    tag: str, summary: str, given: Schema, made: Schema, query: Sequence[Schema] = ()
) -> Schema:
    errors = {
        str(status): {
            "description": each["description"],
            "content": {JSON: {"schema": _reference("Error")}},
        }
        for status, each in ERRORS.items()
    }
    return {
        "tags": [tag],
        "summary": summary,
        "parameters": list(query),
        "requestBody": {"required": True, "content": given},
        "responses": {"200": {"description": "The result", "content": made}, **errors},
    }


def _tensor_schema(spec: TensorSpec) -> Schema:
    tensor = _reference("Tensor")
    grouped = {
        "list": {"type": "array", "items": tensor},
        "dict": {"type": "object", "additionalProperties": tensor},
    }
    return (grouped[spec.group] if spec.group else tensor) | {"description": spec.description}


def _describe(operation: Declaration[Any]) -> Schema:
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
            "description": "For a binary body. It replaces the same name in a JSON body.",
            "schema": {key: value for key, value in schema.items() if key != "default"},
        }
        for name, schema in parameters["properties"].items()
    ]
    return _post("v1", operation.summary, given, made, query)


def _describe_generation(task: Declaration[Any]) -> Schema:
    entry = _describe(task)
    given = entry["requestBody"]["content"][JSON]["schema"]["properties"]
    given["prompt"] = {"type": "string", "description": given["prompt"]["description"]}
    made = entry["responses"]["200"]["content"]
    made[JSON]["schema"]["properties"] |= {"text": _STRING, "finish_reason": _FINISH_REASON}
    made[EVENTS] = _EVENTS
    return entry


def _describe_generate_extension(streams: bool) -> Schema:
    parameters = GENERATE.parameters.model_json_schema()["properties"]
    del parameters["stream"]
    request = {"id": _STRING, "text_input": _STRING, "parameters": _object(parameters, ())}
    example = {"text_input": GENERATE.example["prompt"], "parameters": {"max_new_tokens": 20}}
    given = {JSON: {"schema": _object(request, ["text_input"]), "example": example}}
    if streams:
        return _post("v2", "Generate text, a token at a time", given, {EVENTS: _EVENTS})
    always = dict.fromkeys(("model_name", "model_version", "text_output"), _STRING)
    always |= {"ids": _SHAPE, "finish_reason": _FINISH_REASON}
    response = _object(always | {"id": _STRING, "seed": {"type": "integer"}}, always)
    return _post("v2", GENERATE.summary, given, {JSON: {"schema": response}})


def _describe_any_model() -> Schema:
    def by_name(tensor: str) -> Schema:
        return {"schema": {"type": "object", "additionalProperties": _reference(tensor)}}

    binary = {NPY: _BINARY, NPZ: _BINARY}
    given = {JSON: by_name("Tensor") | {"example": {"x": [2, 3]}}}
    summary = "Run an ONNX model on its inputs by name"
    return _post("v1", summary, given | binary, {JSON: by_name("TensorObject")} | binary)


def _describe_protocol() -> Schema:
    binary = {"application/octet-stream": _BINARY}
    given = {JSON: {"schema": _reference("InferRequest"), "example": _INFER_EXAMPLE}}
    made = {JSON: {"schema": _reference("InferResponse")}}
    return _post("v2", "Run any model or operation", given | binary, made | binary)


def _tensor_routes() -> Iterator[tuple[str, str, Schema]]:
    """Each path with an example model. None is the repository's, since this needs no API key."""
    for name, model in BUILT_IN.items():
        yield f"/v1/{name}", name, _describe(model.default_operation)
    for path in v1.MODEL_PATHS:
        for name, task in documented_tasks():
            describe = _describe_generation if task is GENERATE else _describe
            yield f"{path}/{task.name}", name, describe(task)
        yield f"{path}/infer", "square", _describe_any_model()
    for path in v2.MODEL_PATHS:
        yield f"{path}/infer", _EXAMPLE_MODEL, _describe_protocol()
        yield f"{path}/generate", EXAMPLE_TEXT_MODEL, _describe_generate_extension(False)
        yield f"{path}/generate_stream", EXAMPLE_TEXT_MODEL, _describe_generate_extension(True)


def _name_path_parameters(path: str, entry: Schema, model: str) -> None:
    examples = {"name": model, "version": "1"}
    entry["parameters"] = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        | {"example": examples[name]}
        for name in re.findall(r"{(\w+)}", path)
    ] + [each for each in entry.get("parameters", ()) if each["in"] != "path"]


def document(routes: Sequence[BaseRoute]) -> Schema:
    made = get_openapi(title="tensorserve", version=management.SERVER.version, routes=routes)
    for path, methods in made["paths"].items():
        for entry in methods.values():
            _name_path_parameters(path, entry, _EXAMPLE_MODEL)
    paths = {}
    for path, model, entry in _tensor_routes():
        _name_path_parameters(path, entry, model)
        paths[path] = {"post": entry}
    messages = TypeAdapter(schema.InferRequest | schema.InferResponse).json_schema(
        ref_template=_reference("{model}")["$ref"]
    )
    components = {
        "schemas": _COMPONENTS | messages["$defs"] | made["components"]["schemas"],
        "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
    }
    return made | {
        # Relative to this document, so that it holds under any prefix.
        "servers": [{"url": "."}],
        "paths": paths | made["paths"],
        "components": components,
        "security": [{}, {"key": []}],
    }
