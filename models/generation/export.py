"""Opening the graphs of a folder that Optimum has exported."""

from pathlib import Path

from onnx import ModelProto

from tensorserve.kernels.errors import ModelError
from tensorserve.kernels.runtime import Runtime
from tensorserve.models.generation.key_scaling import scale_queries_only
from tensorserve.models.generation.last_logits import FIRST_POSITION, add_first_position
from tensorserve.models.generation.network import PAST, Network
from tensorserve.models.onnx.session import OnnxSession
from tensorserve.models.repository.layout import GRAPH

_ENCODER, _MERGED = "encoder_model.onnx", "decoder_model_merged.onnx"
_FIRST, _LATER = "decoder_model.onnx", "decoder_with_past_model.onnx"


def is_in_several_files(version: Path) -> bool:
    return any((version / name).exists() for name in (_ENCODER, _MERGED, _FIRST, _LATER))


def open_graph(path: Path, runtime: Runtime) -> OnnxSession:
    """Any graph. One that may read a prompt is made ready for that, and still serves `infer`."""
    return OnnxSession(path, runtime, _adapt)


def _adapt(model: ModelProto) -> list[str]:
    caches = any(each.name.startswith("present.") for each in model.graph.output)
    if not caches or not add_first_position(model):
        return []
    scale_queries_only(model.graph)
    return [FIRST_POSITION]


def takes_a_cache(session: OnnxSession) -> bool:
    return any(name.startswith(PAST) for name in session.inputs)


def open_network(version: Path, runtime: Runtime) -> Network:
    present = {file.name for file in version.iterdir()}
    choices = [GRAPH], [_FIRST, _LATER], [_MERGED], [_FIRST]
    names = next((names for names in choices if present.issuperset(names)), None)
    if not names:
        raise ModelError(f"it has no {GRAPH}, no {_MERGED}, and not both {_FIRST} and {_LATER}")
    paired = _ENCODER in present and names != [GRAPH]
    encoder = OnnxSession(version / _ENCODER, runtime) if paired else None
    # After an encoder, a decoder reads one token at a time.
    first = OnnxSession(version / names[0], runtime, None if paired else _adapt)
    later = OnnxSession(version / names[1], runtime) if names[1:] else first
    return Network(encoder, first, later, runtime)
