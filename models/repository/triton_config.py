"""What tensorserve reads of Triton's `config.pbtxt`."""

import logging
from pathlib import Path
from typing import NamedTuple

from google.protobuf import text_format

from tensorserve.kernels.errors import ModelError
from tensorserve.models.repository.layout import GRAPH

logger = logging.getLogger("tensorserve")

FILE = "config.pbtxt"
_SUPPORTED = {"name", "platform", "backend", "max_batch_size", "default_model_filename"}
_SUPPORTED |= {"dynamic_batching", "input", "output"}
_SUPPORTED |= {
    f"{io}.{part}" for io in ("input", "output") for part in ("name", "data_type", "dims")
}
_ONNX_BACK_ENDS = {"", "onnxruntime", "onnxruntime_onnx"}


class TritonConfig(NamedTuple):
    max_batch_size: int = 0
    """Above 0, the first axis of every input and output is a batch."""
    graph_file: str = GRAPH
    foreign_back_end: str | None = None


def read_config(model: Path) -> TritonConfig:
    if not (model / FILE).exists():
        return TritonConfig()
    try:
        fields = _scan((model / FILE).read_text("utf-8-sig"))
        max_batch_size = int(fields.get("max_batch_size") or 0)
    except (text_format.ParseError, ValueError, OSError) as error:
        raise ModelError(f"cannot read {FILE}: {error}") from None
    for back_end in {fields.get("platform", ""), fields.get("backend", "")} - _ONNX_BACK_ENDS:
        return TritonConfig(foreign_back_end=back_end)
    if "sequence_batching" in fields:
        return TritonConfig(foreign_back_end="sequence batching")
    unsupported = [
        name
        for name in fields
        if name not in _SUPPORTED and name.rpartition(".")[0] in {"", *_SUPPORTED}
    ]
    if unsupported:
        logger.warning(
            "%r: these parts of %s have no effect: %s", model.name, FILE, ", ".join(unsupported)
        )
    graph_file = fields.get("default_model_filename") or GRAPH
    if Path(graph_file).name != graph_file or graph_file == "..":
        raise ModelError("default_model_filename must be a file name, not a path")
    return TritonConfig(max_batch_size, graph_file)


def _scan(text: str) -> dict[str, str]:
    """Every field's dotted name and last scalar value. Parsing would need Triton's whole schema."""
    tokens = text_format.Tokenizer(text.splitlines())
    fields: dict[str, str] = {}

    def message(prefix: str, end: str) -> None:
        while not (tokens.TryConsume(end) if end else tokens.AtEnd()):
            name = prefix + tokens.ConsumeIdentifier()
            fields.setdefault(name, "")
            tokens.TryConsume(":")
            value(name)
            _ = tokens.TryConsume(",") or tokens.TryConsume(";")

    def value(name: str) -> None:
        if tokens.AtEnd():
            raise ValueError("the file ends too soon")
        if tokens.TryConsume("["):
            while not tokens.TryConsume("]"):
                value(name)
                tokens.TryConsume(",")
        elif tokens.TryConsume("{"):
            message(f"{name}.", "}")
        elif tokens.TryConsume("<"):
            message(f"{name}.", ">")
        elif tokens.token[0] in "\"'":
            fields[name] = tokens.ConsumeString()
        else:
            fields[name] = tokens.token
            tokens.NextToken()

    message("", "")
    return fields
