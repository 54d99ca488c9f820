"""A proof from the graph that no row's result depends on another row.

The rows are followed from the inputs to the outputs, through every node. Sizes are symbolic, so the
proof holds for all values and shapes. What has no rule is not proven.
"""

import math
from collections import ChainMap
from collections.abc import Mapping, MutableMapping
from contextlib import suppress

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, helper, numpy_helper

from tensorserve.kernels.arrays import Shape
from tensorserve.kernels.errors import excerpt
from tensorserve.models.onnx.graph import (
    SMALL_TENSOR,
    attribute,
    names_read,
    nodes,
    prune,
    subgraphs,
)
from tensorserve.models.onnx.rows.folding import INDEX_TYPES, fold
from tensorserve.models.onnx.rows.rules import RULES
from tensorserve.models.onnx.rows.shaping import SHAPING
from tensorserve.models.onnx.rows.values import (
    ROWS,
    Product,
    Size,
    Step,
    UnprovenError,
    Value,
    counts_rows,
    known_shape,
    require,
    unknown,
)

Scope = MutableMapping[str, Value]
_RANDOM = ("Random", "Bernoulli", "Multinomial")
_ABSENT = Value(-1)
"""An optional input. A request that gives one runs alone."""


def screen(model: ModelProto, inputs: Mapping[str, Shape | None], outputs: list[str]) -> None:
    """Raise UnprovenError unless rows are independent. `inputs` have them on their first axis."""
    scope: Scope = {each.name: _ABSENT for each in model.graph.input}
    for each in model.graph.input:
        if each.name in inputs:
            shape = inputs[each.name]
            require(shape, f"the input {excerpt(each.name)} has no known first axis")
            sizes = (unknown() if size < 0 else size for size in (shape or ())[1:])
            scope[each.name] = Value(each.type.tensor_type.elem_type, (ROWS, *sizes))
    for name, value in zip(outputs, _Walk(model).graph(model.graph, scope, outputs), strict=True):
        require(
            (value.axis, value.turns) == (0, 1),
            f"the first axis of the output {excerpt(name)} is not the batch",
        )


class _Walk:
    def __init__(self, model: ModelProto) -> None:
        self._opsets = {_domain(each.domain): each.version for each in model.opset_import}
        self._sizes: dict[str, Size] = {}
        """By the names under which ONNX's inference passes them on."""

    def graph(self, graph: GraphProto, scope: Scope, outputs: list[str]) -> list[Value]:
        scope.update((each.name, _constant(each)) for each in graph.initializer)
        for sparse in graph.sparse_initializer:
            scope[sparse.values.name] = Value(sparse.values.data_type, tuple(sparse.dims))
        for node in prune(graph, outputs):
            try:
                scope.update(zip(node.output, self._node(node, scope), strict=False))
            except Exception as error:  # An odd node must cost a model only its merging.
                name = excerpt(node.name or node.output[0])
                why = error if isinstance(error, UnprovenError) else "is not understood"
                raise UnprovenError(f"its {node.op_type} node {name} {why}") from None
        require(all(name in scope for name in outputs), "its nodes are not in order")
        return [scope[name] for name in outputs]

    def _node(self, node: NodeProto, scope: Scope) -> list[Value]:
        domain, operator = _domain(node.domain), node.op_type
        inputs = [scope[name] if name else None for name in node.input]
        _require_repeatable(node, inputs)
        if not domain and operator == "If":
            return self._branches(node, scope)
        if subgraphs(node):
            require(
                all(scope[name].shared for name in names_read(node) if name in scope),
                "loops over the batch's data, which is not followed",
            )
            for inner in (each for graph in subgraphs(node) for each in nodes(graph)):
                _require_repeatable(inner, [Value() if name else None for name in inner.input])
            return [Value()] * len(node.output)
        if not domain and operator == "Constant":
            return [_constant_node(node)]
        if not domain and operator == "OptionalHasElement" and inputs == [_ABSENT]:
            return [Value(TensorProto.BOOL, (), np.array(False, object))]
        if operator == "CastLike" and inputs[1]:
            inputs[1] = Value(inputs[1].element_type, ())
        step = Step(node, self._opsets.get(domain, 1), inputs, self._infer(node, inputs))
        if (content := fold(step)) is not None:
            return [Value(step.inferred[0].element_type, content.shape, content)]
        outputs = _outputs(step, domain)
        if outputs is None:
            return list(map(_with_unknown_content, step.inferred))
        for each in outputs:
            held = [size for size in known_shape(each) if isinstance(size, Product)]
            require(sum(size.unknowns.count(0) for size in held) <= 1)
        return [
            _with_unknown_content(
                each._replace(element_type=inferred.element_type or step.data.element_type)
            )
            for each, inferred in zip(outputs, step.inferred, strict=False)
        ]

    def _branches(self, node: NodeProto, scope: Scope) -> list[Value]:
        condition = scope[node.input[0]]
        require(condition.shared, "chooses one branch for the whole batch")
        graphs = [attribute(node, "else_branch"), attribute(node, "then_branch")]
        if condition.content is not None:
            graphs = [graphs[bool(condition.content.item())]]
        results = [
            self.graph(graph, ChainMap({}, scope), [each.name for each in graph.output])
            for graph in graphs
        ]
        return results[0] if len(results) == 1 else list(map(_either, *results))

    def _infer(self, node: NodeProto, inputs: list[Value | None]) -> list[Value]:
        given = {name: value for name, value in zip(node.input, inputs, strict=True) if value}
        types = {name: self._type(value) for name, value in given.items()}
        data = {
            name: helper.make_tensor(name, value.element_type, content.shape, list(content.flat))
            for name, value in given.items()
            if (content := value.content) is not None
            and value.element_type in INDEX_TYPES
            and Product not in map(type, content.flat)
        }
        domain, found = _domain(node.domain), {}
        failures = onnx.shape_inference.InferenceError, onnx.checker.ValidationError
        with suppress(onnx.defs.SchemaError, *failures):
            schema = onnx.defs.get_schema(node.op_type, self._opsets.get(domain, 1), domain)
            found = onnx.shape_inference.infer_node_outputs(schema, node, types, data)
        return [self._value(found.get(name, TypeProto())) for name in node.output]

    def _type(self, value: Value) -> TypeProto:
        self._sizes.update((str(size), size) for size in value.shape or ())
        sizes = [size if isinstance(size, int) else str(size) for size in value.shape or ()]
        shape = None if value.shape is None else sizes
        return helper.make_tensor_type_proto(max(0, value.element_type), shape)

    def _value(self, inferred: TypeProto) -> Value:
        tensor = inferred.tensor_type
        sizes = (
            each.dim_value
            if each.HasField("dim_value")
            else self._sizes.get(each.dim_param) or unknown()
            for each in tensor.shape.dim
        )
        return Value(tensor.elem_type, tuple(sizes) if tensor.HasField("shape") else None)


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _require_repeatable(node: NodeProto, inputs: list[Value | None]) -> None:
    domain, operator = _domain(node.domain), node.op_type
    known = operator in RULES.get(domain, ()) or onnx.defs.has(operator, domain)
    require(known, "is not known to keep rows apart")
    training = inputs[2] if operator == "Dropout" and inputs[2:] else None
    dropping = training and (training.content is None or training.content.any())
    require(not operator.startswith(_RANDOM) and not dropping, "draws random numbers")


def _outputs(step: Step, domain: str) -> list[Value] | None:
    """None if the outputs are shared, and their shapes are best left to ONNX's inference."""
    given = [each for each in step.inputs if each]
    shared, operator = all(each.shared for each in given), step.node.op_type
    uses_row_count = "uses the number of rows"
    if not domain and operator in SHAPING:
        require(operator == "ConstantOfShape" or not given[0].holds_row_count, uses_row_count)
        require(all(each.axis is None for each in given[operator != "ConstantOfShape" :]))
        try:
            return [SHAPING[operator](step)]
        except UnprovenError:
            if not shared:
                raise
    if shared:
        return None
    require(not any(each.holds_row_count for each in given), uses_row_count)
    require(operator in RULES.get(domain, ()), "is not known to keep rows apart")
    shapes = RULES[domain][operator](step)
    require(all(any(map(counts_rows, shape)) for shape in shapes))
    [turns, *others] = {each.turns for each in given if each.axis is not None}
    require(not others)
    return [Value(shape=shape, turns=turns) for shape in shapes]


def _constant(tensor: TensorProto) -> Value:
    at_hand = tensor.data_location != TensorProto.EXTERNAL
    useful = tensor.data_type in (*INDEX_TYPES, TensorProto.FLOAT, TensorProto.BOOL)
    if at_hand and useful and math.prod(tensor.dims) <= SMALL_TENSOR:
        content = numpy_helper.to_array(tensor).astype(object)
        return Value(tensor.data_type, tuple(tensor.dims), content)
    return Value(tensor.data_type, tuple(tensor.dims))


def _constant_node(node: NodeProto) -> Value:
    name = node.attribute[0].name
    value = attribute(node, name)
    if name.startswith(("value_int", "value_float")):
        value = numpy_helper.from_array(np.array(value, "int64" if "int" in name else "float32"))
    return _constant(value) if isinstance(value, TensorProto) else Value()


def _with_unknown_content(value: Value) -> Value:
    """So that a size which was not followed can still stand beside the rows in a shape."""
    shape = [size for size in value.shape or () if isinstance(size, int)]
    small = tuple(shape) == value.shape and math.prod(shape) <= SMALL_TENSOR
    if value.element_type not in INDEX_TYPES or not small:
        return value
    content = np.array([unknown(signed=True) for _ in range(math.prod(shape))], object)
    return value._replace(content=content.reshape(shape))


def _either(a: Value, b: Value) -> Value:
    """What holds whichever of two branches is taken."""
    if a.shared and b.shared:
        if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
            return Value(a.element_type)
    else:
        require(
            a.axis is not None and (a.axis, a.turns) == (b.axis, b.turns),
            "has branches that disagree on the rows",
        )
    pairs = list(zip(known_shape(a), known_shape(b), strict=True))
    require(all(x == y for x, y in pairs if counts_rows(x)))
    return Value(a.element_type, tuple(x if x == y else unknown() for x, y in pairs), turns=a.turns)
