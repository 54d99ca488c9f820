"""Building ONNX graphs whose sessions serve every shape.

Sizes, indices and weights are fed at run time, not stored in a graph. Graphs of the same
structure therefore share one session, and a new shape costs a plan but no session.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, NewType

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

from tensorserve.kernels.arrays import Array, DType, contiguous

Value = NewType("Value", str)

OPSET = 18
"""From opset 19 on, the CPU's AveragePool is a scalar loop. 18 also has kernels on CUDA."""
IR_VERSION = 10
_CONTRIB_DOMAIN = "com.microsoft"
_CONTRIB_OPERATORS = {"FusedMatMul"}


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
        value = Value(name or f"input{len(self._inputs)}")
        if value not in self._dtypes:
            self._dtypes[value] = np.dtype(dtype)
            self._inputs.append(value)
        return value

    def constant(self, data: ArrayLike, dtype: DTypeLike = np.int64) -> Value:
        array = contiguous(np.asarray(data, dtype))
        value = Value(f"constant{len(self._stored or self._constants)}")
        if self._stored is None:
            self._constants[value], self._dtypes[value] = array, array.dtype
        else:
            self._stored[value] = array
        return value

    def op(self, operator: str, *inputs: Value, **attributes: Any) -> Value:
        output = Value(f"value{len(self._nodes)}")
        self._nodes.append(Node(operator, inputs, (output,), attributes))
        return output

    def op_with_outputs(
        self, count: int, operator: str, *inputs: Value, **attributes: Any
    ) -> tuple[Value, ...]:
        outputs = tuple(Value(f"value{len(self._nodes)}_{index}") for index in range(count))
        self._nodes.append(Node(operator, inputs, outputs, attributes))
        return outputs

    def reshape(self, x: Value, *shape: int) -> Value:
        """As in ONNX, 0 keeps the input's size on that axis and -1 takes what is left."""
        return self.op("Reshape", x, self.constant(shape))

    def slice(self, x: Value, axis: int, start: int, stop: int = 2**62, step: int = 1) -> Value:
        return self.op("Slice", x, *(self.constant([n]) for n in (start, stop, axis, step)))

    def concat(self, parts: list[Value], axis: int) -> Value:
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=axis)

    def cast(self, x: Value, source: DType, target: DType) -> Value:
        if source == target:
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
