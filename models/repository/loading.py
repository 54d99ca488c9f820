"""Loading a model folder of any kind."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tritonclient.grpc.model_config_pb2 import ModelConfig

from tensorserve.kernels.cancellation import check_cancelled
from tensorserve.kernels.errors import CancelledError, ModelError, TensorserveError, excerpt
from tensorserve.kernels.inference_mode import inference_mode
from tensorserve.kernels.runtime import Runtime
from tensorserve.models.repository import layout
from tensorserve.models.repository.effective_config import overruled, settle
from tensorserve.models.repository.kind import FindModel, ForeignModelError, Kind, Source, no_models
from tensorserve.models.repository.kinds import KINDS
from tensorserve.models.repository.served import ServedModel, Versions, serve
from tensorserve.models.repository.triton_config import FILE, read_config
from tensorserve.models.repository.warmup import warm_up

logger = logging.getLogger("tensorserve")

_FOREIGN_FILES = {
    "model.plan": "TensorRT",
    "model.py": "Python",
    "model.pt": "PyTorch",
    "model.savedmodel": "TensorFlow",
    "model.graphdef": "TensorFlow",
    "model.xml": "OpenVINO",
}


def _foreign(back_end: str) -> ForeignModelError:
    return ForeignModelError(f"it needs {excerpt(back_end)}, and tensorserve runs only ONNX models")


def used_models(folder: Path) -> set[str]:
    """The models that this one calls. A folder's faults are left for its load to report."""
    names: set[str] = set()
    with suppress(ModelError, OSError):
        config = read_config(folder)
        for version in _select(folder, config).values():
            with suppress(ModelError):
                source = Source(folder.name, version, config)
                names.update(name for name, _ in _kind(source).uses(source))
    return names


def selected_versions(folder: Path) -> dict[str, Path]:
    """The version folders that `load_versions` would read, lowest first."""
    selected = _select(folder, read_config(folder))
    return {number: path for number, path in selected.items() if path.is_dir()}


@inference_mode()
def load_versions(
    name: str,
    folder: Path,
    runtime: Runtime,
    find: FindModel = no_models,
    findings: Mapping[str, object] = {},
) -> Versions:
    """Every version that the policy selects, loaded and warm. Raises if there would be none."""
    config = read_config(folder, name)
    served: dict[str, ServedModel] = {}
    failed: dict[str, str] = {}
    foreign: list[ForeignModelError] = []
    for number, version in _select(folder, config).items():
        check_cancelled()
        try:
            served[number] = _load(
                Source(name, version, config, find, findings.get(number)), runtime
            )
        except CancelledError:
            raise
        except Exception as error:  # Whatever one version does, the others are served.
            foreign += [error] if isinstance(error, ForeignModelError) else []
            failed[number] = f"version {number}: {_reason(error)}"
    if not served:
        raise foreign[-1] if len(foreign) == len(failed) else ModelError("; ".join(failed.values()))
    for reason in failed.values():
        logger.error("%r cannot serve %s", name, reason)
    return Versions(served, failed)


def _reason(error: Exception) -> str:
    if isinstance(error, TensorserveError):
        return str(error)
    if isinstance(error, MemoryError):
        return "there is too little memory to load it"
    if isinstance(error, OSError):
        return f"cannot read it: {error.strerror}"
    logger.error("A model failed to load", exc_info=error)
    return f"{type(error).__name__}; the log has the details"


def _has_no_files(config: ModelConfig) -> bool:
    """An ensemble's version folder is empty, so git and object stores drop it."""
    return bool(config.HasField("ensemble_scheduling"))


def _select(folder: Path, config: ModelConfig) -> dict[str, Path]:
    """A version that the policy names is listed even if it is missing."""
    known = {"", *(back_end for kind in KINDS for back_end in kind.back_ends)}
    for back_end in (config.platform, config.backend):
        if back_end not in known:
            raise _foreign(back_end)
    if config.HasField("sequence_batching"):
        raise _foreign("sequence batching")
    numbers = list(layout.version_folders(folder)) or [1] * _has_no_files(config)
    if not numbers:
        raise ModelError(f"it has no numbered version folder; the layout is NAME/1/{layout.GRAPH}")
    policy = config.version_policy
    if policy.HasField("latest"):
        numbers = numbers[-max(1, policy.latest.num_versions) :]
    elif policy.HasField("specific"):
        wanted = sorted(set(policy.specific.versions))
        if not set(wanted) & set(numbers):
            raise ModelError(
                f"the version_policy in {FILE} selects {wanted}, but the versions are {numbers}"
            )
        numbers = wanted
    return {str(number): folder / str(number) for number in numbers}


def _load(source: Source, runtime: Runtime) -> ServedModel:
    name, version, asked = source.name, source.version, source.config
    if not version.is_dir() and not _has_no_files(asked):
        raise ModelError("version_policy names it, but it has no folder")
    kind = _kind(source)
    source = source._replace(config=settle(name, asked, kind.config_fields))
    operations, labels, findings, refusals = kind.load(source, runtime)
    labels = {**labels, **_read_labels(source)}
    model = serve(name, version.name, kind.name, operations, source.config, labels)
    warm_up(model.default_operation, source, runtime)
    return replace(model, uses=kind.uses(source), findings=findings, refusals=refusals)


def _kind(source: Source) -> Kind:
    if (source.version / layout.MANIFEST).exists():
        by_name = {kind.name: kind for kind in KINDS if not kind.recognises}
        name = layout.read_manifest(source.version).get("kind")
        if not isinstance(name, str) or name not in by_name:
            raise ModelError(
                f"{layout.MANIFEST} has the kind {excerpt(name)}, not {' or '.join(by_name)}"
            )
        return by_name[name]
    for kind in KINDS:
        if kind.recognises and kind.recognises(source):
            return kind
    for file, back_end in _FOREIGN_FILES.items():
        if (source.version / file).exists():
            raise _foreign(back_end)
    raise ModelError(f"it has no {source.config.default_model_filename or layout.GRAPH}")


def _read_labels(source: Source) -> dict[str, list[str]]:
    labels = {}
    for output in source.config.output:
        if not output.label_filename:
            continue
        try:
            content = layout.read_inside(source.version.parent, output.label_filename)
            labels[output.name] = [
                line.decode("utf-8-sig", errors="replace") for line in content.splitlines()
            ]
        except ModelError as error:
            overruled(source.name, f"gives {output.name!r} labels", f"it has none: {error}")
            output.ClearField("label_filename")
    return labels
