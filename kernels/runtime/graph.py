"""Building ONNX graphs whose sessions serve every shape.

Sizes, indices and weights are fed at run time, not stored in a graph. Graphs of the same
structure therefore share one session, and a new shape costs a plan but no session.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

from tensorserve.kernels.arrays import Array, DType, contiguous

OPSET = 18
"""From opset 19 on, the CPU's AveragePool is a scalar loop. 18 also has kernels on CUDA."""
IR_VERSION = 10
_CONTRIB_DOMAIN = "com.microsoft"
_CONTRIB_OPERATORS = {"FusedMatMul", "DynamicQuantizeMatMul", "MatMulIntegerToFloat"}

_BOOL, _INT64, _FLOAT32 = np.dtype(bool), np.dtype(np.int64), np.dtype(np.float32)
_COMPARISONS = "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf"
_RESULT_DTYPES: dict[str, tuple[DType | None, ...]] = {
    **dict.fromkeys(_COMPARISONS, (_BOOL,)),
    **dict.fromkeys(("ArgMax", "ArgMin", "NonZero", "Shape", "Size"), (_INT64,)),
    **dict.fromkeys(("TopK", "MaxPool"), (None, _INT64)),
    "DynamicQuantizeLinear": (np.dtype(np.uint8), _FLOAT32, np.dtype(np.uint8)),
    "MatMulInteger": (np.dtype(np.int32),),
    "MatMulIntegerToFloat": (_FLOAT32,),
}
"""By output. None, as for any operator that is not listed, is the first input's."""
_TYPED_BY_INPUT = {"Where": 1, "CastLike": 1, "DequantizeLinear": 1, "QuantizeLinear": 2}


class Value(str):
    """A tensor in a graph, by its name."""

    dtype: DType


ABSENT = Value("")
"""In the place of an optional input."""


@lru_cache(maxsize=8192)
def _value(name: str, dtype: DType) -> Value:
    value = Value(name)
    value.dtype = dtype
    return value


def _result_dtype(
    operator: str, position: int, inputs: tuple[Value, ...], attributes: dict[str, Any]
) -> DType:
    if operator == "Cast":
        return helper.tensor_dtype_to_np_dtype(attributes["to"])
    if operator == "ConstantOfShape":
        fill = attributes.get("value")
        return helper.tensor_dtype_to_np_dtype(fill.data_type) if fill else _FLOAT32
    if (listed := _RESULT_DTYPES.get(operator)) and (dtype := listed[position]) is not None:
        return dtype
    return inputs[_TYPED_BY_INPUT.get(operator, 0)].dtype


class Node(NamedTuple):
    operator: str
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    attributes: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Program:
    """A finished graph and the constants to feed it."""

    structure: str
    """Equal for programs that can share a session."""
    nodes: tuple[Node, ...]
    dtypes: dict[Value, DType]
    inputs: tuple[Value, ...]
    outputs: list[Value]
    constants: dict[Value, Array]
    stored: dict[Value, Array]

    @property
    def result_dtypes(self) -> set[DType]:
        """Of everything that its nodes compute."""
        return {output.dtype for node in self.nodes for output in node.outputs}

    def feeds(self, inputs: Iterable[Array]) -> dict[Value, Array]:
        return dict(zip(self.inputs, map(contiguous, inputs), strict=True)) | self.constants

    def serialize(self) -> bytes:
        nodes = [
            helper.make_node(
                operator,
                inputs,
                outputs,
                domain=_CONTRIB_DOMAIN if operator in _CONTRIB_OPERATORS else None,
                **attributes,
            )
            for operator, inputs, outputs, attributes in self.nodes
        ]
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None)
            for name, dtype in self.dtypes.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in self.outputs]
        stored = [numpy_helper.from_array(array, name) for name, array in self.stored.items()]
        model = helper.make_model(
            helper.make_graph(nodes, "tensorserve", inputs, outputs, stored),
            opset_imports=[helper.make_opsetid("", OPSET), helper.make_opsetid(_CONTRIB_DOMAIN, 1)],
            ir_version=IR_VERSION,
        )
        return bytes(model.SerializeToString())


class Graph:
    """Records nodes as plain tuples; the ONNX form is made only when no session exists for it."""

    def __init__(self, store_constants: bool = False) -> None:
        """Storing constants saves feeding them, and suits a few small ones that rarely vary."""
        self._stored: dict[Value, Array] | None = {} if store_constants else None
        self._nodes: list[Node] = []
        self._dtypes: dict[Value, DType] = {}
        self._inputs: list[Value] = []
        self._casts: set[Value] = set()
        self._constants: dict[Value, Array] = {}

    def input(self, dtype: DTypeLike = np.float32, name: str | None = None) -> Value:
        """Declare what the caller feeds. Asking for a name again gives the same input."""
        value = _value(name or f"input{len(self._inputs)}", np.dtype(dtype))
        if value not in self._dtypes:
            self._dtypes[value] = value.dtype
            self._inputs.append(value)
        return value

    def constant(self, data: ArrayLike, dtype: DTypeLike = np.int64) -> Value:
        array = contiguous(np.asarray(data, dtype))
        value = _value(f"constant{len(self._stored or self._constants)}", array.dtype)
        if self._stored is None:
            self._constants[value], self._dtypes[value] = array, array.dtype
        else:
            self._stored[value] = array
        return value

    def op(self, operator: str, *inputs: Value, **attributes: Any) -> Value:
        output = _value(f"value{len(self._nodes)}", _result_dtype(operator, 0, inputs, attributes))
        self._nodes.append(Node(operator, inputs, (output,), attributes))
        return output

    def op_with_outputs(
        self, count: int, operator: str, *inputs: Value, **attributes: Any
    ) -> tuple[Value, ...]:
        outputs = tuple(
            _value(f"value{len(self._nodes)}_{n}", _result_dtype(operator, n, inputs, attributes))
            for n in range(count)
        )
        self._nodes.append(Node(operator, inputs, outputs, attributes))
        return outputs

    def reshape(self, x: Value, *shape: int) -> Value:
        """As in ONNX, 0 keeps the input's size on that axis and -1 takes what is left."""
        return self.op("Reshape", x, self.constant(shape))

    def slice(self, x: Value, axis: int, start: int, stop: int = 2**62, step: int = 1) -> Value:
        return self.op("Slice", x, *(self.constant([n]) for n in (start, stop, axis, step)))

    def concat(self, parts: list[Value], axis: int) -> Value:
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=axis)

    def cast(self, x: Value, target: DType) -> Value:
        if x.dtype == target:
            return x
        if x in self._casts:
            # Even with optimizations off, ONNX Runtime merges two casts into one that differs.
            x = self.op("Identity", x)
        self._casts.add(value := self.op("Cast", x, to=helper.np_dtype_to_tensor_dtype(target)))
        return value

    def finish(self, *outputs: Value) -> Program:
        nodes = tuple(self._nodes)
        dtypes = [(name, dtype.char) for name, dtype in self._dtypes.items()]
        stored = self._stored or {}
        values = [(array.dtype.char, array.tolist()) for array in stored.values()]
        structure = repr(([tuple(node) for node in nodes], dtypes, outputs, values))
        inputs = tuple(self._inputs)
        return Program(
            structure, nodes, self._dtypes, inputs, list(outputs), self._constants, stored
        )
