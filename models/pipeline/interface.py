"""What a pipeline takes and gives, worked out from its steps' models and checked against them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import Field, WithJsonSchema, create_model

from tensorserve.kernels.errors import InvalidValueError, ModelError, NotFoundError, excerpt
from tensorserve.kernels.operation import Operation, Tensors, TensorSpec
from tensorserve.kernels.parameters import Parameters
from tensorserve.models.onnx.session import fits
from tensorserve.models.pipeline.definition import Definition, Step
from tensorserve.models.repository.kind import FindModel
from tensorserve.models.repository.served import ServedModel

_ANY_SHAPE = (-1,)


class Interface(NamedTuple):
    """Plain data, since a worker that starts later is handed this and does not work it out."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    reports: tuple[str, ...]
    parameters: dict[str, dict[str, Any]]
    """The JSON schema of each that callers may set."""
    required: frozenset[str]
    step_parameters: dict[int, list[str]]
    """Which of those each step takes."""
    labels: dict[str, list[str]]

    def parameter_model(self) -> type[Parameters]:
        """It only collects the values. The steps check them."""
        fields: dict[str, Any] = {
            name: (
                Annotated[Any, WithJsonSchema(schema)],
                Field(... if name in self.required else None),
            )
            for name, schema in self.parameters.items()
        }
        return create_model("PipelineParameters", __base__=Parameters, **fields)


class _Known(NamedTuple):
    spec: TensorSpec
    exact: bool
    """Whether its shape is a fact. The operations' shapes only illustrate."""


def _is_exact(model: ServedModel) -> bool:
    return model.platform.startswith("onnxruntime")


def work_out(
    name: str,
    definition: Definition,
    stored: Tensors,
    declared: Mapping[str, TensorSpec],
    find: FindModel,
) -> Interface:
    """`declared` are the inputs and outputs that an ensemble's configuration describes."""
    tracer = _Tracer(definition, stored, declared)
    for index in definition.order():
        step = definition.steps[index]
        try:
            _check_no_cycle([name], (step.model, step.version_name), find)
            tracer.add(index, step, find(step.model, step.version_name))
        except (InvalidValueError, NotFoundError, ModelError) as error:
            raise ModelError(f"{definition.label(index)}: {error}") from None
    return tracer.interface()


def _check_no_cycle(path: list[str], used: tuple[str, str | None], find: FindModel) -> None:
    name, version = used
    if name in path:
        raise ModelError(f"the pipelines form a cycle: {' -> '.join([*path, name])}")
    for further in find(name, version).uses:
        _check_no_cycle([*path, name], further, find)


class _Tracer:
    def __init__(
        self, definition: Definition, stored: Tensors, declared: Mapping[str, TensorSpec]
    ) -> None:
        self._definition, self._declared = definition, declared
        self._known = {
            name: _Known(TensorSpec(name, "", array.dtype, array.shape), True)
            for name, array in stored.items()
        }
        self._known |= {
            name: _Known(declared[name], False) for name in definition.inputs if name in declared
        }
        self._takers: dict[str, list[TensorSpec]] = {name: [] for name in definition.inputs}
        self._schemas: dict[str, dict[str, Any]] = {}
        self._required: set[str] = set()
        self._reports: list[str] = []
        self._step_parameters: dict[int, list[str]] = {}
        self._labels: dict[str, list[str]] = {}

    def add(self, index: int, step: Step, model: ServedModel) -> None:
        operation = model.operation(step.task)
        self._add_inputs(step, operation, _is_exact(model))
        self._add_parameters(index, step, operation)
        scalars = [TensorSpec(each, "", np.dtype(np.int64), (1,)) for each in operation.reports]
        offered = {spec.name: spec for spec in (*operation.outputs, *scalars)}
        for own, name in step.outputs.items():
            if own not in offered:
                raise ModelError(
                    f"there is no output {excerpt(own)}; it gives: {', '.join(offered)}"
                )
            self._known[name] = _Known(replace(offered[own], name=name), _is_exact(model))
            if name in self._definition.outputs:
                self._reports += operation.reports
                self._labels |= {name: list(model.labels[own])} if own in model.labels else {}

    def _add_inputs(self, step: Step, operation: Operation[Any], exact: bool) -> None:
        specs = operation.named_inputs
        listed = next((spec for spec in specs.values() if spec.group == "list"), None)
        for own, name in step.inputs.items():
            if (wanted := listed or specs.get(own)) is None:
                raise ModelError(f"there is no input {excerpt(own)}; it takes: {', '.join(specs)}")
            if name in self._known:
                _check_fit(self._known[name], wanted, exact)
            if name in self._takers:
                self._takers[name].append(wanted)
                if exact:
                    self._known.setdefault(name, _Known(replace(wanted, name=name), True))
        for own, spec in () if listed else specs.items():
            if spec.required and own not in step.inputs:
                raise ModelError(f"nothing is mapped to its input {excerpt(own)}")

    def _add_parameters(self, index: int, step: Step, operation: Operation[Any]) -> None:
        schema = operation.parameters.model_json_schema()
        missing = set(schema.get("required", ())) - step.parameters.keys()
        # An uploaded file brings its own rate, which must win over one that the step assumes.
        heard = any(
            name in self._takers and operation.named_inputs.get(own, TensorSpec("", "")).audio
            for own, name in step.inputs.items()
        )
        wanted = {*self._definition.parameters, *missing, *["sample_rate"] * heard}
        taken = {name: each for name, each in schema["properties"].items() if name in wanted}
        if "stream" in taken or step.parameters.get("stream"):
            raise ModelError("a step cannot stream")
        try:
            operation.parameters.check(step.parameters)
        except InvalidValueError as error:
            if error.field not in missing:
                raise
        self._schemas = taken | self._schemas
        self._required |= missing
        self._step_parameters[index] = list(taken)

    def interface(self) -> Interface:
        definition = self._definition
        for name in set(definition.parameters) - self._schemas.keys():
            raise ModelError(f"no step takes the parameter {excerpt(name)}")
        for name in self._schemas.keys() & definition.inputs:
            raise ModelError(f"{excerpt(name)} is both an input and a step's parameter")
        inputs = {name: self._input(name) for name in definition.inputs}
        outputs = [self._output(name, inputs) for name in dict.fromkeys(definition.outputs)]
        reports = [name for name in dict.fromkeys(self._reports) if name not in definition.outputs]
        return Interface(
            tuple(inputs.values()),
            tuple(outputs),
            () if self._declared else tuple(reports),
            self._schemas,
            frozenset(self._required),
            self._step_parameters,
            self._labels,
        )

    def _input(self, name: str) -> TensorSpec:
        if not (takers := self._takers[name]):
            raise ModelError(f"no step takes the input {excerpt(name)}")
        typed = (spec for spec in takers if spec.dtype is not None)
        spec = self._known[name].spec if name in self._known else next(typed, takers[0])
        required = name in self._definition.outputs or any(each.required for each in takers)
        audio = any(each.audio for each in takers)
        return replace(spec, name=name, required=required, audio=audio, group=None)

    def _output(self, name: str, inputs: Mapping[str, TensorSpec]) -> TensorSpec:
        made = self._known.get(name) or _Known(inputs[name], False)
        if name not in self._declared:
            return made.spec
        _check_fit(made._replace(exact=False), self._declared[name], exact=True)
        return replace(self._declared[name], audio=made.spec.audio)


def _check_fit(given: _Known, wanted: TensorSpec, exact: bool) -> None:
    """An ONNX model takes one type. The others convert numbers, or choose among floats."""
    spec = given.spec
    if wanted.dtype is None or spec.dtype is None:
        agrees = spec.holds_strings == wanted.holds_strings
    elif spec.any_float or wanted.any_float:
        agrees = spec.dtype.kind == wanted.dtype.kind
    else:
        agrees = spec.dtype == wanted.dtype if exact else spec.holds_strings == wanted.holds_strings
    if not agrees:
        kinds = [
            "text" if each.holds_strings else each.dtype or "numbers" for each in (spec, wanted)
        ]
        raise ModelError(
            f"{excerpt(spec.name)} is {kinds[0]}, but {wanted.name} must be {kinds[1]}"
        )
    if not (exact and given.exact) or {spec.shape, wanted.shape} & {_ANY_SHAPE, ()}:
        return
    both = tuple(map(max, spec.shape, wanted.shape))
    if not (fits(both, spec.shape) and fits(both, wanted.shape)):
        raise ModelError(
            f"{excerpt(spec.name)} has the shape {list(spec.shape)}, "
            f"but {wanted.name} must have {list(wanted.shape)}"
        )
