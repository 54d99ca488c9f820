"""The calls that carry no tensors: metadata, statistics, the index, loading and unloading."""

from collections.abc import Iterable
from importlib.metadata import version as package_version

from tensorserve.codecs.protocol_tensors import DATATYPES
from tensorserve.dataplane.figures import VersionFigures
from tensorserve.dataplane.inference import Inference
from tensorserve.dataplane.plane import Control, DataPlane
from tensorserve.errors import BusyError
from tensorserve.kernels.arrays import FLOAT32
from tensorserve.kernels.errors import InvalidValueError, excerpt
from tensorserve.kernels.operation import TensorSpec
from tensorserve.models.repository.catalog import Entry, model_folders
from tensorserve.models.repository.served import ServedModel
from tensorserve.protocol import schema

SERVER = schema.ServerMetadata(
    name="tensorserve",
    version=package_version("tensorserve"),
    extensions=[
        "binary_tensor_data",
        "classification",
        "generate",
        "model_configuration",
        "model_repository",
        "parameters",
        "schedule_policy",
        "statistics",
    ],
)


async def find_model(
    plane: DataPlane, inference: Inference, name: str, version: str | None
) -> ServedModel:
    """Only a call that has to wait for its model takes a place."""
    if plane.store.is_settled(name):
        return plane.store.catalog.get(name, version)
    with inference:
        return await inference.find_model(name, version)


def ready_model(plane: DataPlane, name: str, version: str | None) -> ServedModel:
    """A model that is only being swapped stays ready."""
    if plane.draining or not (plane.store.is_settled(name) or plane.store.started.is_set()):
        raise BusyError("the server is loading or draining")
    return plane.store.catalog.get(name, version)


def model_metadata(plane: DataPlane, model: ServedModel) -> schema.ModelMetadata:
    def describe(spec: TensorSpec) -> schema.TensorMetadata:
        # Metadata has room for one datatype, and the built-in operations take several.
        dtype = spec.dtype if spec.dtype is not None and not spec.any_float else FLOAT32
        return schema.TensorMetadata(name=spec.name, datatype=DATATYPES[dtype], shape=[*spec.shape])

    operation = model.default_operation
    reported = [
        schema.TensorMetadata(name=name, datatype="INT64", shape=[1]) for name in operation.reports
    ]
    return schema.ModelMetadata(
        name=model.name,
        versions=list(plane.store.catalog.entries[model.name].versions),
        platform=model.platform,
        inputs=list(map(describe, operation.named_inputs.values())),
        outputs=[*map(describe, operation.outputs), *reported],
    )


async def statistics(
    plane: DataPlane, name: str | None = None, version: str | None = None
) -> schema.Statistics:
    figures = await plane.figures()
    return schema.Statistics(
        model_stats=[
            _version_statistics(model, number, figures.versions[model, number])
            for model, entry in plane.store.catalog.entries.items()
            for number in entry.versions
            if name in (None, model) and version in (None, number)
        ]
    )


def _duration(count: int, seconds: float = 0) -> schema.Duration:
    return schema.Duration(count=count, ns=int(seconds * 1e9))


def _version_statistics(name: str, version: str, figures: VersionFigures) -> schema.ModelStatistics:
    successes = figures.statuses[200]
    return schema.ModelStatistics(
        name=name,
        version=version,
        last_inference=int(figures.last_request * 1e3),
        inference_count=figures.rows,
        execution_count=figures.runs.total(),
        inference_stats=schema.InferStatistics(
            success=_duration(successes, figures.request_seconds.total),
            fail=_duration(figures.reasons.total(), figures.seconds["failed"]),
            queue=_duration(successes, figures.queue_seconds.total),
            compute_input=_duration(successes, figures.seconds["reading"]),
            compute_infer=_duration(successes, figures.compute_seconds.total),
            compute_output=_duration(successes, figures.seconds["writing"]),
        ),
        batch_stats=[
            schema.BatchStatistics(
                batch_size=rows,
                compute_input=_duration(count),
                compute_infer=_duration(count, figures.run_seconds[rows]),
                compute_output=_duration(count),
            )
            for rows, count in sorted(figures.runs.items())
        ],
    )


def index(plane: DataPlane, only_ready: bool) -> list[schema.IndexEntry]:
    """Also the folders that have appeared since the start."""
    store, rows = plane.store, []
    folders = dict.fromkeys(
        model_folders(plane.settings.model_repository), Entry(reason="not loaded")
    )
    for name, entry in (folders | store.catalog.entries).items():
        rows += [
            schema.IndexEntry(name=name, version=each, state="READY") for each in entry.versions
        ]
        unserved = entry.failed if entry.versions else {"": entry.reason}
        for version, reason in () if only_ready else unserved.items():
            if name in store.held and not entry.versions:
                rows.append(schema.IndexEntry(name=name, state="LOADING"))
            else:
                rows.append(
                    schema.IndexEntry(
                        name=name, version=version, state="UNAVAILABLE", reason=reason
                    )
                )
    return rows


def control(plane: DataPlane, parameters: Iterable[str]) -> Control:
    allowed = plane.control()
    for name in set(parameters) - {"unload_dependents"}:
        raise InvalidValueError(
            f"the parameter {excerpt(name)} is not supported; models come only from the repository"
        )
    return allowed
