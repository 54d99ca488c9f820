"""Reading a user's graph, and the little that is changed in it."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

SMALL_TENSOR = 64
"""Elements. Shapes, axes and scales are no longer, and weights are."""


def read_graph(path: Path) -> ModelProto | None:
    """None for ONNX Runtime's own format, and for a file that it will refuse."""
    try:
        model = onnx.load_model(path, "protobuf", load_external_data=False)
    except DecodeError:
        return None
    return model if model.HasField("graph") else None


def outline(model: ModelProto) -> ModelProto:
    """The graph with its functions inlined and no weights. This empties `model`'s own."""
    for graph in (model.graph, *(each for node in nodes(model.graph) for each in subgraphs(node))):
        held = (each.t for node in graph.node for each in node.attribute if each.HasField("t"))
        for tensor in (*graph.initializer, *held):
            if math.prod(tensor.dims) > SMALL_TENSOR:
                bare = TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)
                tensor.CopyFrom(bare)
                tensor.data_location = TensorProto.EXTERNAL
    # Protobuf frees a message's memory only with the whole message.
    model = ModelProto.FromString(model.SerializeToString())
    try:
        return onnx.inliner.inline_local_functions(model) if model.functions else model
    except (RuntimeError, onnx.checker.ValidationError):
        return model  # Its functions then count as unknown operators.


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [each.g for each in node.attribute if each.HasField("g")]


def nodes(graph: GraphProto) -> Iterator[NodeProto]:
    """Those of its subgraphs too."""
    for node in graph.node:
        yield node
        for each in subgraphs(node):
            yield from nodes(each)


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    given = (helper.get_attribute_value(each) for each in node.attribute if each.name == name)
    return next(given, default)


def unzip_maps(graph: GraphProto) -> dict[str, list[str]]:
    """Make each output that is a ZipMap's maps the tensor that they come from; give its classes."""
    classes = {}
    makers = {name: node for node in graph.node for name in node.output}
    for output in graph.output:
        chain = [makers[output.name]] if output.name in makers else []
        while chain and chain[-1].op_type == "Identity" and chain[-1].input[0] in makers:
            chain.append(makers[chain[-1].input[0]])
        if not chain or (chain[-1].domain, chain[-1].op_type) != ("ai.onnx.ml", "ZipMap"):
            continue
        zip_map = chain[-1]
        strings = [
            each.decode(errors="replace") for each in attribute(zip_map, "classlabels_strings", [])
        ]
        names = strings or list(map(str, attribute(zip_map, "classlabels_int64s", [])))
        classes[output.name] = names
        output.type.CopyFrom(helper.make_tensor_type_proto(TensorProto.FLOAT, [None, len(names)]))
        chain[0].CopyFrom(helper.make_node("Identity", zip_map.input, [output.name]))
    if classes:
        used = prune(graph, [each.name for each in graph.output])
        noted = [each for each in graph.value_info if each.name not in classes]
        for field, kept in ("node", used), ("value_info", noted):
            del getattr(graph, field)[:]
            getattr(graph, field).extend(kept)
    return classes


def prune(graph: GraphProto, outputs: list[str]) -> list[NodeProto]:
    """The nodes that these outputs need, in their order."""
    needed, kept = set(outputs), []
    for node in reversed(graph.node):
        if not needed.isdisjoint(node.output):
            kept.append(node)
            needed.update(names_read(node))
    return kept[::-1]


def names_read(node: NodeProto) -> set[str]:
    """With those that its subgraphs read, which may be from outside."""
    names = set(node.input)
    for graph in subgraphs(node):
        names.update(each.name for each in graph.output)
        names.update(name for inner in graph.node for name in names_read(inner))
    return names - {""}
