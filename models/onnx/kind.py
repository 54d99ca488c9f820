"""Plain ONNX files, as a kind of model in the repository."""

from pathlib import Path

from tensorserve.kernels.errors import ModelError
from tensorserve.kernels.runtime import Runtime
from tensorserve.models.onnx.model import OnnxModel
from tensorserve.models.onnx.session import OnnxSession
from tensorserve.models.repository.kind import Kind, Loaded, Source
from tensorserve.models.repository.layout import GRAPH


def graph_file(source: Source) -> Path:
    name = source.config.default_model_filename or GRAPH
    if Path(name).name != name or name == "..":
        raise ModelError("default_model_filename must be a file name, not a path")
    path = source.version / name
    # Triton keeps a model with external weights in a folder of the file's name.
    return path / GRAPH if path.is_dir() else path


def _load(source: Source, runtime: Runtime) -> Loaded:
    return serve_graph(OnnxSession(graph_file(source), runtime), source, runtime)


def serve_graph(session: OnnxSession, source: Source, runtime: Runtime) -> Loaded:
    model, config = OnnxModel(session, source, runtime), source.config
    config.default_model_filename = config.default_model_filename or GRAPH
    if model.merges:
        config.dynamic_batching.SetInParent()
    elif config.HasField("dynamic_batching"):
        # Priorities and queue policies still hold, but there is no batch to wait for.
        config.dynamic_batching.ClearField("max_queue_delay_microseconds")
        config.dynamic_batching.ClearField("preferred_batch_size")
        if not config.dynamic_batching.ListFields():
            config.ClearField("dynamic_batching")
    return Loaded({"infer": model.operation}, model.classes)


ONNX = Kind(
    "onnxruntime_onnx",
    _load,
    recognises=lambda source: graph_file(source).exists(),
    back_ends=frozenset({"onnxruntime", "onnxruntime_onnx"}),
    config_fields=frozenset(
        {
            "max_batch_size",
            "input",
            "output",
            "batch_input",
            "batch_output",
            "default_model_filename",
        }
    ),
)
