"""Sparing attention two copies of its keys at every step.

PyTorch exports attention as (Q s) (Kᵀ s), and K is the whole cache. As (Q s s) Kᵀ, ONNX Runtime
reads K where it lies.
"""

import math

from onnx import GraphProto, NodeProto, helper, numpy_helper

from tensorserve.models.onnx.graph import attribute, names_read


def scale_queries_only(graph: GraphProto) -> None:
    makers = {name: node for node in graph.node for name in node.output}
    bypassed = set()
    for index, product in reversed(list(enumerate(graph.node))):
        scaling = makers.get(product.input[1]) if product.op_type == "MatMul" else None
        if not scaling or scaling.op_type != "Mul" or scaling.input[0] not in makers:
            continue
        keys, factor = scaling.input
        if makers[keys].op_type == "Transpose" and _is_one_number(factor, makers):
            scaled = f"tensorserve.scaled.{product.output[0]}"
            queries, product.input[:] = product.input[0], [scaled, keys]
            graph.node.insert(index, helper.make_node("Mul", [queries, factor], [scaled]))
            bypassed.add(scaling.output[0])
    # ONNX Runtime fuses a transposition only if nothing else reads it, even to no end.
    unread = bypassed.difference([each.name for each in graph.output], *map(names_read, graph.node))
    for index, node in reversed(list(enumerate(graph.node))):
        if not unread.isdisjoint(node.output):
            del graph.node[index]


def _is_one_number(name: str, makers: dict[str, NodeProto]) -> bool:
    """As a given scale is, and one that is computed from the last size of a shape."""
    if not (node := makers.get(name)):
        return False
    if node.op_type in ("Sqrt", "Cast", "Div"):
        return all(_is_one_number(each, makers) for each in node.input)
    if node.op_type == "Slice" and len(node.input) == 3:
        source, start = (makers.get(each) for each in node.input[:2])
        return bool(source and source.op_type == "Shape") and _one_value(start) == -1
    return _one_value(node) is not None


def _one_value(node: NodeProto | None) -> object:
    tensor = attribute(node, "value") if node and node.op_type == "Constant" else None
    if tensor is None or len(tensor.dims) > 1 or math.prod(tensor.dims) != 1:
        return None
    return None if tensor.external_data else numpy_helper.to_array(tensor).item()
