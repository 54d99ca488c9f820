"""Pipelines and Triton's ensembles, as kinds of model in the repository."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np

from tensorserve.kernels.arrays import Array, as_array, contiguous
from tensorserve.kernels.errors import ModelError, excerpt
from tensorserve.kernels.operation import (
    UNKNOWN_COST,
    CallModel,
    Finished,
    Job,
    Operation,
    Results,
    Tensors,
    TensorSpec,
)
from tensorserve.kernels.parameters import Parameters
from tensorserve.kernels.runtime import Runtime
from tensorserve.models.pipeline.definition import Definition, from_ensemble, from_manifest
from tensorserve.models.pipeline.ensemble import EnsembleSignature
from tensorserve.models.pipeline.execution import Pipeline
from tensorserve.models.pipeline.interface import Interface, work_out
from tensorserve.models.repository.effective_config import DATA_TYPES, overruled
from tensorserve.models.repository.kind import ForeignModelError, Kind, Loaded, Source


def _read_stored(source: Source, name: str) -> Array:
    # The name picks from a listing and is never joined to a path, so it cannot escape.
    file = next((path for path in source.version.glob("*.npy") if path.stem == name), None)
    if not file:
        raise ModelError(
            f"the tensor {excerpt(name)} is no input, no step's output and no .npy in the folder"
        )
    try:
        array = contiguous(as_array(np.load(file), name))
    except (ValueError, EOFError) as error:
        raise ModelError(f"cannot read {file.name}: {error}") from None
    if array.dtype.kind == "U":
        array = array.astype(object)
    if array.dtype not in DATA_TYPES and array.dtype.char not in "FD":
        raise ModelError(f"{file.name} has the dtype {array.dtype}, which no model takes")
    array.flags.writeable = False
    return array


def _needs_a_server() -> Results:
    raise ModelError("a pipeline runs only in a server, which has its steps' models")


def _assemble(source: Source, definition: Definition, ensemble: EnsembleSignature | None) -> Loaded:
    stored = {name: _read_stored(source, name) for name in definition.stored_names()}
    declared: dict[str, TensorSpec] = ensemble.inner_specs if ensemble else {}
    interface = cast(Interface | None, source.findings) or work_out(
        source.name, definition, stored, declared, source.find
    )
    pipeline = Pipeline(definition, stored, interface.step_parameters)
    if source.config.model_warmup:
        overruled(source.name, "has a warm-up", "a pipeline's models are warmed by their own")
        source.config.ClearField("model_warmup")

    def plan(tensors: Tensors, parameters: Parameters, runtime: Runtime) -> Job:
        values = {name: getattr(parameters, name) for name in parameters.model_fields_set}
        given = ensemble.inward(tensors) if ensemble else tensors

        async def compose(call: CallModel) -> Finished:
            results, scalars = await pipeline.run(given, values, call)
            return Finished(ensemble.outward(results) if ensemble else results, scalars)

        return Job(UNKNOWN_COST, _needs_a_server, compose=compose)

    outer: Callable[[TensorSpec], TensorSpec] = (
        ensemble.outer_spec if ensemble else lambda spec: spec
    )
    operation: Operation[Any] = Operation(
        "infer",
        "Run the pipeline",
        interface.parameter_model(),
        tuple(map(outer, interface.inputs)),
        tuple(map(outer, interface.outputs)),
        reports=interface.reports,
        planner=plan,
    )
    return Loaded({"infer": operation}, interface.labels, interface)


def _load_pipeline(source: Source, runtime: Runtime) -> Loaded:
    return _assemble(source, from_manifest(source.version), None)


def _load_ensemble(source: Source, runtime: Runtime) -> Loaded:
    """A Triton repository often has ensembles with Python steps, which must not block the rest."""
    try:
        return _assemble(source, from_ensemble(source.config), EnsembleSignature(source.config))
    except ModelError as error:
        raise ForeignModelError(f"the ensemble cannot be served: {error}") from None


def _uses(definition: Definition) -> list[tuple[str, str | None]]:
    return [(step.model, step.version_name) for step in definition.steps]


PIPELINE = Kind(
    "pipeline", _load_pipeline, uses=lambda source: _uses(from_manifest(source.version))
)
ENSEMBLE = Kind(
    "ensemble",
    _load_ensemble,
    recognises=lambda source: source.config.platform == "ensemble",
    back_ends=frozenset({"ensemble"}),
    config_fields=frozenset({"max_batch_size", "input", "output", "ensemble_scheduling"}),
    uses=lambda source: [
        (step.model_name, str(step.model_version) if step.model_version > 0 else None)
        for step in source.config.ensemble_scheduling.step
    ],
)
