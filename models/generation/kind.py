"""Optimum's exports, as kinds of model in the repository."""

import logging
from typing import Any

from tensorserve.kernels.errors import CancelledError, TensorserveError
from tensorserve.kernels.operation import Operation
from tensorserve.kernels.runtime import Runtime
from tensorserve.models.generation import export
from tensorserve.models.generation.declaration import EXAMPLE_TEXT_MODEL, GENERATE
from tensorserve.models.generation.network import Network
from tensorserve.models.generation.settings import GENERATION_CONFIG
from tensorserve.models.generation.task import GenerateTask
from tensorserve.models.onnx.kind import ONNX, graph_file, serve_graph
from tensorserve.models.repository.kind import Kind, Loaded, Source

logger = logging.getLogger("tensorserve")


def _operations(source: Source, network: Network) -> dict[str, Operation[Any]]:
    task = GenerateTask(source.version, network)
    if reason := task.abilities.runs_alone_because:
        logger.warning("%r generates for each request alone, because %s", source.name, reason)
    return {GENERATE.name: task.operation}


def _load_several_files(source: Source, runtime: Runtime) -> Loaded:
    return Loaded(_operations(source, export.open_network(source.version, runtime)))


def _load_one_file(source: Source, runtime: Runtime) -> Loaded:
    """Both tasks share one copy of the weights. A graph that cannot generate keeps `infer`."""
    session = export.open_graph(graph_file(source), runtime)
    plain = serve_graph(session, source, runtime)
    if not export.takes_a_cache(session) and not (source.version / GENERATION_CONFIG).exists():
        return plain
    try:
        more = _operations(source, Network(None, session, session, runtime))
    except CancelledError:
        raise
    except Exception as error:  # However odd the graph is, it can be served as it is.
        known = isinstance(error, TensorserveError)
        reason = str(error) if known else f"{type(error).__name__}; the log has the details"
        where = source.name, source.version.name
        logger.error("%r version %s cannot generate: %s", *where, reason, exc_info=not known)
        return plain._replace(refusals={GENERATE.name: reason})
    return plain._replace(operations={**plain.operations, **more})


ONNX_THAT_MAY_GENERATE = ONNX._replace(load=_load_one_file)
TEXT_GENERATION = Kind(
    "text_generation",
    _load_several_files,
    recognises=lambda source: export.is_in_several_files(source.version),
    tasks=lambda: [(EXAMPLE_TEXT_MODEL, GENERATE)],
)
