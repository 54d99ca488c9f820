"""What a node's failure can depend on. ONNX Runtime names the node, but not whose fault it is."""

import re
from collections.abc import Collection, Iterator
from enum import IntEnum
from typing import NamedTuple

from onnx import GraphProto, NodeProto, TensorProto

from tensorserve.models.onnx.graph import names_read, subgraphs

_NODE = re.compile(r"while running (\w+) node\. Name:'(.*?)' Status Message")

_SHAPED_BY = {
    **dict.fromkeys(("Compress", "ConstantOfShape", "NonMaxSuppression", "NonZero", "Range"), 0),
    **dict.fromkeys(("ImageDecoder", "Loop", "StringNormalizer", "StringSplit", "Unique"), 0),
    **dict.fromkeys(("Expand", "OneHot", "Pad", "Reshape", "Resize", "Slice", "Split", "Tile"), 1),
    **dict.fromkeys(("AffineGrid", "CenterCropPad", "Col2Im", "DFT", "STFT", "TopK"), 1),
    **dict.fromkeys(("SplitToSequence", "Squeeze", "Unsqueeze", "Upsample", "MaxUnpool"), 1),
}
"""Operators whose result's shape depends on the values of this input or of a later one."""
_CHECKS = {
    **dict.fromkeys(("Gather", "GatherElements", "GatherND", "ArrayFeatureExtractor"), 1),
    **dict.fromkeys(("Scatter", "ScatterElements", "ScatterND", "TensorScatter"), 1),
    **dict.fromkeys(("CumSum", "Div", "Mod", "ReverseSequence", "RoiAlign", "MaxRoiPool"), 1),
    **dict.fromkeys(("SequenceAt", "SequenceErase", "SequenceInsert"), 1),
    **dict.fromkeys(("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"), 1),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), 4),
    "RotaryEmbedding": 3,
    "OneHotEncoder": 0,
}
"""Operators that refuse some values of this input or of a later one, as indices or divisors."""


class Cause(IntEnum):
    GRAPH = 0
    """The node fails whenever it is reached."""
    SHAPES = 1
    """It could run on inputs of another shape."""
    VALUES = 2
    """It could run on other values."""


class Failure(NamedTuple):
    cause: Cause
    always_reached: bool


class _Reach(NamedTuple):
    """How far the inputs decide a tensor's shape, and its values."""

    shape: Cause = Cause.GRAPH
    values: Cause = Cause.GRAPH


def diagnose(graph: GraphProto | None, given: Collection[str], reason: str) -> Failure:
    """`given` are the inputs that were fed, and `reason` is ONNX Runtime's message."""
    path = _NODE.findall(reason)
    if not path:
        return Failure(Cause.GRAPH, always_reached=False)
    operator, name = path[-1]
    if graph is None:
        checks = operator in _CHECKS or operator in _SHAPED_BY
        return Failure(Cause.VALUES if checks else Cause.SHAPES, len(path) == 1)
    scope = {}
    for each in graph.input:
        if each.name in given:
            tensor = each.type.tensor_type
            fixed = tensor.HasField("shape") and all(
                size.dim_value > 0 for size in tensor.shape.dim
            )
            scope[each.name] = _Reach(Cause.GRAPH if fixed else Cause.SHAPES, Cause.VALUES)
    text = any(each.type.tensor_type.elem_type == TensorProto.STRING for each in graph.input)
    causes = list(_causes(graph, scope, text))
    alike = [(node, cause) for node, cause in causes if node.op_type == operator]
    suspects = [cause for node, cause in alike if node.name == name] or [each for _, each in alike]
    if not suspects:
        # The optimizer has fused several nodes. Only embeddings check their values.
        shapes = [each.shape for each in scope.values()]
        suspects = [Cause.VALUES] if "Embed" in operator or "Gather" in operator else shapes
    return Failure(max(suspects, default=Cause.GRAPH), len(path) == 1)


def _causes(
    graph: GraphProto, scope: dict[str, _Reach], text: bool
) -> Iterator[tuple[NodeProto, Cause]]:
    for node in graph.node:
        operator = node.op_type
        read = [scope.get(name, _Reach()) for name in names_read(node)]
        shape = max((each.shape for each in read), default=Cause.GRAPH)
        values = max((each.values for each in read), default=Cause.GRAPH)
        foreign = node.domain not in ("", "ai.onnx", "ai.onnx.ml")
        shaped_by = 1 if operator.startswith("Reduce") else _SHAPED_BY.get(operator)
        shape = max(shape, _steering(node, scope, shaped_by))
        checks = 0 if foreign or (text and operator == "Cast") else _CHECKS.get(operator)
        missing = operator == "OptionalGetElement"
        yield node, Cause.VALUES if missing else max(shape, _steering(node, scope, checks))
        for inner in subgraphs(node):
            scope |= {each.name: _Reach(shape, values) for each in inner.input}
            yield from _causes(inner, scope, text)
            shape = max(shape, *(scope.get(each.name, _Reach()).shape for each in inner.output))
        if operator == "If":
            shape = max(shape, _steering(node, scope, 0))
        reach = _Reach(shape, shape if operator in ("Shape", "Size") else max(shape, values))
        scope |= dict.fromkeys(filter(None, node.output), reach)


def _steering(node: NodeProto, scope: dict[str, _Reach], first: int | None) -> Cause:
    names = [] if first is None else node.input[first:]
    return max((scope.get(name, _Reach()).values for name in names), default=Cause.GRAPH)
